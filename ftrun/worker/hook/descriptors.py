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
