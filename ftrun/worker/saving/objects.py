"""The state that a script keeps in plain objects: counters, lists, averages, generators of its own.

A `Heap` names every object that exists before the training by a path to it, such as ("history", "losses"). A snapshot
holds only what has changed since. After a restart the script builds its objects again, the same paths lead to them,
and the changes are made in place, so that all who refer to an object see it restored.
"""

from __future__ import annotations

import array
import enum
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.pickling import ATOMS, Packed, Packer, Unsavable

Path = tuple[Any, ...]
View = dict[Any, Any] | list[Any]  # what an object holds, one level deep

_SEQUENCES = (list, deque, set, bytearray, array.array)
_MAX_FOLLOWED = 20_000  # items of one container; a larger one is data, and only its own items are compared
_TENSORS_OF_MODULES = ("_parameters", "_buffers")  # they are followed, but `LiveState` looks after them


class Policy(Protocol):
    """Tells a `Heap` what is state, and what to do about objects that cannot be saved."""

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Those that are training state. None if the object is none of our business."""

    def is_tool(self, value: Any) -> bool:
        """It holds no training state, and cannot be saved. An open log and a progress bar are tools."""

    def stand_in(self, value: Any) -> Any:
        """What to note for a variable or an attribute that holds a tool or an iterator. It may raise Unsavable."""

    def bring_back(self, stand_in: Any, live: Any, is_variable: bool) -> Any:
        """The value for such a variable or attribute. `live` is the one that it has now, or MISSING."""


class _Missing(enum.Enum):
    """The value of a variable that does not exist. As an enum, it stays the same object through a pickle."""

    MISSING = 0


MISSING = _Missing.MISSING


@dataclass
class StandIn:
    """Takes the place of a tool or an iterator in a snapshot, with the policy's note on how to get it back."""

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
    return issubclass(type(value), ATOMS) or bool(numpy and issubclass(type(value), numpy.generic | numpy.dtype))


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].ndarray)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and bool(one == other))


