"""What this process has open."""

from __future__ import annotations

import fcntl
import os
import stat


def files_being_written() -> list[int]:
    return [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_file_being_written(fd)]


def _is_file_being_written(fd: int) -> bool:
    try:
        status = os.fstat(fd)
        writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    except OSError:
        return False
    return writable and stat.S_ISREG(status.st_mode) and status.st_nlink > 0


def is_open_here(path: str) -> bool:
    if not os.path.exists(path):
        return False
    real = os.path.realpath(path)
    for fd in os.listdir("/proc/self/fd"):
        try:
            if os.readlink(f"/proc/self/fd/{fd}") == real:
                return True
        except OSError:
            continue
    return False
