"""What a process that saves owes until it ends: to keep others off its folder, and to own up if it saved nothing."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ftrun.errors import EXIT_TRAINING_FAILED
from ftrun.node.processes import identity
from ftrun.saves.files.notes import Notes
from ftrun.saves.owner import Ownership
from ftrun.snapshots.staging import own_checkpoints


def claim_without_agent(folder: Path) -> str | None:
    """Returns who owns the folder, if another job does."""
    with suppress(OSError):  # the save that follows says what is wrong, if anything is
        folder.mkdir(parents=True, exist_ok=True)
        if rival := _ownership(folder.resolve()).claim(identity.member_id(), generation=0):
            return str(rival)
    return None


@functools.cache
def _ownership(folder: Path) -> Ownership:
    ownership = Ownership(Notes(folder, True), os.path.basename(sys.argv[0]))
    _at_exit(ownership.release)
    return ownership


class WriteHistory:
    """How one rank's writes have gone.

    If the last write in the background fails, no later call can raise its error, so an exit handler reports it.
    """

    def __init__(self, folder: Path, token: str) -> None:
        self._folder, self._token = folder, token
        self.committed = False
        self.last_error = ""  # counts only if nothing is ever committed
        _at_exit(self._fail_if_unsaved)

    def _fail_if_unsaved(self) -> None:
        """At exit, sets the exit code to 1 if a write has failed and no rank has committed a checkpoint."""
        if self.committed or not self.last_error or hasattr(sys, "last_value"):  # a traceback has its own exit code
            return
        with suppress(OSError):  # another rank may have been the one to commit
            if any(saved.id.startswith(self._token) for saved in own_checkpoints(self._folder)):
                return
        sys.stderr.write(f"ftrun: the Checkpointer could not commit any checkpoint: {self.last_error}\n")
        # Python's exit handlers cannot set the code, and os._exit would skip the script's own. C's run after them,
        # in reverse order: fflush, and then _exit.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(EXIT_TRAINING_FAILED), None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _at_exit(work: Callable[[], None]) -> None:
    pid = os.getpid()
    atexit.register(lambda: work() if os.getpid() == pid else None)  # not in a forked child
