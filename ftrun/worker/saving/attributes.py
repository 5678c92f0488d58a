"""What a script's own classes keep beside a framework's state, such as a callback's counter or GRPO's completions."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ftrun.worker.saving.kept import TOOL_PACKAGES, Kept, package_of
from ftrun.worker.saving.objects import slots_and_attributes

_FRAMEWORKS = ("torch", "transformers", "accelerate", "peft", "deepspeed", "datasets", "numpy", "tokenizers")
_LIGHTNINGS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_NOT_THE_SCRIPTS = frozenset([*sys.stdlib_module_names, *TOOL_PACKAGES, *_FRAMEWORKS, *_LIGHTNINGS]) - {"__main__"}
_NUMBERS, _PARTS_OF_MODULES = (int, float, bool), ("_parameters", "_buffers", "_modules")


class Attributes(Kept):
    """The script's own state under a framework: the attributes of `holders` and of the models, and what they hold.

    Any further model that is found on the way, such as an average of the weights, is added to `models`.
    """

    def __init__(
        self, holders: Mapping[str, Any], models: Mapping[str, torch.nn.Module], steps: Callable[[], int]
    ) -> None:
        modules = {f"{name}.{path}": it for name, model in models.items() for path, it in model.named_modules()}
        own = {name: holder for name, holder in holders.items() if _is_the_scripts(type(holder))}
        super().__init__(own | modules, steps)
        known = set(map(id, modules.values()))
        found = {path: it for path, it in self.heap.of_type(torch.nn.Module).items() if id(it) not in known}
        inner = {id(child) for module in found.values() for child in module.children()}
        self.models = dict(models) | {str(path): it for path, it in found.items() if id(it) not in inner}

    def attributes(self, value: Any) -> dict[str, Any] | None:
        kind: Any = type(value)
        found = None
        if _is_the_scripts(kind) and not issubclass(kind, type | torch.utils.data.Dataset | torch.optim.Optimizer):
            theirs = _frameworks_names(kind)
            found = {name: inner for name, inner in slots_and_attributes(value).items() if name not in theirs}
        if issubclass(kind, torch.nn.Module) and not issubclass(kind, torch.nn.parallel.DistributedDataParallel):
            # A callback may change a setting of any layer, such as the rate of its dropout.
            settings = {name: it for name, it in vars(value).items() if type(it) in _NUMBERS and name[0] != "_"}
            return (found or {}) | settings | {name: vars(value)[name] for name in _PARTS_OF_MODULES}
        return found

    def is_tool(self, value: Any) -> bool:
        """A callback may keep the framework's trainer, or one of its loggers."""
        is_data = isinstance(value, Mapping | torch.nn.Module)
        return super().is_tool(value) or (
            package_of(type(value)) in (*_LIGHTNINGS, "transformers", "accelerate") and not is_data
        )


def _is_the_scripts(kind: type) -> bool:
    return package_of(kind) not in _NOT_THE_SCRIPTS


@functools.cache
def _frameworks_names(kind: type) -> frozenset[str]:
    """The attributes that its base classes set. The framework looks after those."""
    bases = (base for base in kind.__mro__ if not _is_the_scripts(base))
    of_modules = vars(torch.nn.Module()) if issubclass(kind, torch.nn.Module) else ()
    return frozenset(of_modules).union(*map(_names_set_by, bases))


@functools.cache
def _names_set_by(kind: type) -> set[str]:
    members = [it.fset if isinstance(it, property) else it for it in vars(kind).values()]
    codes = [getattr(inspect.unwrap(it), "__code__", None) for it in members if isinstance(it, types.FunctionType)]
    steps = ((before, it) for code in codes if code for before, it in itertools.pairwise(dis.get_instructions(code)))
    return {it.argval for before, it in steps if it.opname == "STORE_ATTR" and "self" in str(before.argval)}
