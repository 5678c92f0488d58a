"""Checking a resume: what a framework has loaded must be what it was asked to save, bit for bit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ftrun.worker.checkpointer.digests import checksums, digest


class ResumeError(RuntimeError):
    """The state that came back is not the one that was saved."""


def digests_of(model: torch.nn.Module, optimizers: Iterable[Any]) -> dict[str, int]:
    """By the words that name each part in a message."""
    optimizers = list(optimizers)
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    # A loader may turn a step count into another type, and need not keep the order of the parameters' states.
    moments = sorted(checksums(tensor for tensor in optimizer_tensors(optimizers) if tensor.dim()))
    return {
        "the weights": weights_digest(model),
        "the optimizer's state": digest([total for total in moments if total]),
        "the learning rates": digest([float(group.get("lr") or 0) for group in groups]),
    }


def weights_digest(model: torch.nn.Module) -> int:
    return digest(checksums(getattr(weight, "ds_tensor", weight) for weight in model.parameters()))


def optimizer_tensors(optimizers: Iterable[Any]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        for state in getattr(optimizer, "state", {}).values():
            values = state.values() if isinstance(state, dict) else ()
            yield from (value for value in values if isinstance(value, torch.Tensor))
