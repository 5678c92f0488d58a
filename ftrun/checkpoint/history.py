"""Evidence that a folder once held a whole checkpoint, kept so that a job never retrains from zero in silence."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from ftrun.checkpoint.aside import HOME, NUMBERED_HOME, backdate, make_home
from ftrun.checkpoint.inspection import Inspection

LOSS_FILE = "all-checkpoints-were-torn"
# An attribute of the folder rather than a file in it, which a script's listdir() would meet in a healthy run.
_ATTRIBUTE = "user.ftrun.held-whole"
_SEVERAL = "0 *"


class History:
    """A sighting reads "FILES NAME": a first save can look whole between two of its files, and then grows."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._sighting = ""
        self._published = ""

    def note(self, whole: list[Inspection], torn: Iterable[Inspection]) -> None:
        if whole:
            name = whole[0].candidate.name
            is_first = len(whole) == 1 and self._sighting.partition(" ")[2] in ("", name)
            self._sighting = f"{len(whole[0].listed)} {name}" if is_first else _SEVERAL
        elif _was_premature(self._sighting, torn):
            self._sighting = ""

    @property
    def saw_whole(self) -> bool:
        return bool(self._sighting)

    def earlier_job_saw_whole(self, torn: Iterable[Inspection]) -> bool:
        try:
            return not _was_premature(os.fsdecode(os.getxattr(self._root, _ATTRIBUTE)), torn)
        except OSError:
            return False

    def publish(self) -> None:
        """Call it while a whole checkpoint is there."""
        if self._sighting == self._published:
            return
        self._published = self._sighting
        with contextlib.suppress(OSError):  # not every file system has attributes
            os.setxattr(self._root, _ATTRIBUTE, os.fsencode(self._sighting))
        for home in (HOME, NUMBERED_HOME):
            with contextlib.suppress(OSError):
                (self._root / home / LOSS_FILE).unlink()
                backdate(self._root / home)

    def start_afresh(self) -> None:
        self._published = ""
        with contextlib.suppress(OSError):
            os.removexattr(self._root, _ATTRIBUTE)

    def record_loss(self, home: Path, optimizer_parts: Iterable[str]) -> None:
        """Without the torn optimizer beside them, thinned-out models would pass for whole checkpoints."""
        make_home(self._root, home)
        with open(home / LOSS_FILE, "ab") as file:
            file.writelines(os.fsencode(f"{part}\n") for part in optimizer_parts)

    def recorded_loss(self) -> set[str] | None:
        """The parts that were lost, or None."""
        for home in (HOME, NUMBERED_HOME):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return set(os.fsdecode((self._root / home / LOSS_FILE).read_bytes()).splitlines())
        return None


def _was_premature(sighting: str, torn: Iterable[Inspection]) -> bool:
    files, _, name = sighting.partition(" ")
    return files.isdecimal() and any(
        len(found.listed) > int(files) and any(entry.path == name for entry in found.candidate.entries)
        for found in torn
    )
