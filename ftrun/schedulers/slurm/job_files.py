"""What a Slurm job's tasks leave for its batch script, and for its next run after a requeue."""

from __future__ import annotations

import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.journal.places import index_folder
from ftrun.outcome import LastSave, Outcome
from ftrun.schedulers.slurm import record as records
from ftrun.schedulers.slurm.step import cluster_name, number

_KEPT_S = 30 * 24 * 3600


class Exit(records.Versioned, frozen=True, kw_only=True):
    exit_code: int
    reason: str = ""
    is_verdict: bool = False


class _Progress(records.Versioned, frozen=True, kw_only=True):
    last_save: LastSave


class JobFiles:
    """Each file's name begins with the run: the number of requeues before it. Writing never raises."""

    def __init__(self, environ: Mapping[str, str], cluster: str, run: int) -> None:
        job = re.sub(r"\W", "-", environ.get("SLURM_JOB_ID", ""))
        self.folder, self.run = index_folder(environ) / ".slurm-jobs" / f"{cluster}.{job}", run

    @classmethod
    def of_job(cls, environ: Mapping[str, str]) -> JobFiles:
        return cls(environ, cluster_name(environ), number(environ, "SLURM_RESTART_COUNT"))

    def note_start(self, step: int) -> None:
        """So that a step which is killed outright does not inherit the verdict of the one before."""
        self._write(f"step.{step}.started", records.Versioned())
        with suppress(OSError):
            for folder in self.folder.parent.iterdir():
                if folder.stat().st_mtime < time.time() - _KEPT_S:
                    shutil.rmtree(folder)

    def note_exit(self, step: int, outcome: Outcome) -> None:
        """Nodes that end alike write the same file."""
        name = f"step.{step}.{'verdict' if outcome.is_verdict else 'exit'}.{outcome.exit_code}"
        self._write(name, Exit(exit_code=outcome.exit_code, reason=outcome.reason, is_verdict=outcome.is_verdict))

    def verdict(self) -> Exit | None:
        """Of the step that was heard of last. None if no ftrun has run. Raises OSError."""
        paths = sorted(self.folder.glob(f"{self.run}.step.*"), key=_order_of_writing)
        if not paths:
            return None
        step = _step_of(paths[-1])
        exits = [end for path in paths if _step_of(path) == step and (end := records.read(path, Exit))]
        if verdicts := [end for end in exits if end.is_verdict]:
            return max(verdicts, key=lambda end: end.exit_code)  # there are several if the step ran several jobs
        if exits:
            return exits[-1]  # the job went on without the nodes that left before
        return Exit(exit_code=EXIT_MACHINES_FAILED, reason="no agent lived to tell how the job ended")

    def note_save(self, last_save: LastSave) -> None:
        self._write("progress", _Progress(last_save=last_save))

    def earlier_saves(self) -> list[LastSave | None]:
        """The last one of each earlier run."""
        found = (records.read(self.folder / f"{run}.progress", _Progress) for run in range(self.run))
        return [it.last_save if it else None for it in found]

    def _write(self, name: str, content: records.Versioned) -> None:
        with suppress(OSError):
            records.make_folder(self.folder)
            records.write(Path(self.folder, f"{self.run}.{name}"), content)


def _step_of(path: Path) -> str:
    return path.name.split(".")[2]


def _order_of_writing(path: Path) -> tuple[int, int, str]:
    """Some file systems keep whole seconds. Then the later step comes last."""
    step = _step_of(path)
    return path.stat().st_mtime_ns, int(step) if step.isdecimal() else -1, path.name
