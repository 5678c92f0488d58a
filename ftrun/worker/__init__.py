"""What runs inside a rank, and what a training script may import."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ftrun.worker.saving.checkpointer import Checkpointer

__all__ = ["Checkpointer", "heartbeat"]


def __getattr__(name: str) -> type[Checkpointer]:
    if name != "Checkpointer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ftrun.worker.hook import torch_parts

    if torch_parts.lacks(torch_parts.CHECKPOINTER):
        raise ImportError(f"with this torch, or without one, ftrun cannot {torch_parts.CHECKPOINTER}; see ftctl doctor")
    from ftrun.worker.saving.checkpointer import Checkpointer  # only now, since it imports torch

    return Checkpointer


def heartbeat(step: int | None = None, *, quiet_s: float | None = None) -> None:
    """Tell ftrun that this rank has made progress. Outside ftrun it does nothing.

    `step` is the number of the training step just done. `quiet_s` declares that up to so many seconds may pass
    before the next heartbeat, as in a long evaluation; `--hang-timeout` does not run meanwhile.
    """
    if probe := getattr(sys.modules.get("_ftrun_hook"), "running_probe", None):
        probe.beat(None if step is None else int(step), float(quiet_s or 0))
