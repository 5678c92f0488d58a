"""Anonymous files. conda's Pythons are built for an old glibc, and lack os.memfd_create."""

from __future__ import annotations

import ctypes
import os

_CLOSE_ON_EXEC = 1
_SYSCALL = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # for a glibc before 2.27
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Make a file that lives only in memory, and return its descriptor."""
    if hasattr(_libc, "memfd_create"):
        fd: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    else:
        fd = _libc.syscall(ctypes.c_long(_SYSCALL.get(os.uname().machine, -1)), name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
