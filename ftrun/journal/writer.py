"""Appending events to an agent's journal: one JSON object a line, each with its format, time and kind."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ftrun.journal.events import FILE_NAME, FORMAT_VERSION, Event

_MAX_WAITING = 10_000


class Journal:
    """Writes from a thread, so that a full or hung disk costs events and never the job."""

    def __init__(self, folder: Path, on_trouble: Callable[[str], None]) -> None:
        self._path = folder / FILE_NAME
        self._on_trouble = on_trouble
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._append_all, name="journal", daemon=True)
        self._thread.start()

    def write(self, event: Event) -> None:
        if self._lines.qsize() < _MAX_WAITING:
            stamped = msgspec.structs.replace(event, format=FORMAT_VERSION, at=time.time())
            self._lines.put(msgspec.json.encode(stamped) + b"\n")

    def close(self, timeout_s: float) -> None:
        self._lines.put(None)
        self._thread.join(timeout_s)

    def _append_all(self) -> None:
        damaged = False
        while (line := self._lines.get()) is not None:
            try:
                # Closing is what shows the line to readers on other nodes of a network file system.
                with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(b"\n" * damaged + line)
                damaged = False
            except OSError as error:
                if not damaged:
                    self._on_trouble(f"cannot write the journal {self._path}: {error.strerror}; training goes on")
                damaged = True
