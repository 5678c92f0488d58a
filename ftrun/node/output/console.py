"""ftrun's own stdout and stderr, which all ranks share."""

from __future__ import annotations

import os
import select
import threading
from collections import deque
from contextlib import suppress

BUFFER_BYTES = 8 << 20
_WRITE_BYTES = 1 << 16


class Console:
    """A queue in front of one descriptor. A slow reader holds up the ranks, as it would Python, but never the agent."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.loss = ""  # why some of the ranks' output could not be written
        self._changed = threading.Condition()
        self._chunks: deque[tuple[object, bytes]] = deque()  # each with its source
        self._queued_bytes = 0
        self._line_owner: object = None  # who left the current line unfinished
        self._line_is_prefixed = False
        self._generation = 0  # of the ranks that wrote last
        threading.Thread(target=self._pump, name=f"console {fd}", daemon=True).start()

    @property
    def is_full(self) -> bool:
        return self._queued_bytes > BUFFER_BYTES

    @property
    def is_empty(self) -> bool:
        return not self._queued_bytes

    def say(self, text: str) -> None:
        """Queue whole lines of our own. Never blocks."""
        with self._changed:
            self._append(self, text.encode(errors="backslashreplace"), b"", own_line=True)

    def relay(self, source: object, generation: int, data: bytes, prefix: bytes = b"") -> None:
        """Queue a rank's output, in which every line but the first already has its prefix. Blocks while it is full."""
        with self._changed:
            self._changed.wait_for(lambda: not self.is_full)
            # A rank may have been killed in the middle of a line, which must not spoil its successor's first.
            self._append(source, data, prefix, own_line=bool(prefix) or generation != self._generation)
            self._generation = generation

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_empty, timeout_s)

    def _append(self, source: object, data: bytes, prefix: bytes, own_line: bool) -> None:
        """Queue data. If another source has left a line unfinished, end that line first where the two must not mix."""
        if self._line_owner is not source or source is self:
            interrupts = self._line_owner is not None and (own_line or self._line_is_prefixed)
            data = (b"\n" if interrupts else b"") + prefix + data
        self._line_owner = None if data.endswith(b"\n") else source
        self._line_is_prefixed = bool(prefix)
        self._chunks.append((source, data))
        self._queued_bytes += len(data)
        self._changed.notify_all()

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                source, chunk = self._chunks.popleft()
            data = memoryview(chunk)
            while data:
                written = self._write(source, data[:_WRITE_BYTES] if len(data) > 2 * _WRITE_BYTES else data)
                data = data[written:]
                with self._changed:
                    self._queued_bytes -= written
                    self._changed.notify_all()

    def _write(self, source: object, data: memoryview) -> int:
        try:
            return os.write(self.fd, data)
        except BlockingIOError:  # somebody who shares the descriptor made it non-blocking
            with suppress(OSError):
                select.select([], [self.fd], [])
            return 0
        except OSError as error:
            # The reader has gone, or the disk is full. Training goes on, but the job must not pass for a success.
            # A terminal that has hung up is different: nobody was going to keep what it showed.
            if source is not self and not self.is_terminal:
                self.loss = error.strerror or str(error)
            return len(data)


def open_consoles() -> tuple[Console, Console]:
    """For stdout and stderr; one and the same if they lead to one place."""
    errors = Console(2)
    return errors if os.path.sameopenfile(1, 2) else Console(1), errors
