"""The checks of the checkpoint folder. Each may block."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ftrun.ctl.doctor.findings import Finding
from ftrun.saves.choose import Chooser
from ftrun.saves.folder import Folder
from ftrun.saves.judge import Witnessed
from ftrun.saves.names import Naming
from ftrun.snapshots.staging import can_rename_folders
from ftrun.words import some_of

FOLDER_FIX = "check the mount and its permissions, or choose a --checkpoint-dir on storage that all nodes share"
_TORN_FIX = "nothing, if it is being saved now or is not needed: ftrun sets it aside before a launch"
_TORN_LISTED = 8


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def _try_writing(place: Path) -> None:
    fd, name = tempfile.mkstemp(prefix=".ftctl-trial-", dir=place)
    try:
        with open(fd, "wb") as trial:
            trial.write(bytes(4096))
            trial.flush()
            os.fsync(fd)
    finally:
        with suppress(OSError):
            os.unlink(name)  # only once it is closed: FUSE removes an open file by renaming it


class Marker:
    """A hidden file that the first node makes for a moment, to prove that the others see the same folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, f".ftctl-doctor-{name}"
        self._made: Path | None = None

    def check(self, first_node: str | None, patience_s: float) -> Iterator[Finding]:
        """Check that the folder can be written and is shared. `first_node` is None on the first node itself."""
        place = _nearest_existing(self._folder)
        try:
            os.listdir(place)
            _try_writing(place)
            can_rename = can_rename_folders(place)
            if first_node is None:
                (place / self._name).touch(exist_ok=False)
                self._made = place / self._name
        except OSError as error:
            yield Finding("folder", "fail", f"{place} cannot be read and written ({error.strerror})", FOLDER_FIX)
            return
        deadline = time.monotonic() + patience_s
        while self._name not in os.listdir(place):  # listing makes NFS forget that the file was missing
            if time.monotonic() > deadline:
                yield Finding(
                    "folder", "fail", f"{place} does not show a file that {first_node} made there", FOLDER_FIX
                )
                return
            time.sleep(0.1)
        state = "is in reach, and can be written" if place == self._folder else f"is not there yet; {place} can hold it"
        if can_rename:
            yield Finding("folder", "ok", f"{self._folder} {state}")
        else:
            summary = f"{place} cannot rename a folder, so a torn save cannot be set aside, and some savers fail there"
            fix = "nothing for ftrun's Checkpointer; otherwise choose a --checkpoint-dir on a mount that can rename"
            yield Finding("folder", "warn", summary, fix)

    def remove(self) -> list[Finding]:
        if self._made:
            with suppress(OSError):
                self._made.unlink()
        return []


def check_checkpoints(path: Path, pattern: str | None) -> Iterator[Finding]:
    root = os.path.abspath(path)
    survey = Chooser(Folder(root, Naming(root, pattern or "")), Witnessed()).survey(wait=False)
    torn = [(it.name, it.reason) for it in survey.torn] + [
        (os.path.relpath(it.path, root), it.reason) for it in survey.repairs
    ]
    if survey.whole:
        newest, *older = (checkpoint.name for checkpoint in survey.whole)
        summary = f"a job would resume from {newest}, whose files are all there and end as their format demands"
        yield Finding("checkpoints", "ok", summary + (f"; also whole: {some_of(older)}" if older else ""))
    elif survey.unrecognised:
        summary = f"{some_of(survey.unrecognised)}: not recognised, so a torn save would go unnoticed"
        yield Finding("checkpoints", "warn", summary, "describe the checkpoints' names with --checkpoint-pattern")
    elif survey.refusal:
        summary, _, fix = survey.refusal.rpartition("; ")
        yield Finding("checkpoints", "fail", summary, fix)
    else:
        yield Finding("checkpoints", "ok", "no whole checkpoint yet, so a job would start from scratch")
    for name, reason in torn[:_TORN_LISTED]:
        yield Finding("checkpoints", "warn", f"{name} is not whole: {reason}", _TORN_FIX)
    if rest := torn[_TORN_LISTED:]:
        yield Finding("checkpoints", "warn", f"not whole either: {some_of(name for name, _ in rest)}", _TORN_FIX)
