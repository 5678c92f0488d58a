"""The state of a script's own loop: its variables, and every object of its own or of torch's that they lead to."""

from __future__ import annotations

import argparse
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from ftrun.worker.saving import frames, streams
from ftrun.worker.saving.digests import ODD, is_odd
from ftrun.worker.saving.kept import TOOL_PACKAGES, Frames, Kept, package_of
from ftrun.worker.saving.loops.own_resume import resumed_names
from ftrun.worker.saving.objects import slots_and_attributes
from ftrun.worker.saving.pickling import Unsavable

# The objects of these packages are left alone, except for the kinds below.
_CLOSED = frozenset([*sys.stdlib_module_names, *TOOL_PACKAGES, "torch", "numpy", "datasets", "pyarrow"]) - {"__main__"}
_OPEN_KINDS = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(data.Sampler, data.Dataset, data.DataLoader, argparse.Namespace, types.SimpleNamespace),
)
_OPEN_MODULES = ("torch.quasirandom", "torch.distributed.algorithms", "torch.distributed.optim", "torch.distributions")
_CACHED = type(functools.cache(id))
# The rest of its attributes are of this process.
_OF_DDP = ("_modules", "_comm_hooks", "require_forward_param_sync", "require_backward_grad_sync")
_OF_THIS_PROCESS = frozenset({"_iterator", "_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx"})
_OF_OPTIMIZERS = frozenset({"state", "step"})  # the engine has the first, and a schedule wraps the second
_IDLE_HOOKS = (
    "_backward_pre",
    "_state_dict",
    "_load_state_dict",
    "_optimizer_",
    "_forward_hooks_",
    "_forward_pre_hooks_",
)


def is_users(path: str | None) -> bool:
    return bool(path) and bool(sys.modules["_ftrun_hook.marking"].is_users(path))


class ScriptState(Kept):
    """Finds the state of a script's own loop, starting from its running functions and its modules.

    `frame` is that of the innermost loop that the script is in.
    """

    def __init__(self, frame: types.FrameType) -> None:
        self.frame: types.FrameType | None = frame
        modules = {name: it for name, it in sorted(sys.modules.copy().items()) if _is_users_module(it)}
        super().__init__({**self.frames(), **{f"{name} module": it for name, it in modules.items()}}, steps=int)
        self._odd = _odd_tensors_of(self.models().values())
        loaded = resumed_names(frame)
        self.heap.always_save(lambda name, value: name in loaded and type(value) in (int, bool, type(None)))

    def _running(self) -> dict[str, types.FrameType]:
        """The script's functions, from the outermost on."""
        found, frame = [], self.frame
        while frame:
            found += [frame] if frames.is_function(frame) and is_users(frame.f_code.co_filename) else []
            frame = frame.f_back
        return {f"{it.f_code.co_name}() {depth}": it for depth, it in enumerate(reversed(found))}

    def frames(self) -> Frames:
        return {name: frames.variables(frame) for name, frame in self._running().items()}

    def set_frames(self, values: Frames) -> None:
        for name, frame in self._running().items():
            frames.set_variables(frame, values[name])

    def note_iterators(self) -> None:
        """On entering an inner loop. The way back to a snapshot leads through here, and makes them again."""
        scopes = [*self.frames().values(), self.frame.f_globals if self.frame else {}]
        self.made_again = {id(it) for scope in scopes for it in scope.values() if streams.is_stream(it)}

    def models(self) -> dict[str, torch.nn.Module]:
        modules = self.heap.of_type(torch.nn.Module)
        inner = {id(child) for module in modules.values() for child in module.children()}
        # By their order, since a script that has resumed by itself may reach them by other paths.
        return {str(number): it for number, it in enumerate(it for it in modules.values() if id(it) not in inner)}

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """A wrapper has the state of the optimizer inside it."""
        return list({id(it.state): it for it in self.heap.of_type(torch.optim.Optimizer).values()}.values())

    def refuse_odd_tensors(self, models: Iterable[torch.nn.Module], optimizers: Iterable[Any]) -> None:
        """Such as 8-bit moments. A framework's checkpoint would hold them, but a loop has only the snapshot."""
        for key, now in _odd_tensors_of(models).items():
            if now is None or now != self._odd.get(key):
                raise Unsavable(f"`{key[1]}` changes, and is {ODD}")
        for state in (it for optimizer in optimizers for it in optimizer.state.values()):
            for name, value in state.items() if isinstance(state, dict) else ():
                if torch.is_tensor(value) and is_odd(value):
                    raise Unsavable(f"the optimizer's `{name}` is {ODD}")

    def attributes(self, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        if kind is types.CellType:
            return dict(_contents_of(value))
        if kind is types.FunctionType:
            own = {"__closure__": value.__closure__, "__defaults__": value.__defaults__}
            return vars(value) | own if is_users(value.__code__.co_filename) else None
        if kind is _CACHED:
            caches = (it for it in gc.get_referents(value) if type(it) is dict and it is not vars(value))
            is_plain = value.cache_info().maxsize is None and self.attributes(value.__wrapped__) is not None
            return {"cache": next(caches)} if is_plain else None
        if issubclass(kind, types.ModuleType | type):
            module = value if issubclass(kind, types.ModuleType) else sys.modules.get(value.__module__)
            named = vars(value).items() if _is_users_module(module) else None
            return named and {name: it for name, it in named if not name.startswith(("__", "_abc", "@"))}
        is_open = issubclass(kind, _OPEN_KINDS) or str(kind.__module__).startswith(_OPEN_MODULES)
        if not is_open and (package_of(kind) in _CLOSED or super().is_tool(value)):
            return None
        found = slots_and_attributes(value)
        if issubclass(kind, DistributedDataParallel):
            return {name: found[name] for name in _OF_DDP if name in found}
        hidden = _OF_THIS_PROCESS | _OF_OPTIMIZERS if issubclass(kind, torch.optim.Optimizer) else _OF_THIS_PROCESS
        return {
            name: it for name, it in found.items() if type(name) is str and name not in hidden and not _is_idle(name)
        }


def _odd_tensors_of(models: Iterable[torch.nn.Module]) -> dict[tuple[int, str], tuple[int, int] | None]:
    """By model and name, the id and the version of each. One that is trained has None, as it is sure to change."""
    named = ((id(it), name, tensor) for it in models for name, tensor in (*it.named_parameters(), *it.named_buffers()))
    return {
        (model, name): None if tensor.requires_grad else (id(tensor), tensor._version)
        for model, name, tensor in named
        if is_odd(tensor)
    }


def _is_idle(name: str) -> bool:
    """Hooks that take no part in a step. Each module has a dozen such dicts, which would only take time."""
    return name.startswith(_IDLE_HOOKS) and "hooks" in name


def _is_users_module(module: Any) -> bool:
    path = vars(module).get("__file__") if type(module) is types.ModuleType else None
    if type(path) is str and module.__name__.startswith("ftrun."):  # it may be another copy than the hook's
        return False
    return type(path) is str and is_users(path) and path.endswith(".py") and "_remote_module_" not in path


def _contents_of(cell: types.CellType) -> Iterator[tuple[str, Any]]:
    try:
        yield "cell_contents", cell.cell_contents
    except ValueError:  # it is empty
        return
