"""Carrying one stream of a rank to its file and the console, while keeping its end as evidence."""

from __future__ import annotations

import fcntl
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftrun.node.output.console import Console

TAIL_BYTES = 64 * 1024  # C++ frames may follow the error for pages
_READ_BYTES = 1 << 18
_MAX_HELD_BYTES = 64 << 20


@dataclass(frozen=True)
class Route:
    """Where one output stream of a rank goes."""

    console: Console | None
    file: Path | None = None
    prefix: bytes = b""
    filters: Sequence[bytes] = ()  # lines that hold one of these are also copied to `filtered_file`
    filtered_file: Path | None = None
    fallback: Console | None = None  # takes what cannot be written to `file`
    generation: int = 0

    @property
    def is_terminal(self) -> bool:
        return bool(self.console and self.console.is_terminal and not self.file)


def open_stream(route: Route) -> tuple[int, int]:
    """Open a pipe, or a pseudo-terminal if the route leads to a terminal. Returns our end and the rank's."""
    if route.is_terminal:
        with suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)  # the real terminal does the processing
            return ours, theirs
    ours, theirs = os.pipe()
    if route.file:
        with suppress(OSError):
            fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _READ_BYTES)
    return ours, theirs


class Relay:
    """A thread that reads one stream of a rank and sends it along its route. The rank writes to `rank_fd`.

    `tail` keeps the stream's end. `scan` is shown all that passes. `ends` are those of a stream that is already open,
    as a standby's is.
    """

    def __init__(
        self,
        route: Route,
        on_trouble: Callable[[str], None],
        scan: Callable[[bytes], None] | None,
        ends: tuple[int, int] | None = None,
    ) -> None:
        self._route, self._on_trouble, self._scan = route, on_trouble, scan
        self.tail = b""
        self._held = bytearray()  # an unfinished line, kept back briefly so that ranks do not cut into each other's
        self._held_until = 0.0
        self._files: dict[Path, int | None] = {}
        self._lock = threading.Lock()  # guards `_fd` against closing, and `_busy`
        self._busy = False
        self._terminal = route.console if route.is_terminal else None
        self._fd, self.rank_fd = ends or open_stream(route)
        self.resize()
        self._thread = threading.Thread(target=self._carry, name="relay", daemon=True)
        self._thread.start()

    def resize(self) -> None:
        with self._lock, suppress(OSError):
            if self._terminal and self._fd >= 0:
                fcntl.ioctl(self._fd, termios.TIOCSWINSZ, fcntl.ioctl(self._terminal.fd, termios.TIOCGWINSZ, bytes(8)))

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    @property
    def caught_up(self) -> bool:
        """Whether all that the rank has written so far has been read and dealt with."""
        with self._lock:
            if self._fd < 0:
                return True
            readable = select.poll()
            readable.register(self._fd, select.POLLIN)
            return not self._busy and not readable.poll(0)

    @property
    def has_delivered(self) -> bool:
        """Whether all that was written so far has been passed on.

        The stream need not end: a stranger may hold it open.
        """
        return self.caught_up and not self._held

    def _carry(self) -> None:
        readable = select.poll()
        readable.register(self._fd, select.POLLIN)
        if self._route.file:
            self._append(self._route.file, b"")
        while True:
            if readable.poll(max(0.0, self._held_until - time.monotonic()) * 1000 if self._held else None):
                with self._lock:
                    self._busy = True
                try:
                    data = os.read(self._fd, _READ_BYTES)
                except OSError:  # how a terminal says that its last writer is gone
                    data = b""
                if not data:
                    break
                self._take(data)
                self._busy = False
            if self._held and (time.monotonic() >= self._held_until or len(self._held) > _MAX_HELD_BYTES):
                self._release()
        self._release()
        with self._lock:
            for fd in (self._fd, *self._files.values()):
                if fd is not None:
                    with suppress(OSError):
                        os.close(fd)
            self._fd = -1

    def _take(self, data: bytes) -> None:
        route = self._route
        if self._scan:
            self._scan(self.tail[-1024:].rpartition(b"\n")[2] + data)
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        if route.file and (unwritten := self._append(route.file, data)) and route.fallback:
            route.fallback.relay(self, route.generation, unwritten)
        if route.console:
            lines, newline, rest = data.rpartition(b"\n")
            if newline:
                self._show(bytes(self._held) + lines + newline)
                self._held.clear()
            if rest and (not self._held or len(rest) >= select.PIPE_BUF):  # one long write arrives in pieces
                self._held_until = time.monotonic() + (0.5 if route.prefix and not route.console.is_terminal else 0.03)
            self._held += rest

    def _release(self) -> None:
        if self._held:
            self._show(bytes(self._held))
            self._held.clear()

    def _show(self, data: bytes) -> None:
        route, prefix = self._route, self._route.prefix
        assert route.console
        if route.filters and route.filtered_file:
            chosen = [prefix + row + b"\n" for row in data.splitlines() if any(text in row for text in route.filters)]
            self._append(route.filtered_file, b"".join(chosen))
        if prefix:
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            if b"\r" in data:  # a progress bar redraws its line, prefix and all
                data = b"\r\n".join(part.replace(b"\r", b"\r" + prefix) for part in data.split(b"\r\n"))
        route.console.relay(self, route.generation, data, prefix)

    def _append(self, path: Path, data: bytes) -> bytes:
        """Append to a file, and return what could not be written."""
        try:
            if path not in self._files:
                self._files[path] = None
                self._files[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            if (fd := self._files[path]) is not None:
                while data:
                    data = data[os.write(fd, data) :]
        except OSError as error:
            self._on_trouble(f"cannot write rank output under {path.parent}: {error.strerror}; it is shown instead")
        return data
