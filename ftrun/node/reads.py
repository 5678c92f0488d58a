"""Seeing any program on this node read a checkpoint, through inotify."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable

_IN_ACCESS, _IN_CLOSE_NOWRITE, _IN_ONESHOT = 0x1, 0x10, 0x80000000
_EVENT = struct.Struct("iIII")


class ReadWatch:
    """Watches some files for a read by any process. `is_blind` says that not all of them could be watched."""

    def __init__(self, paths: Iterable[str]) -> None:
        libc = ctypes.CDLL(None)
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._has_seen = False
        mask = ctypes.c_uint32(_IN_ACCESS | _IN_CLOSE_NOWRITE | _IN_ONESHOT)
        watches = [libc.inotify_add_watch(self._fd, os.fsencode(path), mask) for path in paths]
        self.is_blind = not watches or min(watches) < 0

    def has_seen_a_read(self) -> bool:
        while self._fd >= 0 and not self._has_seen:
            try:
                events = os.read(self._fd, 4096)
            except BlockingIOError:
                break
            while events:
                _, mask, _, name_bytes = _EVENT.unpack_from(events)  # only the watch of a folder gives names
                self._has_seen |= bool(mask & (_IN_ACCESS | _IN_CLOSE_NOWRITE))
                events = events[_EVENT.size + name_bytes :]
        return self._has_seen

    def close(self) -> None:
        """Stop watching, so that what ftrun itself reads from here on does not count."""
        self.has_seen_a_read()
        descriptor, self._fd = self._fd, -1
        if descriptor >= 0:
            os.close(descriptor)
