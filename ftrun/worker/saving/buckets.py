"""Making a new DistributedDataParallel add gradients up in the order that the undisturbed run had come to.

DDP lays its buckets out again after its first step, in the order in which the gradients arrived. With three ranks or
more, where a number lies in a bucket decides how its sum is rounded. So a resumed rank shows its DDP that order first.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ftrun.worker.hook import torch_parts


class GradientOrder:
    """Records the order in which each DDP's gradients first arrive, and replays a saved order after a resume."""

    def __init__(self, models: Iterable[Any]) -> None:
        wrappers = {id(it): it for model in models for it in model.modules() if isinstance(it, DistributedDataParallel)}
        self._wrappers = (
            [] if torch_parts.lacks(torch_parts.ROUNDING) else list(filter(_lays_out_again, wrappers.values()))
        )
        self.orders: list[list[int]] = [[] for _ in self._wrappers]
        for wrapper, order in zip(self._wrappers, self.orders, strict=True):
            for number, weight in enumerate(wrapper.parameters()):
                if weight.requires_grad:
                    _note_first_gradient(weight, number, order)

    def repeat(self, orders: list[list[int]]) -> None:
        """Runs a dummy backward pass in the saved order. All ranks must call it, and must then drop its gradients."""
        wrappers, self._wrappers = self._wrappers, []  # only once
        for wrapper, order in zip(wrappers, orders, strict=False):
            weights = list(wrapper.parameters())
            trained = {number for number, weight in enumerate(weights) if weight.requires_grad}
            if set(order) == trained and not wrapper._has_rebuilt_buckets:
                wrapper.reducer.prepare_for_forward()
                wrapper.reducer.prepare_for_backward([])
                with torch.enable_grad():  # autograd runs what was computed last first
                    torch.autograd.backward([weights[number].sum() for number in reversed(order)])


def _lays_out_again(wrapper: DistributedDataParallel) -> bool:
    is_usual = not (wrapper.find_unused_parameters or wrapper.static_graph or wrapper._comm_hooks)
    return is_usual and wrapper.process_group.size() > 2


def _note_first_gradient(weight: torch.Tensor, number: int, order: list[int]) -> None:
    has_come = False

    def note(_: torch.Tensor) -> None:
        nonlocal has_come
        if not has_come:
            has_come = True
            order.append(number)

    weight.register_post_accumulate_grad_hook(note)  # type: ignore[no-untyped-call]
