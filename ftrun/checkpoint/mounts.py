"""What kind of file system a path is on."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_REMOTE = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs")

_CACHE_S = 10.0


def is_remote(path: str | os.PathLike[str]) -> bool:
    """On these, another node may go on seeing the old file for a while after a name has been given to a new one."""
    device = os.stat(path).st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = [row for row in mounts if row.split()[2] == f"{os.major(device)}:{os.minor(device)}"]
    return any(row.partition(" - ")[2].startswith(_REMOTE) for row in rows)


def await_forgotten(paths: Iterable[Path]) -> None:
    """When another node has moved a folder, this one's cache may still show it, and a save into it would fail."""
    deadline = time.monotonic() + _CACHE_S
    for path in paths:
        with suppress(OSError):
            while os.path.lexists(path) and path.name not in os.listdir(path.parent) and time.monotonic() < deadline:
                time.sleep(0.05)
