"""Which scheduler started this process."""

from __future__ import annotations

from collections.abc import Mapping

from ftrun.schedulers.interface import Scheduler
from ftrun.schedulers.kubernetes import Kubernetes
from ftrun.schedulers.slurm.scheduler import Slurm


def detect_scheduler(environ: Mapping[str, str]) -> Scheduler:
    if Slurm.is_present(environ):  # first, since its nodes may be pods
        return Slurm(environ)
    return Kubernetes() if Kubernetes.is_present(environ) else Scheduler()
