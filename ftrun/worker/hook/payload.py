"""What is in the object that a script hands to `torch.save`."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import steps

if TYPE_CHECKING:
    from .messages import Content

_MAX_VALUES, _MAX_ITEMS = 200_000, 4096
_KEYS: dict[Any, Content] = {
    **dict.fromkeys(("param_groups", "exp_avg", "momentum_buffer", "optimizer", "optimizer_state_dict"), "optimizer"),
    **dict.fromkeys(("model", "state_dict", "model_state_dict"), "weights"),
}


class Payload(NamedTuple):
    """A summary of a saved object, by which the agent tells a checkpoint from an output and one save from the next."""

    holds: list[Content]
    size_bytes: int
    mark: int | None  # a digest of the whole numbers at its top, such as the epoch
    best: int | None = None  # the same of its best score so far


def describe(state: Any, torch: Any) -> Payload:
    if type(state) is torch.Tensor:  # an output, and scripts save those by the thousand
        return Payload([], state.nbytes, None)
    holds: set[Content] = set()
    sizes: dict[int, int] = {}  # by address, as tied weights are saved once
    waiting: list[tuple[Any, Any]] = [("", state)]
    for key, value in waiting:
        if isinstance(value, torch.Tensor):
            local = getattr(value, "_local_tensor", value)
            if local.layout is torch.strided:
                sizes[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()
            if str(key).endswith(("weight", "bias")):
                holds.add("weights")
        elif isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
            holds.add("weights" if isinstance(value, torch.nn.Module) else "optimizer")
        elif isinstance(value, Mapping) and len(waiting) < _MAX_VALUES:
            # `Module.state_dict` marks what it returns.
            holds.update(["weights"] if hasattr(value, "_metadata") else [])
            holds.update(_KEYS[name] for name in _KEYS if name in value and not isinstance(value[name], str))
            waiting += value.items()
        elif isinstance(value, (list, tuple)) and len(waiting) < _MAX_VALUES:
            waiting += [(key, item) for item in value[:_MAX_ITEMS]]
    live = getattr(parameter := steps.first_parameter(), "_local_tensor", parameter)
    if live is not None and live.untyped_storage().data_ptr() in sizes:
        holds.add("weights")
    top = state.values() if isinstance(state, Mapping) else state if isinstance(state, (list, tuple)) else ()
    counters = [value for value in top if type(value) is int]
    items = state.items() if isinstance(state, Mapping) else ()
    scores = [value for key, value in items if "best" in str(key) and _is_a_number(value, torch)]
    return Payload(sorted(holds), sum(sizes.values()), _digest(counters), _digest([float(it) for it in scores]))


def is_finite(state: Any, torch: Any) -> bool:
    """Whether all of its tensors are. That reads every number, so ask only when the live weights are not."""
    if isinstance(state, torch.Tensor):
        return bool(getattr(state, "_local_tensor", state).isfinite().all())
    if isinstance(state, torch.nn.Module):
        return is_finite([*state.parameters(), *state.buffers()], torch)
    if isinstance(state, (Mapping, list, tuple)):
        return all(is_finite(it, torch) for it in (state.values() if isinstance(state, Mapping) else state))
    if type(state).__module__ == "numpy":
        return math.isfinite(state.sum())
    return state is None or isinstance(state, (str, int, float))  # any other object might hide NaN


def _is_a_number(value: Any, torch: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is torch.Tensor and not (value.dim() or value.requires_grad))


def _digest(numbers: list[Any]) -> int | None:
    return zlib.crc32(repr(numbers).encode()) if numbers else None
