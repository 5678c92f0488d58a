"""What a Slurm job's tasks leave for its batch script, and for its next run after a requeue."""

from __future__ import annotations

import os
import random
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.journal.places import index_folder
from ftrun.outcome import LastSave
from ftrun.schedulers.slurm import record as records
from ftrun.schedulers.slurm.step import cluster_name, number

_KEPT_S = 30 * 24 * 3600
_PRUNED_AT_ONCE = 50  # or each task of a large array would look at every other's folder
ANSWER_S = 5.0
IN_BATCH_SHELL = -1  # in place of a step's number


class ExitNote(records.Versioned, frozen=True, kw_only=True):
    """A stored note of how ftrun ended on one node, which `ftctl verdict` reads."""

    exit_code: int
    reason: str = ""
    is_verdict: bool = False  # of the whole job, and not of one node
    may_requeue: bool = False
    was_killed: bool = False  # its agent, and not because the job was being stopped
    dispensable: int = 0  # how many of the step's nodes the job can do without


class _Progress(records.Versioned, frozen=True, kw_only=True):
    last_save: LastSave


class JobFiles:
    """The folder of one Slurm job's notes. Writing a note never raises.

    A "run" is the job between two requeues. Each file's name begins with the number of its run.
    """

    def __init__(self, environ: Mapping[str, str], cluster: str, run: int) -> None:
        job = re.sub(r"\W", "-", environ.get("SLURM_JOB_ID", ""))
        self.folder, self.run = index_folder(environ) / ".slurm-jobs" / f"{cluster}.{job}", run

    @classmethod
    def of_job(cls, environ: Mapping[str, str]) -> JobFiles:
        return cls(environ, cluster_name(environ), number(environ, "SLURM_RESTART_COUNT"))

    def note_start(self, step: int) -> None:
        """Write the note that stands if nothing more is heard of the step.

        It asks for no requeue, as that may be a cancel.
        """
        unheard = ExitNote(exit_code=EXIT_MACHINES_FAILED, reason="no agent lived to tell how the job ended")

        def work() -> None:
            if step == IN_BATCH_SHELL:  # each run there stands for a step, so a retry's verdict replaces the first
                for path in self.folder.glob(f"{self.run}.step.{step}.*"):
                    path.unlink()
            self._write(f"step.{step}.started", unheard)
            folders = list(self.folder.parent.iterdir())
            for folder in random.sample(folders, min(len(folders), _PRUNED_AT_ONCE)):
                if folder.stat().st_mtime < time.time() - _KEPT_S:
                    shutil.rmtree(folder)

        _unless_it_hangs(work)

    def note_exit(self, step: int, node: str, end: ExitNote) -> None:
        """Note how this node has ended. Nodes that know the same verdict write the same file."""
        name = f"verdict.{end.exit_code}" if end.is_verdict else f"exit.{node}"
        _unless_it_hangs(lambda: self._write(f"step.{step}.{name}", end))

    def verdict(self) -> ExitNote | None:
        """How the step that was heard of last has ended, or None if no ftrun has run. Raises OSError."""
        paths = sorted(self.folder.glob(f"{self.run}.step.*"), key=_order_of_writing)
        # Keep only the notes of the step that wrote last.
        own = [path for path in paths if _step_of(path) == _step_of(paths[-1])]
        own.sort(key=lambda path: path.suffix != ".started")  # another node may end before the first has begun
        exits = [end for path in own if (end := records.read(path, ExitNote))]
        if verdicts := [end for end in exits if end.is_verdict]:
            return max(verdicts, key=lambda end: end.exit_code)  # there are several if the step ran several jobs
        # No node knew of a verdict. If no more nodes have left than the job can do without, their exits did not end it.
        # The ".started" note, which is first in `exits` and makes it longer than `left`, then stands.
        left = sum(path.suffix != ".started" for path in own)
        if left < len(exits) and left <= exits[-1].dispensable:
            return exits[0]  # the job went on without those that left, and was then killed
        return exits[-1] if exits else None

    def have_left(self, step: int, nodes: Collection[str]) -> bool:
        """Whether each of these nodes has ended without knowing of a verdict."""
        with suppress(OSError):
            return {f"{self.run}.step.{step}.exit.{node}" for node in nodes} <= set(os.listdir(self.folder))
        return False

    def note_save(self, last_save: LastSave) -> None:
        self._write("progress", _Progress(last_save=last_save))

    def last_saves(self) -> list[LastSave | None]:
        """The last save of each run, up to this one."""
        found = (records.read(self.folder / f"{run}.progress", _Progress) for run in range(self.run + 1))
        return [progress.last_save if progress else None for progress in found]

    def note_stopping(self, node: str) -> None:
        self._write(f"stopping.{node}", records.Versioned())

    def note_stopped(self, node: str) -> None:
        with suppress(OSError):
            (self.folder / f"{self.run}.stopping.{node}").unlink()

    def any_is_stopping(self) -> bool:
        with suppress(OSError):
            return any(self.folder.glob(f"{self.run}.stopping.*"))
        return False

    def is_first_to_tell(self, topic: str) -> bool:
        """Whether this node is the first of this run to ask, so that a message is printed only once."""
        try:
            (self.folder / f"{self.run}.told.{topic}").touch(0o600, exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _write(self, name: str, content: records.Versioned) -> None:
        with suppress(OSError):
            records.make_folder(self.folder)
            records.write(Path(self.folder, f"{self.run}.{name}"), content)


def _unless_it_hangs(work: Callable[[], None]) -> None:
    """Run `work`, but wait only a few seconds for it. A home folder that hangs must not hold up a launch or an exit."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the guard
        with suppress(OSError):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(ANSWER_S)


def _step_of(path: Path) -> str:
    return path.name.split(".")[2]


def _order_of_writing(path: Path) -> tuple[int, int, str]:
    """A sort key by time. Some file systems keep only whole seconds, so the step's number breaks ties."""
    step = _step_of(path)
    return path.stat().st_mtime_ns, int(step) if step.isdecimal() else -1, path.name
