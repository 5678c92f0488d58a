"""The standard input that all ranks share with the agent."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import termios
from contextlib import suppress


class Stdin:
    """Remembers how stdin stood at the start, so it must be made before the first launch."""

    def __init__(self) -> None:
        mode = os.fstat(0).st_mode
        self._first_offset = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._most_waiting_bytes = 0

    def rewind(self) -> None:
        """If stdin is a file, go back to where the first generation began to read it."""
        if self._first_offset is not None:
            os.lseek(0, self._first_offset, os.SEEK_SET)

    def has_shrunk(self) -> bool:
        """Whether less waits in the pipe than at an earlier look.

        That is the only sign of a reader that has no hook.
        """
        waiting_bytes = 0
        with suppress(OSError):
            if self._is_pipe:
                waiting_bytes = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
        self._most_waiting_bytes = max(self._most_waiting_bytes, waiting_bytes)
        return waiting_bytes < self._most_waiting_bytes
