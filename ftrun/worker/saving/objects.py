"""The state that a script keeps in plain objects: counters, lists, averages, generators of its own.

A `Heap` names every object that exists before the training by a path to it, such as ("history", "losses"). A snapshot
holds only what has changed since. After a restart the script builds its objects again, the same paths lead to them,
and the changes are made in place, so that all who refer to an object see it restored.
"""

from __future__ import annotations

import array
import datetime
import decimal
import enum
import fractions
import functools
import io
import operator
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol, cast

import torch

from ftrun.worker.saving import randomness
from ftrun.worker.saving.digests import has_plain_numbers

Path = tuple[Any, ...]
View = dict[Any, Any] | list[Any]  # what an object holds, one level deep
Packed = tuple[bytes, list[torch.Tensor]]

_ATOMS = (int, float, complex, str, bytes, bool, type(None), range, torch.dtype, torch.device, torch.Size, enum.Enum)
_VALUES = (
    PurePath,
    datetime.date,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
    slice,
    frozenset,
    type(...),
)
_SEQUENCES = (list, deque, set, bytearray, array.array)
_MAX_FOLLOWED = 20_000  # items of one container; a larger one is data, and only its own items are compared
_TENSORS_OF_MODULES = ("_parameters", "_buffers")  # they are followed, but `LiveState` looks after them


class Unsavable(Exception):
    """Something has changed that no snapshot can hold. The message says what."""


