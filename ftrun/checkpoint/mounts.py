"""What kind of file system a path is on."""

from __future__ import annotations

import os

_REMOTE = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs")


def is_remote(path: str | os.PathLike[str]) -> bool:
    """On these, another node may go on seeing the old file for a while after a name has been given to a new one."""
    device = os.stat(path).st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = [row for row in mounts if row.split()[2] == f"{os.major(device)}:{os.minor(device)}"]
    return any(row.partition(" - ")[2].startswith(_REMOTE) for row in rows)