class Heap:
    """All objects that the roots led to when the training began, each with what it held then."""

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
        self._packer = Packer(self._paths, self.find, list(self.of_type(torch.Tensor).values()))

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

    def is_in_place(self, path: Path, frames: Mapping[str, Mapping[str, Any]]) -> bool:
        """What held the object at the start still does."""
        parts = (self._parts.get((path[:-1], is_attributes)) for is_attributes in (False, True))
        views = [frames[path[0]]] if len(path) == 2 and path[0] in frames else [it.read() for it in parts if it]
        held = (inner for view in views for inner in (view.values() if isinstance(view, Mapping) else view))
        return not views or any(inner is self.objects[path] for inner in held)

    def always_save(self, is_wanted: Callable[[Any, Any], bool]) -> None:
        """Such values go into each snapshot even while they are as the set-up made them."""
        for part in self._parts.values():
            if isinstance(part.was, dict):
                part.ever_changed.update(key for key, value in part.was.items() if is_wanted(key, value))

    def capture(self, frames: Mapping[str, Mapping[str, Any]], extra: Any = None) -> Packed:
        """`frames` are the variables of running functions, by the names of the roots that were their first values."""
        changes, variables = {}, {}
        try:
            for key, part in self._parts.items():
                where = key[0]
                if key[0][0] not in frames or len(key[0]) > 1:
                    change = self._change(part.was, part.read(), part.ever_changed, has_stand_ins=key[1])
                    changes.update({} if change is None else {key: change})
            for name, now in frames.items():
                first, where = self._parts.get(((name,), False)), (name,)
                was, ever_changed = (first.was, first.ever_changed) if first else ({}, set())
                variables[name] = self._change(was, dict(now), ever_changed, has_stand_ins=True) or {}
        except Unsavable as error:
            raise Unsavable(f"{words_for(where)} {error}") from None
        generators = {path: randomness.get_state(it) for path, it in self._generators.items()}
        try:
            return self.pack((changes, variables, generators, extra))
        except Unsavable as error:
            views = {path: it for (path, _), it in changes.items()} | {(name,): it for name, it in variables.items()}
            slots = ((*path, key) for path, it in views.items() for key in _keys(it) if not self._can_pack(it[key]))
            raise Unsavable(f"{words_for(next(slots, ('', 'its state')))} {error}") from None

    def _change(self, was: View, now: View, ever_changed: set[Any], has_stand_ins: bool) -> View | None:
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
        changed = {
            key: self._savable(key, value) if has_stand_ins else value
            for key, value in now.items()
            if key in ever_changed
        }
        return changed | {key: MISSING for key in ever_changed if key not in now}

    def _savable(self, key: Any, value: Any) -> Any:
        try:
            return value if self.can_save(value) else StandIn(self._policy.stand_in(value))
        except Unsavable as error:
            raise Unsavable(f"keeps {error} in `{key}`") from None

    def can_save(self, value: Any) -> bool:
        """As far as the value itself goes. What it holds shows when it is packed."""
        kind = type(value)
        if is_atom(value) or issubclass(kind, (torch.Tensor, dict, tuple, *_SEQUENCES)):
            return True
        if loaders.place_of(value):  # it is made anew, even if the set-up has made one
            return False
        if self.knows(value):
            return True
        if issubclass(kind, type | types.FunctionType):
            names, module = value.__qualname__.split("."), sys.modules.get(value.__module__)
            return functools.reduce(lambda holder, name: getattr(holder, name, None), names, module) is value
        if kind is functools.partial:
            return all(map(self.can_save, (value.func, *value.args, *value.keywords.values())))
        is_opaque_iterator = hasattr(kind, "__next__") and self._policy.attributes(value) is None
        return not (is_opaque_iterator or self._policy.is_tool(value))

    def _can_pack(self, value: Any) -> bool:
        with suppress(Unsavable):
            return bool(self.pack(value))
        return False

    def pack(self, value: Any) -> Packed:
        return self._packer.pack(value)

    def unpack(self, packed: Packed) -> Any:
        return self._packer.unpack(packed)

    def restore(
        self, packed: Packed, frames: Mapping[str, Mapping[str, Any]], first: Callable[[Any], None]
    ) -> dict[str, Any]:
        """Returns the values that the variables of each of `frames` must be given. `first` is called with the extra."""
        changes, variables, generators, extra = self.unpack(packed)
        first(extra)
        changed = {self._part_at(*key): change for key, change in changes.items()}
        # Bringing an iterator back runs the script's code, so nothing is put back before all of them are.
        wanted = {
            key: self._wanted(part.was, changed.get(key) or {}, part.read(), type(part.holder) is types.ModuleType)
            for key, part in self._parts.items()
            if isinstance(part.was, dict) and (key[0][0] not in frames or len(key[0]) > 1)
        }
        values = {}
        for name, now in frames.items():
            root = self._parts.get(((name,), False))
            all_ = self._wanted(root.was if root else {}, variables[name], dict(now), is_variable=True)
            values[name] = {key: value for key, value in all_.items() if value is not MISSING}
            if root:
                root.ever_changed.update(variables[name])
        for key, part in self._parts.items():
            if isinstance(part.was, list):
                _put_items_back(part, changed.get(key))
            elif key in wanted:
                part.ever_changed.update(changed.get(key) or ())
                live = dict(part.read())
                for name, value in wanted[key].items():
                    if not _is_same(live.get(name, MISSING), value):
                        (_set_attribute if key[1] else _set_item)(part.holder, name, value)
        for path, state in generators.items():
            randomness.set_state(self.find(path), state)
        return values

    def _part_at(self, path: Path, is_attributes: bool) -> tuple[Path, bool]:
        key = self.path_of(self.find(path)), is_attributes
        self._parts[key]
        return key

    def _wanted(self, was: Any, change: Any, now: Any, is_variable: bool) -> dict[Any, Any]:
        """What this process has changed since the start goes back too, except for tools that it has set up."""
        wanted = {key: was.get(key, MISSING) for key in (*was, *now) if self.can_save(now.get(key))}
        for key, value in change.items():
            is_stand_in = type(value) is StandIn
            wanted[key] = (
                self._policy.bring_back(value.note, now.get(key, MISSING), is_variable) if is_stand_in else value
            )
        return wanted


def words_for(path: Path) -> str:
    return f"`{'.'.join(str(key) for key in path[1:] if key != '_modules') or str(path[0]).partition(' ')[0]}`"


def _keys(view: View) -> Iterable[Any]:
    return view if isinstance(view, dict) else range(len(view))


def _put_items_back(part: _Part, change: View | None) -> None:
    holder, now, wanted = part.holder, part.read(), part.was if change is None else change
    part.ever_changed.update([True] * (change is not None))
    if len(wanted) != len(now) or not all(map(_is_same, wanted, now)):
        holder.clear() if hasattr(holder, "clear") else holder.__delitem__(slice(None))
        holder.update(wanted) if isinstance(holder, set) else holder.extend(wanted)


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
