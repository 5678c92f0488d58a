"""The files that define the experiment, as this node first saw them.

People edit their code and settings for the next run while a job trains. A restart must not pick that up. The user's
Python files are kept here and handed to the ranks. For anything else, a change can only be noticed.

All methods block, and are called on one thread.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ftrun.node.processes.channel import Used

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class _File:
    use: Used
    stamp: Stamp | None  # None if it had changed again by the time that we looked
    text: bytes | None


@dataclass(frozen=True)
class EditedFiles:
    """The files that differ from their first versions, sorted by what can be done about it."""

    pinned: dict[str, bytes] = field(default_factory=dict)  # edited code, with the text to run in its place
    unpinnable: list[str] = field(default_factory=list)  # code of which the first version cannot be run
    settings: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [*self.pinned, *self.unpinnable, *self.settings]


class Experiment:
    """The first version of each file that the ranks have used: its checksum, and for the user's code its text."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._libraries: dict[str, Stamp | None] = {}

    def keep(self, use: Used) -> None:
        stamp, text = _stamp(use.path), _read(use.path)
        is_same = text is not None and zlib.crc32(text) == use.crc
        self._files[use.path] = _File(use, stamp if is_same else None, text if is_same and use.kind == "code" else None)

    def keep_libraries(self, paths: Iterable[str]) -> None:
        self._libraries.update((path, _stamp(path)) for path in paths)

    def changes(self, with_libraries: bool) -> EditedFiles:
        found = EditedFiles()
        for path, file in self._files.items():
            if not _has_changed(file):
                continue
            if file.use.kind == "settings":
                found.settings.append(path)
            elif file.text is not None and os.path.exists(path):
                found.pinned[path] = file.text
            else:
                found.unpinnable.append(path)
        if with_libraries:
            found.unpinnable.extend(self._changed_libraries())
        return found

    def _changed_libraries(self) -> list[str]:
        """The library files that have changed.

        A package whose files were all written anew, each as long as before, is taken for a reinstall of the same
        version.
        """
        now = {path: _stamp(path) for path in self._libraries}
        touched = {path: stamp for path, stamp in self._libraries.items() if now[path] != stamp}
        partly_touched = {_package(path) for path in now if path not in touched} if touched else set()
        return [
            path
            for path, before in touched.items()
            if _size_bytes(before) != _size_bytes(now[path]) or _package(path) in partly_touched or not _package(path)
        ]


def _package(path: str) -> str:
    return path.partition("-packages/")[2].partition("/")[0]


def _size_bytes(stamp: Stamp | None) -> int | None:
    return stamp[1] if stamp else None


def use_of(path: str, is_code: bool) -> Used | None:
    """Describe a text file that the command line names, as a rank would on using it. None if it is no such file."""
    text = _read(path) if os.path.isfile(path) else None
    if text is None or b"\0" in text:
        return None
    return Used(os.path.abspath(path), "code" if is_code else "settings", zlib.crc32(text))


def _has_changed(file: _File) -> bool:
    path, stamp = file.use.path, _stamp(file.use.path)
    if stamp is None:
        # Outside the project it was a temporary file. Settings that went with their folder were a checkpoint's.
        return file.use.is_own and (file.use.kind == "code" or os.path.isdir(os.path.dirname(path)))
    return stamp != file.stamp and zlib.crc32(_read(path) or b"") != file.use.crc


def _stamp(path: str) -> Stamp | None:
    """The file's inode, size and time, or None if it is gone. Raises OSError if it cannot be looked at."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: str) -> bytes | None:
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