class Policy(Protocol):
    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Those that are training state. None if the object is none of our business."""

    def stand_in(self, value: Any) -> Any:
        """What to note for a variable or an attribute whose value cannot be saved. It may raise Unsavable."""

    def bring_back(self, stand_in: Any, live: Any) -> Any:
        """The value for such a variable. `live` is the one that it has now, or MISSING."""


class _Missing(enum.Enum):
    MISSING = 0


MISSING = _Missing.MISSING


@dataclass
class StandIn:
    note: Any


@dataclass
class _Part:
    """The items or the attributes of one object."""

    holder: Any
    read: Callable[[], View]
    was: View
    ever_changed: set[Any]  # keys. A script that has resumed by itself may begin with other values for them.


def is_atom(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), _ATOMS) or bool(numpy and issubclass(type(value), numpy.generic | numpy.dtype))


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].ndarray)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _ATOMS and bool(one == other))


class Heap:
    def __init__(self, roots: Mapping[str, Any], policy: Policy) -> None:
        self._policy = policy
        self.objects: dict[Path, Any] = {}
        self._paths: dict[int, Path] = {}
        self._edges: dict[int, dict[Any, Any]] = {id(self): dict(roots)}
        self._parts: dict[tuple[Path, bool], _Part] = {}  # by path, and whether it is the attributes
        waiting: deque[tuple[Path, Any]] = deque(((name,), value) for name, value in roots.items())
        while waiting:
            path, value = waiting.popleft()
            if not (is_atom(value) or id(value) in self._paths):
                self._paths[id(value)], self.objects[path] = path, value
                if edges := self._follow(path, value):
                    self._edges[id(value)] = edges
                    waiting += (((*path, key), inner) for key, inner in edges.items())
        self._generators = {path: it for path, it in self.objects.items() if randomness.is_generator(it)}
        tensors = (it for it in self.objects.values() if issubclass(type(it), torch.Tensor))
        self._owners = dict(filter(None, map(_as_owner, tensors)))

    def knows(self, value: Any) -> bool:
        return id(value) in self._paths

    def path_of(self, value: Any) -> Path:
        return self._paths[id(value)]

    def find(self, path: Path) -> Any:
        """Raises LookupError if this process has built something else."""
        return functools.reduce(lambda value, key: self._edges[id(value)][key], path, self)

    def of_type(self, kind: Any) -> dict[Path, Any]:
        return {path: value for path, value in self.objects.items() if issubclass(type(value), kind)}

    def _follow(self, path: Path, value: Any) -> dict[Any, Any]:
        """Begins to watch the object. Returns the objects that it leads to."""
        kind, edges = type(value), dict[Any, Any]()
        if issubclass(kind, torch.Tensor) or randomness.is_generator(value):
            return {}
        if issubclass(kind, dict):
            items = dict(dict.items(value))
            if path[-1] not in _TENSORS_OF_MODULES:
                self._parts[path, False] = _Part(value, lambda: dict(dict.items(value)), items, set())
            edges = {key if is_atom(key) else ("#", n): inner for n, (key, inner) in enumerate(items.items())}
        elif issubclass(kind, _SEQUENCES):
            self._parts[path, False] = _Part(value, lambda: list(value), list(value), set())
        if issubclass(kind, list | deque | tuple):
            edges = dict(enumerate(value))
        edges = edges if len(edges) <= _MAX_FOLLOWED else {}
        if (attributes := self._policy.attributes(value)) is not None:
            self._parts[path, True] = _Part(value, lambda: self._policy.attributes(value) or {}, attributes, set())
            edges |= attributes
        return edges | _hidden_references(value)

    def capture(self, frames: Mapping[str, Mapping[str, Any]] | None = None, is_lenient: bool = False) -> Packed:
        """`frames` are the variables of running functions, by the names of the roots that were their first values.

        If it `is_lenient`, an object with a change that cannot be saved is left out, now and from now on.
        """
        changes = {}
        for key, part in list(self._parts.items()):
            try:
                if (change := self._change(part.was, part.read(), part.ever_changed)) is not None:
                    changes[key] = change
            except Unsavable as error:
                if not is_lenient:
                    raise Unsavable(f"{words_for(key[0])} {error}") from None
                del self._parts[key]
        variables = {}
        for name, now in (frames or {}).items():
            first = self._parts.get(((name,), False))
            variables[name] = self._change(
                first.was if first else {}, dict(now), first.ever_changed if first else set()
            )
        generators = {path: randomness.get_state(it) for path, it in self._generators.items()}
        try:
            return self.pack((changes, variables, generators, set(self._parts) if is_lenient else None))
        except Unsavable:
            culprits = [key for key, change in changes.items() if not self._can_pack(change)]
            if not (is_lenient and culprits):
                raise
            for key in culprits:
                del self._parts[key]
            return self.capture(frames, is_lenient)

    def _change(self, was: View, now: View, ever_changed: set[Any]) -> View | None:
        if isinstance(now, list):
            if not ever_changed and len(was) == len(now) and all(map(_is_same, was, now)):
                return None
            ever_changed.add(True)
            return now
        assert isinstance(was, dict)
        if not (
            len(was) == len(now) and all(map(operator.is_, was.values(), now.values())) and was.keys() == now.keys()
        ):
            ever_changed.update(key for key in was.keys() | now.keys() if not _is_same(*_both(was, now, key)))
        if not ever_changed:
            return None
        ever_changed &= was.keys() | now.keys()
        # In the order that it has now, which may matter to a dict.
        changed = {key: self._savable(key, value) for key, value in now.items() if key in ever_changed}
        return changed | {key: MISSING for key in ever_changed if key not in now}

    def _savable(self, key: Any, value: Any) -> Any:
        try:
            return value if self.can_save(value) else StandIn(self._policy.stand_in(value))
        except Unsavable as error:
            raise Unsavable(f"keeps {error} in `{key}`") from None

    def can_save(self, value: Any) -> bool:
        """As far as the value itself goes. What it holds shows when it is packed."""
        kind = type(value)
        if is_atom(value) or self.knows(value) or issubclass(kind, (torch.Tensor, dict, tuple, *_SEQUENCES, *_VALUES)):
            return True
        if issubclass(kind, type | types.FunctionType):
            module = sys.modules.get(value.__module__)
            return bool(
                functools.reduce(lambda it, n: getattr(it, n, None), value.__qualname__.split("."), module) is value
            )
        if kind in (types.BuiltinFunctionType, types.MethodType, functools.partial, weakref.ref):
            return True
        return is_array(value) or randomness.is_generator(value) or self._policy.attributes(value) is not None

    def _can_pack(self, value: Any) -> bool:
        with suppress(Unsavable):
            return bool(self.pack(value))
        return False

    def pack(self, value: Any) -> Packed:
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError, RuntimeError) as error:
            raise Unsavable(f"has state that cannot be pickled ({error})") from None
        return file.getvalue(), pickler.tensors

    def unpack(self, packed: Packed) -> Any:
        return _Unpickler(packed, self).load()

    def restore(self, packed: Packed, frames: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Any]:
        """Returns the values that the variables of each of `frames` must be given."""
        changes, variables, generators, watched = self.unpack(packed)
        changed = {self._part_at(*key): change for key, change in changes.items()}
        for key, part in self._parts.items():
            if watched is None or key in watched:
                self._put_back(part, changed.get(key), is_attributes=key[1])
        for path, state in generators.items():
            randomness.set_state(self.find(path), state)
        wanted = {}
        for name, now in (frames or {}).items():
            first = self._parts.get(((name,), False))
            values = self._wanted(first.was if first else {}, variables[name] or {}, dict(now))
            wanted[name] = {key: value for key, value in values.items() if value is not MISSING}
            if first:
                first.ever_changed.update(variables[name] or ())
        return wanted

    def _part_at(self, path: Path, is_attributes: bool) -> tuple[Path, bool]:
        key = self.path_of(self.find(path)), is_attributes
        self._parts[key]
        return key

    def _put_back(self, part: _Part, change: View | None, is_attributes: bool) -> None:
        holder, now = part.holder, part.read()
        if isinstance(now, list):
            wanted = part.was if change is None else change
            part.ever_changed.update([True] * (change is not None))
            if len(wanted) != len(now) or not all(map(_is_same, wanted, now)):
                holder.clear() if hasattr(holder, "clear") else holder.__delitem__(slice(None))
                holder.update(wanted) if isinstance(holder, set) else holder.extend(wanted)
            return
        assert not isinstance(change, list)
        part.ever_changed.update(change or ())
        for key, value in self._wanted(part.was, change or {}, now).items():
            if not _is_same(now.get(key, MISSING), value):
                (_set_attribute if is_attributes else _set_item)(holder, key, value)

    def _wanted(self, was: View, change: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
        """What this process has changed since the start goes back too, except for tools that it has set up."""
        assert isinstance(was, dict)
        wanted = {key: was.get(key, MISSING) for key in (*was, *now) if self.can_save(now.get(key))}
        for key, value in change.items():
            is_stand_in = type(value) is StandIn
            wanted[key] = self._policy.bring_back(value.note, now.get(key, MISSING)) if is_stand_in else value
        return wanted

    def owner_of(self, storage: tuple[int, torch.dtype]) -> torch.Tensor | None:
        owner = self._owners.get(storage)
        return owner if owner is not None and owner.data_ptr() == storage[0] else None


def words_for(path: Path) -> str:
    return f"`{'.'.join(str(key) for key in path[1:] if key != '_modules') or path[0]}`"


def _both(was: dict[Any, Any], now: dict[Any, Any], key: Any) -> tuple[Any, Any]:
    return was.get(key, MISSING), now.get(key, MISSING)


def _hidden_references(value: Any) -> dict[str, Any]:
    if type(value) is types.MethodType:
        return {"self": value.__self__, "function": value.__func__}
    if type(value) is functools.partial:
        return {"function": value.func, "arguments": value.args, "options": value.keywords}
    return {}


def _set_item(holder: dict[Any, Any], key: Any, value: Any) -> None:
    holder.pop(key, None) if value is MISSING else holder.__setitem__(key, value)


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` of its own, which may refuse or do more."""
    base: Any = type if isinstance(holder, type) else object
    if value is MISSING:
        base.__delattr__(holder, name)
    elif base is object and name in getattr(holder, "__dict__", ()):
        vars(holder)[name] = value
    else:
        base.__setattr__(holder, name, value)


