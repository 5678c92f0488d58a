"""Which checkpoint restore() loads: the one that FTRUN_RESUME_FROM names, or else the folder's newest."""

from __future__ import annotations

import os
from pathlib import Path

from ftrun.errors import UsageError
from ftrun.snapshots.staging import own_checkpoints
from ftrun.worker.saving.checkpointer.state import outline_key
from ftrun.worker.saving.peers import warn

_VARIABLE = "FTRUN_RESUME_FROM"
_saved_in: set[Path] = set()


def note_saving(folder: Path) -> None:
    """The variable says where the process starts. A later Checkpointer there wants what has been saved since."""
    _saved_in.add(folder.resolve())


def choose_checkpoint(folder: Path, *, is_addressed: bool, is_named: bool) -> Path | None:
    """`is_addressed`: ftrun set the variable with this Checkpointer in mind. `is_named`: by --checkpoint-dir."""
    newest = next((saved.path for saved in own_checkpoints(folder)), None)
    value, set_by_user = os.environ.get(_VARIABLE), "FTRUN_GENERATION" not in os.environ
    if value is None or folder.resolve() in _saved_in or not (is_addressed or set_by_user):
        return newest
    if not value:
        if newest:
            warn(f"{_VARIABLE} is empty, so restore() starts afresh and not from {newest}")
        return None
    wanted = Path(value).absolute()
    if _is_loadable(wanted):
        return wanted
    if not wanted.exists():  # the job that owns the folder may have saved again since ftrun looked
        problem = f"{wanted}, which {_VARIABLE} names, does not exist"
        if set_by_user or not newest:
            raise UsageError(problem)
    else:
        problem = f"{wanted} was not written by a Checkpointer"
        holds_other_saves = is_named and not newest and wanted.resolve().is_relative_to(folder.resolve())
        if set_by_user or holds_other_saves:
            raise UsageError(f"{problem}; load it yourself, and use a new folder")
    if is_named:  # otherwise ftrun may be following other saves of the script
        warn(f"{problem}, so restore() starts {f'from {newest.name}' if newest else 'afresh'}")
    return newest


def _is_loadable(path: Path) -> bool:
    """A Checkpointer wrote it, though it may have been renamed since, or have lost its marker."""
    try:
        return outline_key(0).encode() in (path / ".metadata").read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return False
