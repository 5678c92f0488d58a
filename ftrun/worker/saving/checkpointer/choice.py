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
    """Return the checkpoint that restore() is to load, or None to start afresh.

    `is_addressed` says that ftrun set FTRUN_RESUME_FROM with this Checkpointer in mind. `is_named` says that `folder`
    is the --checkpoint-dir. If the variable names something that cannot be loaded, this raises UsageError where that
    looks like the user's mistake, and otherwise falls back on the folder's newest checkpoint.
    """
    newest = next((saved.path for saved in own_checkpoints(folder)), None)
    value, set_by_user = os.environ.get(_VARIABLE), "FTRUN_GENERATION" not in os.environ
    # The variable is unset, is out of date because this process has saved since, or is meant for someone else.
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
        # The folder has only saves of another kind, so starting afresh would silently pass over that training.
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