def slots_and_attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for name in _slot_names(cast(type, type(value))):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


@functools.lru_cache(maxsize=4096)
def _slot_names(kind: type) -> list[str]:
    members = ((name, it) for base in kind.__mro__ if "__slots__" in vars(base) for name, it in vars(base).items())
    return [name for name, it in members if type(it) is types.MemberDescriptorType]


def _as_owner(tensor: torch.Tensor) -> tuple[tuple[int, torch.dtype], torch.Tensor] | None:
    """A tensor that fills its storage, by that storage. Other tensors there are views of it."""
    if has_plain_numbers(tensor) and tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
        return (tensor.data_ptr(), tensor.dtype), tensor
    return None


class _Pickler(pickle.Pickler):
    """Refers to the heap's objects by their paths, and sets tensors apart so that they are only copied."""

    def __init__(self, file: io.BytesIO, heap: Heap) -> None:
        super().__init__(file, protocol=5)
        self._heap = heap
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[int, tuple[torch.Tensor, Any]] = {}
        self._owners: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        kind, heap = type(value), self._heap
        if kind in _ATOMS or kind is tuple or kind is StandIn:
            return None
        if heap.knows(value):
            return "known", heap.path_of(value)
        if issubclass(kind, torch.Tensor):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._of_tensor(value)
            return self._seen[id(value)][1]
        if kind is weakref.ref:
            return "weak", value()
        if not heap.can_save(value) and kind.__module__ not in _PICKLED_AS_PARTS:
            raise Unsavable(f"keeps a {kind.__name__} inside its state")
        return None

    def _of_tensor(self, tensor: torch.Tensor) -> Any:
        if hasattr(tensor, "_local_tensor"):
            raise Unsavable("keeps a DTensor that it has made while training")
        if not has_plain_numbers(tensor):
            return None
        storage = tensor.untyped_storage().data_ptr(), tensor.dtype
        owner = self._heap.owner_of(storage)
        owner = self._owners.get(storage) if owner is None else owner
        if owner is not None:
            return "view", owner, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if _as_owner(tensor):
            self._owners[storage] = tensor
        self.tensors.append(tensor.detach().contiguous())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return "new", len(self.tensors) - 1, tensor.device.type, tensor.is_leaf and tensor.requires_grad, is_parameter


_PICKLED_AS_PARTS = ("pickle", "numpy.random.bit_generator", "numpy.random._pcg64", "numpy.random._mt19937")


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed, heap: Heap) -> None:
        super().__init__(io.BytesIO(packed[0]))
        self._tensors, self._heap = packed[1], heap
        self._made: dict[int, torch.Tensor] = {}

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "known", path:
                return self._heap.find(path)
            case "weak", target:
                return weakref.ref(set() if target is None else target)
            case "view", owner, shape, stride, offset:
                return owner.detach().as_strided(shape, stride, offset)
        _, number, device, requires_grad, is_parameter = reference
        if number not in self._made:
            tensor = self._tensors[number].to(device, copy=True)
            made = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
            self._made[number] = made
        return self._made[number]
