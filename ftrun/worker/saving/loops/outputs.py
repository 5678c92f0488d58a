"""The files that a script's loop writes. A restart runs the set-up again, which must not cost any of them."""

from __future__ import annotations

import functools
import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ftrun.worker.saving.kept import Kept
from ftrun.worker.saving.pickling import Unsavable
from ftrun.worker.saving.requests import hook

_MAX_WRITTEN, _MAX_KEPT_BYTES = 2000, 64 << 20
_CACHES = tuple(os.path.join(tempfile.gettempdir(), name) for name in ("torchinductor", "pymp-"))
_listeners: list[Callable[[str], None]] = []


@dataclass
class SavedOutputs:
    """The paths that the loop had written by the time of a snapshot."""

    written: set[str]
    contents: dict[str, bytes]  # of those that the set-up empties


class Outputs:
    """Follows which files the loop writes, and gives those that the set-up empties their contents back.

    `before_write` is called just before the script changes one of the user's files.
    """

    def __init__(self, state: Kept, before_write: Callable[[str], None]) -> None:
        self._state, self._before_write = state, before_write
        self._users, self._pid = sys.modules["_ftrun_hook.places"].UsersFiles(), os.getpid()
        self._open = [it for it in state.heap.of_type(io.IOBase).values() if _is_output(it)]
        self._flush()
        self._emptied = {path: _version(path) for path in hook().emptied if path in self._users}
        self._written: set[str] = set()
        self._folders: set[PurePath] = set()  # that hold those, as far as the snapshots know
        self._count = 0
        self.is_ours = False  # meanwhile it is ftrun that writes
        _listen()
        _listeners.append(self._note)

    def close(self) -> None:
        _listeners.remove(self._note)

    def mark(self) -> object:
        """It changes whenever the script writes."""
        return self._count, [it.tell() for it in self._open if not it.closed]

    def _note(self, path: str) -> None:
        is_scripts = not self.is_ours and os.getpid() == self._pid and "/.ftrun" not in path
        if is_scripts and path in self._users and not path.startswith(_CACHES):
            if threading.current_thread() is threading.main_thread():
                self._count += 1
                self._before_write(path)
            if len(self._written) < _MAX_WRITTEN:
                self._written.add(path)

    def _flush(self) -> None:
        for file in self._open:
            if not file.closed:
                file.flush()

    def capture(self) -> SavedOutputs:
        self._flush()
        self._keep_names_of_folders()
        changed = [path for path, first in self._emptied.items() if os.path.isfile(path) and _version(path) != first]
        if sum(map(os.path.getsize, changed)) > _MAX_KEPT_BYTES:
            raise Unsavable(f"the set-up writes {max(changed, key=os.path.getsize)}, and so would undo the loop's work")
        if removed := self._removed_by_the_set_up(self._written, changed):
            raise Unsavable(f"the set-up removes {removed}, where the loop writes")
        return SavedOutputs(self._written, {path: Path(path).read_bytes() for path in changed})

    def _keep_names_of_folders(self) -> None:
        """A script may put the time into the name of its folder. It must go on in the one that it had."""
        places = {
            place for path in (*self._written, *self._emptied) for place in (PurePath(path), *PurePath(path).parents)
        }
        if not places <= self._folders:
            self._folders |= places
            self._state.heap.always_save(
                lambda _, it: isinstance(it, str | PurePath) and bool(it) and PurePath(os.path.abspath(it)) in places
            )

    def _removed_by_the_set_up(self, written: set[str], but: Any) -> str | None:
        places = (str(place) for path in written for place in (PurePath(path), *PurePath(path).parents))
        return next((it for it in places if it in self._emptied and it not in but and _has_lost(it, written)), None)

    def restore(self, saved: SavedOutputs) -> None:
        """Raises LookupError if this set-up has removed what the first did not."""
        if removed := self._removed_by_the_set_up(saved.written, saved.contents):
            raise LookupError(f"the set-up has emptied {removed}")
        self._written |= saved.written
        self._flush()
        for path, data in saved.contents.items():
            with open(path, "r+b" if os.path.exists(path) else "wb") as file:  # in place, since it may be open
                file.write(data)
                file.truncate()
            self._emptied[path] = None
            _seek_to_the_end(path)
        for file in self._open:
            if not file.closed:
                file.seek(0, os.SEEK_END)


def _has_lost(place: str, written: set[str]) -> bool:
    return os.path.isdir(place) or place in written


def _is_output(file: Any) -> bool:
    with suppress(OSError, ValueError):
        return bool(file.writable() and file.fileno() > 2 and file.seekable())
    return False


def _version(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := os.stat(path)).st_size, status.st_mtime_ns
    return None


def _seek_to_the_end(path: str) -> None:
    """For whoever has it open, such as a handler of `logging`."""
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}") == os.path.realpath(path):
                os.lseek(int(fd), 0, os.SEEK_END)


@functools.cache
def _listen() -> None:
    write_event = sys.modules["_ftrun_hook.libraries"].WRITE_EVENT
    sys.modules["_ftrun_hook.audits"].listen(
        {
            "open": lambda file, _mode, flags: _tell(file) if flags & os.O_ACCMODE != os.O_RDONLY else None,
            "os.rename": lambda _source, target, *_: _tell(target),
            **dict.fromkeys((write_event, "os.remove", "shutil.rmtree"), _tell),
        }
    )


def _tell(file: Any, *_: object) -> None:
    for listener in () if isinstance(file, int) else _listeners:
        listener(os.path.abspath(os.fsdecode(file)))
