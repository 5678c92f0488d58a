"""The saves that were there when a script first raised an exception of its own.

A loss watchdog raises so that its user can go back to a save from before the trouble. --autosave goes on from just
before the exception, and the script may then rotate that save away. So those saves are kept until the job has ended.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ftrun.saves.files.aside import rename
from ftrun.saves.log import Version
from ftrun.saves.names import DEEPEST, HOME
from ftrun.saves.verify.contents import files_in, version_of


class FirstAlarm:
    """Remembers which files those saves had, and where each is kept once the script has destroyed it."""

    def __init__(self) -> None:
        self._versions: dict[str, Version | None] = {}
        self._kept: dict[str, Path] = {}  # by the path that it had

    def sound(self, entries: Iterable[str]) -> None:
        """Note the files of these saves as the ones to keep. Only the first call that finds any files counts."""
        if not self._versions:
            self._versions = {path: version_of(path) for entry in entries for path in files_in(entry, 2 * DEEPEST)}

    def covers(self, path: str) -> bool:
        """Whether this file is one of those, and is still unchanged."""
        return path in self._versions and self._versions[path] == version_of(path)

    def note_kept(self, path: str, kept: str) -> None:
        self._kept[path] = Path(kept)

    def put_back(self) -> Iterator[str]:
        """Put the kept saves back, because the job has failed. Yields sentences for the user."""
        kept, self._kept = self._kept, {}
        for path, place in kept.items():
            if os.path.lexists(path):
                yield f"{path} as it was when the script first raised its exception is now {place}"
            else:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                rename(place, Path(path))
                _remove_empty_parents(place)
                yield f"put back what was in {os.path.dirname(path)} when the script first raised its exception"

    def drop(self) -> bool:
        """Delete the kept saves, because the job is over or needs the room. Returns whether there were any."""
        kept, self._kept = self._kept, {}
        for place in kept.values():
            place.unlink(missing_ok=True)
            _remove_empty_parents(place)
        return bool(kept)


def _remove_empty_parents(place: Path) -> None:
    with suppress(OSError):
        for folder in place.parents:
            folder.rmdir()
            if folder.name.startswith(HOME):  # the rest are the user's
                return
