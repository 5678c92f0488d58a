"""Which scheduler started this process."""

from __future__ import annotations

from collections.abc import Mapping

from ftrun.schedulers.interface import Scheduler
from ftrun.schedulers.slurm.scheduler import Slurm


def detect_scheduler(environ: Mapping[str, str]) -> Scheduler:
    return Slurm(environ) if Slurm.is_present(environ) else Scheduler()
