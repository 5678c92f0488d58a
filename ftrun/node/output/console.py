"""ftrun's own stdout and stderr, shared by all ranks, and harmless when closed or never read."""

from __future__ import annotations

import os
import select
import threading
import time
from collections import deque
from contextlib import suppress

BUFFER_BYTES = 8 << 20
UNREAD_AFTER_S = 5.0  # a slow reader slows the ranks, as it would python; one that has stopped must not
_WRITE_BYTES = 1 << 16


class Console:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self._changed = threading.Condition()
        self._chunks: deque[bytes] = deque()
        self._queued_bytes = 0
        self._dropped_bytes = 0
        self._moved_at = time.monotonic()
        self._line_owner: object = None  # who left the current line unfinished
        self._line_is_prefixed = False
        threading.Thread(target=self._pump, name=f"console {fd}", daemon=True).start()

    def say(self, text: str) -> None:
        """Queue whole lines of our own. Never blocks."""
        with self._changed:
            if self._queued_bytes < 2 * BUFFER_BYTES:
                self._append(self, text.encode(errors="backslashreplace"), b"", own_line=True)

    def relay(self, source: object, data: bytes, prefix: bytes = b"") -> None:
        """Queue a rank's output, in which every line but the first already has its prefix."""
        with self._changed:
            if not self._await(BUFFER_BYTES):
                self._dropped_bytes += len(data)
                return
            if self._dropped_bytes:
                notice = f"ftrun: {self._dropped_bytes} bytes of output were dropped while nobody read it\n"
                self._dropped_bytes = 0
                self._append(self, notice.encode(), b"", own_line=True)
            self._append(source, data, prefix, own_line=bool(prefix))

    def flush(self) -> None:
        with self._changed:
            self._await(0)

    def _await(self, at_most_bytes: int) -> bool:
        while self._queued_bytes > at_most_bytes:
            left_s = self._moved_at + UNREAD_AFTER_S - time.monotonic()
            if left_s <= 0:
                return False
            self._changed.wait(left_s)
        return True

    def _append(self, source: object, data: bytes, prefix: bytes, own_line: bool) -> None:
        if self._line_owner is not source or source is self:
            interrupts = self._line_owner is not None and (own_line or self._line_is_prefixed)
            data = (b"\n" if interrupts else b"") + prefix + data
        self._line_owner = None if data.endswith(b"\n") else source
        self._line_is_prefixed = bool(prefix)
        if not self._queued_bytes:
            self._moved_at = time.monotonic()
        self._chunks.append(data)
        self._queued_bytes += len(data)
        self._changed.notify_all()

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = memoryview(self._chunks.popleft())
            while data:
                written = self._write(data[:_WRITE_BYTES] if len(data) > 2 * _WRITE_BYTES else data)
                data = data[written:]
                with self._changed:
                    self._queued_bytes -= written
                    self._moved_at = time.monotonic()
                    self._changed.notify_all()

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self.fd, data)
        except BlockingIOError:  # somebody who shares the descriptor made it non-blocking
            with suppress(OSError):
                select.select([], [self.fd], [])
            return 0
        except OSError:
            return len(data)  # closed, hung up or full: the training matters more than its output


def open_consoles() -> tuple[Console, Console]:
    """For stdout and stderr; one and the same if they lead to one place."""
    errors = Console(2)
    return errors if os.path.sameopenfile(1, 2) else Console(1), errors
