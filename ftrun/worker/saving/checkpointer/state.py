"""From the script's objects to flat, named values as DCP has them, and back.

Beside its tensors, each rank saves an outline: its nested state with a reference in each tensor's place. That keeps
what flattening loses (integer keys, empty dicts), and tells a fresh optimizer which tensors it is about to have.
"""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ftrun.errors import UsageError
from ftrun.worker.saving.digests import local

RESERVED = "ftrun"
_REFERENCE = "ftrun.tensor"  # heads a plain tuple, so that a checkpoint loads without ftrun
Where = tuple[Any, ...]


def outline_key(rank: int) -> str:
    return f"{RESERVED}.rank{rank}"


@dataclass
class Flat:
    """The state at one moment, with each tensor and each other value under a flat key."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)  # of modules: ranks may differ, and DDP goes by rank 0's
    shared: dict[str, torch.Tensor] = field(default_factory=dict)  # those that are taken to be the same on all ranks
    trained: dict[str, torch.Tensor] = field(
        default_factory=dict
    )  # what this rank has of weights and optimizers' state

    @property
    def gpus(self) -> list[torch.device]:
        return _gpus_of(self.tensors.values())


def _gpus_of(values: Iterable[Any]) -> list[torch.device]:
    """A script need not have made its GPU the current one."""
    return list(dict.fromkeys(value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda))


class State:
    """The objects that the script gave the Checkpointer. It flattens them for a save, and loads them in place."""

    def __init__(self, objects: Mapping[str, Any], rank: int) -> None:
        if not isinstance(objects, Mapping) or not objects:
            raise UsageError('give the Checkpointer a dict of what to save: {"model": model, "optimizer": optimizer}')
        for name, each in objects.items():
            if not isinstance(name, str) or name.partition(".")[0] in (RESERVED, "step"):
                raise UsageError(f"the name {name!r} cannot be used in a Checkpointer's state; choose another")
            if not (_is_stateful(each) or isinstance(each, dict | torch.Tensor | torch.Generator)):
                raise UsageError(
                    f"the Checkpointer cannot restore {name!r} ({type(each).__name__}) in place; give it "
                    "state_dict() and load_state_dict(), or keep it in a dict"
                )
        self._objects = {name: _unwrapped(each) for name, each in objects.items()}
        self._rank = rank
        self._has_other_types = False  # of weights, than those that were saved
        self.own_keys: set[str] = set()  # of models' and optimizers' tensors that have differed between the ranks

    def flatten(self, step: int, world_size: int, ended_passes: list[str] | None) -> Flat:
        flat = Flat()

        def visit(where: Where, value: Any) -> Any:
            key, owner = _key(where), self._objects[where[0]]
            if key in flat.tensors or key in flat.objects:
                raise UsageError(f"two values in the Checkpointer's state are both named {key}; rename one")
            if not _is_plain_tensor(value):
                if self._rank == 0:
                    flat.objects[key] = value  # for a plain dcp.load
                return value
            is_own = key in self.own_keys or not isinstance(owner, nn.Module | Optimizer)
            if isinstance(owner, nn.Module) and not isinstance(value, nn.Parameter):
                flat.buffers.add(key)
            elif isinstance(owner, nn.Module | Optimizer):
                flat.trained[key] = local(value)
                flat.shared.update({} if is_own or isinstance(value, DTensor) else {key: value})
            if self._rank and is_own and not isinstance(value, DTensor):
                key = f"{outline_key(self._rank)}.{key}"
            flat.tensors[key] = value
            placements = value.placements if isinstance(value, DTensor) else None
            return _REFERENCE, key, tuple(value.shape), value.dtype, value.device.type, placements

        outline = {name: _mapped(state, (name,), visit) for name, state in self._states().items()}
        own = {"state": outline, "random": random_state(flat.gpus), "step": step, "world_size": world_size}
        flat.objects[outline_key(self._rank)] = own | {"own_keys": sorted(self.own_keys), "ended_passes": ended_passes}
        if self._rank == 0:
            flat.objects["step"] = step
        return flat

    def prepare(self, own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The saved state with tensors that are yet to be filled, and those tensors by their saved names."""
        if missing := self._objects.keys() - own["state"].keys():
            raise UsageError(f"the checkpoint has no {min(missing)!r}; it has {', '.join(own['state'])}")
        states, live = self._states(), dict[Where, Any]()
        for name, state in states.items():
            _mapped(state, (name,), live.setdefault)
        names = self._parameter_names(states)
        parameters = {name: _named(each, names) for name, each in self._objects.items() if isinstance(each, Optimizer)}
        targets: dict[str, torch.Tensor] = {}
        gpus = _gpus_of(live.values())

        def visit(where: Where, value: Any) -> Any:
            if not _is_reference(value):
                return value
            is_optimizer_state = where[0] in parameters and len(where) > 2 and where[1] == "state"
            parameter = parameters[where[0]].get(where[2]) if is_optimizer_state else None
            in_place = isinstance(self._objects[where[0]], nn.Module | torch.Tensor)
            if isinstance(live.get(where), nn.Parameter) and live[where].dtype != value[3]:
                self._has_other_types = True
            targets[value[1]] = _target(value, live.get(where), parameter, in_place, gpus)
            return targets[value[1]]

        return {name: _mapped(own["state"][name], (name,), visit) for name in self._objects}, targets

    def has(self, key: str) -> bool:
        """A script may restore only some of what it has saved."""
        return any(key.startswith(f"{name}.") for name in self._objects)

    def apply(self, states: dict[str, Any]) -> None:
        names = self._parameter_names(self._states())
        for name, each in self._objects.items():
            state = states[name]
            if isinstance(each, Optimizer):
                each.load_state_dict(_numbered(state, list(_named(each, names)), name))
                if not self._has_other_types:
                    _undo_casts(each, state["state"], _named(each, names))
            elif _is_stateful(each):
                each.load_state_dict(state)
            elif isinstance(each, torch.Generator):
                each.set_state(state)
            elif isinstance(each, dict):
                each.clear()
                each.update(state)
            else:
                each.detach().copy_(state)

    def tied_to_ranks(self, differing: Callable[[list[str]], list[str]]) -> list[str]:
        """What may be wrong in a world of another size. A loader's state may be, even if all ranks saved the same."""
        shared = (nn.Module, Optimizer)
        own = {name: each for name, each in self._objects.items() if not isinstance(each, shared)}
        loaders = [name for name, each in own.items() if _is_stateful(each) and not _follows_optimizer(each)]
        return loaders + differing([name for name in own if name not in loaders])

    def _states(self) -> dict[str, Any]:
        states = {name: _state_of(each) for name, each in self._objects.items()}
        names = self._parameter_names(states)
        for name, each in self._objects.items():
            if isinstance(each, Optimizer):
                states[name] = _rekeyed(states[name], list(_named(each, names)).__getitem__)
        return states

    def _parameter_names(self, states: dict[str, Any]) -> dict[int, str]:
        modules = [name for name, each in self._objects.items() if isinstance(each, nn.Module)]
        names: dict[int, str] = {}
        for module in modules:
            for key, value in states[module].items():
                if isinstance(value, nn.Parameter):
                    names.setdefault(id(value), key if module == modules[0] else f"{module}:{key}")
        return names


