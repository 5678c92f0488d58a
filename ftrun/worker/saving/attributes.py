"""What a script's own classes keep beside a framework's state, such as a callback's counter or GRPO's completions."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ftrun.worker.saving.objects import Heap, Packed, Unsavable, slots_and_attributes

_FRAMEWORKS = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "deepspeed",
    "datasets",
    "numpy",
    "ftrun",
    "tqdm",
    "wandb",
)
_LIGHTNINGS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_NOT_THE_SCRIPTS = frozenset([*sys.stdlib_module_names, *_FRAMEWORKS, *_LIGHTNINGS]) - {"__main__"}


class Attributes:
    """Of `holders`, and of what they lead to. An object with a change that cannot be saved is left as it is."""

    def __init__(self, holders: Mapping[str, Any], models: Mapping[str, torch.nn.Module]) -> None:
        modules = {f"{name}.{path}": it for name, model in models.items() for path, it in model.named_modules()}
        own = {name: holder for name, holder in {**holders, **modules}.items() if _is_the_scripts(type(holder))}
        # With their tensors, so that an attribute which refers to a weight goes on doing so.
        weights = {f"{name}:{key}": it for name, model in models.items() for key, it in model.named_parameters()}
        self._heap = Heap(own and {**own, **weights}, self)
        tensors = self._heap.of_type(torch.Tensor)
        self._tensors = {repr(path): tensor for path, tensor in tensors.items() if path[0] not in weights}

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._tensors

    def capture(self) -> Packed:
        return self._heap.capture(is_lenient=True)

    def restore(self, packed: Packed) -> None:
        self._heap.restore(packed)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        kind: Any = type(value)
        if not _is_the_scripts(kind) or issubclass(kind, type | torch.utils.data.Dataset | torch.optim.Optimizer):
            return None
        theirs = _frameworks_names(kind)
        return {name: inner for name, inner in slots_and_attributes(value).items() if name not in theirs}

    def stand_in(self, value: Any) -> Any:
        raise Unsavable(type(value).__name__)

    def bring_back(self, stand_in: Any, live: Any) -> Any:
        return live


def _is_the_scripts(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _NOT_THE_SCRIPTS


@functools.cache
def _frameworks_names(kind: type) -> frozenset[str]:
    """The attributes that the code of its base classes speaks of. The framework looks after those."""
    bases = [base for base in kind.__mro__ if not _is_the_scripts(base)]
    members = [member for base in bases for member in vars(base).values()]
    functions = [inspect.unwrap(it) for it in members if isinstance(it, types.FunctionType)]
    functions += [it.fset for it in members if isinstance(it, property) and it.fset]
    names = {name for it in functions if hasattr(it, "__code__") for name in _names_in(it.__code__)}
    return frozenset(names | vars(torch.nn.Module()).keys() | {name for base in bases for name in vars(base)})


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
