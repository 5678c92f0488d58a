"""What file system a path is on, and whether that is still there."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_REMOTE = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs")

_GONE = (errno.ENOENT, errno.ENOTCONN, errno.ESTALE, errno.ESHUTDOWN)
_CACHE_S = 10.0


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether the path is on a network file system.

    On those, another node may go on seeing the old version of a replaced file for a while.
    """
    device = os.stat(path).st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = [row for row in mounts if row.split()[2] == f"{os.major(device)}:{os.minor(device)}"]
    return any(row.partition(" - ")[2].startswith(_REMOTE) for row in rows)


def mount_point(path: Path) -> str | None:
    """Where the file system of this path is mounted, or None for the root file system."""
    os.path.exists(path / "any")  # has the automounter mount it
    real, points = Path(os.path.realpath(path)), _mount_points()
    return next((str(it) for it in (real, *real.parents)[:-1] if str(it) in points), None)


def why_gone(point: str) -> str | None:
    """What has become of this mount, in words, or None if it is still there."""
    try:
        os.close(os.open(point, os.O_RDONLY | os.O_DIRECTORY))  # has the automounter mount it again
    except OSError as error:
        if error.errno in _GONE:
            return f"has gone ({error.strerror})"
    return None if point in _mount_points() else "is no longer mounted"


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
        return {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row.split(" ")[4]) for row in mounts}


def forget(paths: Iterable[Path]) -> None:
    """Drop moved folders from this node's cache, or their old files seem to be in new folders of the same name."""
    for path in paths:
        # Only an attempt to create a name makes Linux ask the server again. This one always fails: "/" is a folder.
        with suppress(OSError):
            os.link("/", path)


def await_forgotten(paths: Iterable[Path]) -> None:
    """Call `forget`, and wait until it has worked. An older kernel or a cache may show a moved folder for a while."""
    deadline = time.monotonic() + _CACHE_S
    for path in paths:
        forget([path])
        with suppress(OSError):
            while os.path.lexists(path) and path.name not in os.listdir(path.parent) and time.monotonic() < deadline:
                time.sleep(0.05)