def contents(outline: Any, read: Callable[[MetadataIndex], bytes]) -> int:
    """A checksum of a part of a rank's saved state, with its tensors' numbers. DTensors are resharded, so left out."""

    def visit(_: Where, value: Any) -> Any:
        if not _is_reference(value):
            return value
        _, key, shape, _, _, placements = value
        return None if placements else zlib.crc32(read(MetadataIndex(key, [0] * len(shape))))

    return zlib.crc32(pickle.dumps(_mapped(outline, (), visit)))


def _follows_optimizer(each: Any) -> bool:
    """A scheduler, of whichever library, or a gradient scaler."""
    return hasattr(each, "optimizer") or hasattr(each, "unscale_")


def _is_stateful(each: Any) -> bool:
    return hasattr(each, "state_dict") and hasattr(each, "load_state_dict")


def _unwrapped(each: Any) -> Any:
    while isinstance(each, nn.Module):
        inner = each.module if isinstance(each, DistributedDataParallel) else each._modules.get("_orig_mod")
        if inner is None:
            break
        each = inner
    return each


def _state_of(each: Any) -> Any:
    if isinstance(each, nn.Module):
        return each.state_dict(keep_vars=True)
    if isinstance(each, torch.Generator):
        return each.get_state()
    return each.state_dict() if _is_stateful(each) else each


def _named(optimizer: Optimizer, names: dict[int, str]) -> dict[str, torch.Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {names.get(id(each), str(index)): each for index, each in enumerate(parameters)}


def _undo_casts(optimizer: Optimizer, saved: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    """torch casts an optimizer's state to its weight's type as it loads, which would round master weights off."""
    for name, state in saved.items():
        live = optimizer.state.get(weights[name], {})
        for key, tensor in state.items():
            if torch.is_tensor(tensor) and torch.is_tensor(live.get(key)) and live[key].dtype != tensor.dtype:
                live[key] = tensor.to(live[key].device)


def _rekeyed(state: dict[str, Any], new_key: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        **state,
        "state": {new_key(key): value for key, value in state["state"].items()},
        "param_groups": [{**group, "params": list(map(new_key, group["params"]))} for group in state["param_groups"]],
    }


def _numbered(state: dict[str, Any], names: list[str], optimizer: str) -> dict[str, Any]:
    if [name for group in state["param_groups"] for name in group["params"]] != names:
        raise UsageError(f"{optimizer!r} was saved with other parameters, or in another order; make it as it was")
    return _rekeyed(state, {name: index for index, name in enumerate(names)}.__getitem__)


def _key(where: Where) -> str:
    return ".".join(map(str, where))


def _is_reference(value: Any) -> bool:
    return type(value) is tuple and bool(value) and type(value[0]) is str and value[0] == _REFERENCE


def _is_plain_tensor(value: Any) -> bool:
    if isinstance(value, DTensor):
        return True
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _has_parts(value: Any) -> bool:
    """Where DCP goes deeper. A subclass of dict stays in one piece, and so keeps its type."""
    if type(value) is list:
        return any(isinstance(item, torch.Tensor) or _is_reference(item) or _has_parts(item) for item in value)
    return type(value) in (dict, OrderedDict)


def _mapped(value: Any, where: Where, visit: Callable[[Where, Any], Any]) -> Any:
    if not _has_parts(value):
        return visit(where, value)
    if isinstance(value, list):
        return [_mapped(each, (*where, index), visit) for index, each in enumerate(value)]
    mapped = type(value)((key, _mapped(each, (*where, key), visit)) for key, each in value.items())
    if hasattr(value, "_metadata"):  # the versions of a module's parts
        mapped._metadata = value._metadata
    return mapped


def _target(
    reference: tuple[Any, ...], live: Any, parameter: torch.Tensor | None, in_place: bool, gpus: list[torch.device]
) -> torch.Tensor:
    _, key, shape, dtype, device, placements = reference
    if isinstance(live, torch.Tensor) and not nn.parameter.is_lazy(live):
        if live.shape == shape and (in_place or isinstance(live, DTensor)):
            return live.detach()
        if isinstance(live, nn.Parameter) and in_place:
            raise UsageError(f"{key} was saved with shape {shape} and now has {tuple(live.shape)}; use another folder")
    if isinstance(parameter, DTensor) and parameter.shape == shape:
        return torch.empty_like(parameter, dtype=dtype)
    if isinstance(parameter, DTensor) and placements:
        return dtensor.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
    if device != "cuda" or not torch.cuda.is_available():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.empty(shape, dtype=dtype, device=next(iter(_gpus_of([live, parameter]) + gpus), "cuda"))


def random_state(gpus: list[torch.device]) -> dict[str, Any]:
    # As bytes and lists: they are quick to pickle, and need neither numpy nor a GPU to load.
    state: dict[str, Any] = {"python": random.getstate(), "torch": _as_bytes(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy"):
        kind, words, *rest = numpy.random.get_state()
        state["numpy"] = (kind, words.tolist(), *rest)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = _as_bytes(torch.cuda.get_rng_state(gpus[0] if gpus else "cuda"))
    return state


def set_random_state(state: dict[str, Any], gpus: list[torch.device]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(
            torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8), gpus[0] if gpus else "cuda"
        )


def _as_bytes(state: torch.Tensor) -> bytes:
    return bytes(state.tolist())
