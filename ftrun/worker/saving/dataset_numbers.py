"""Noticing that loading a batch changes a dataset, as when it counts its calls or its epochs.

In a DataLoader's worker, such state is out of a snapshot's reach. Only numbers, texts in attributes, the lengths of
lists and random generators count as state. So a file that is opened on first use does not, and neither does a dict in
which samples are cached.
"""

from __future__ import annotations

import argparse
import functools
import logging
import os
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from numbers import Number
from typing import Any, NamedTuple, cast

import torch

from ftrun.worker.hook.places import is_installed, is_pythons_or_ours
from ftrun.worker.saving.randomness import get_state, global_generators, is_generator

_MOST_OBJECTS, MOST_FOLLOWED = 2000, 200  # in all, and of one container's items
_MOST_ITEMS = 200_000  # that are compared. Of the containers beyond them, only the length is.
_ITEMS_PER_BATCH = 1000  # a dataset with more is not looked at after every batch
_CONTAINERS = (dict, list, deque, set, tuple, types.CellType)
_ALWAYS_WATCHED = (torch.utils.data.Dataset, argparse.Namespace, types.SimpleNamespace)


class Reached(NamedTuple):
    """An object that a dataset leads to. A library's own, such as a tokenizer, is passed through but not watched."""

    path: tuple[Any, ...]  # of names and indices, and the same in every process
    value: Any
    is_watched: bool


class DatasetNumbers:
    """The numbers in the script's own objects that the roots lead to, and in any `Dataset`, as they were at first.

    Generators count too, except for the global ones and those that are `restored` in another way.
    """

    def __init__(self, roots: Iterable[Any], restored: Iterable[Any] = ()) -> None:
        self.roots, self._restored = list(roots), list(restored)
        self._holders, self._first, self._stride = list[Any](), list[Any](), 1
        self._batches, self._have_changed = 0, False
        with suppress(Exception):  # an object may answer a look at it in any way
            holders = _holders_near(self.roots, self._restored)
            self._holders, self._first = holders, _read(holders)
            self._stride += min(sum(map(_size, holders)), _MOST_ITEMS) // _ITEMS_PER_BATCH

    @classmethod
    def of(cls, loader: Any, restored: Iterable[Any] = ()) -> DatasetNumbers:
        return cls([loader.dataset, loader.collate_fn], restored)

    def have_changed(self) -> bool:
        """Call it after each batch."""
        if self._batches % self._stride == 0:
            self.look(for_new_generators=self._batches == 0)
        self._batches += 1
        return self._have_changed

    def look(self, for_new_generators: bool = True) -> bool:
        """Whether they have ever been seen to differ. A worker often makes its generator on first use."""
        with suppress(Exception):  # as when a thread is filling a dict
            self._have_changed = self._have_changed or _read(self._holders) != self._first
            if for_new_generators and not self._have_changed:
                known, now = set(map(id, self._holders)), _holders_near(self.roots, self._restored)
                self._have_changed = any(is_generator(it) and id(it) not in known for it in now)
        return self._have_changed


def _read(holders: list[Any]) -> list[Any]:
    return [
        numbers_in(it) if is_whole else _mark(it) for it, is_whole in zip(holders, affordable(holders), strict=True)
    ]


def affordable(holders: list[Any]) -> list[bool]:
    """For each holder, whether there is time to read all of it. The smallest are served first."""
    sizes = list(map(_size, holders))
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    totals = dict(zip(order, accumulate(sizes[place] for place in order), strict=True))
    return [totals[place] <= _MOST_ITEMS for place in range(len(sizes))]


def _holders_near(roots: Iterable[Any], restored: Iterable[Any]) -> list[Any]:
    return [found.value for found in walk(roots, restored) if found.is_watched]


def walk(
    roots: Iterable[Any],
    left_out: Iterable[Any] = (),
    admits_item: Callable[[tuple[Any, ...]], bool] = bool,
    enters: Callable[[Reached], bool] = bool,
) -> Iterator[Reached]:
    """Yield what the roots lead to, the nearest first.

    `admits_item` is asked about the path of a container's item, unless that is a transform, and so no sample.
    `enters` is asked about each object that has been yielded, before what that leads to is followed.
    """
    seen = set(map(id, (*global_generators(), *left_out)))
    most_seen = len(seen) + _MOST_OBJECTS
    waiting: list[tuple[tuple[Any, ...], Any, bool]] = [((number,), root, True) for number, root in enumerate(roots)]
    for path, value, is_watched in waiting:
        if id(value) in seen or _is_leaf(cast(type, type(value))) or len(seen) > most_seen:
            continue
        seen.add(id(value))
        if is_generator(value):
            yield Reached(path, value, is_watched=True)
            continue
        is_container = isinstance(value, _CONTAINERS)
        if not (is_container or is_array(value)):
            is_watched = is_watched_object(value)
        yield (reached := Reached(path, value, is_watched))
        if not enters(reached):
            continue
        inside = (((*path, name), inner, is_watched) for name, inner in _inside(value))
        waiting += [it for it in inside if not is_container or is_step(it[1]) or admits_item(it[0])]


def is_step(value: Any) -> bool:
    """Whether a dataset may call it on its samples. A sample with keys may be callable too, as a graph of PyG's is."""
    return callable(value) and not hasattr(type(value), "keys")


def is_watched_object(value: Any) -> bool:
    """Whether its attributes count as state. A library's objects change by themselves."""
    return isinstance(value, _ALWAYS_WATCHED) or _is_users(value)


def _is_users(value: Any) -> bool:
    module = sys.modules.get((value if isinstance(value, type | types.FunctionType) else type(value)).__module__)
    path = vars(module).get("__file__") if module else None
    return type(path) is str and not (is_installed(path) or is_pythons_or_ours(path))


def _inside(value: Any) -> list[tuple[Any, Any]]:
    """What it leads to, each under a name or an index."""
    if isinstance(value, list | deque | tuple):
        items = list(islice(value, MOST_FOLLOWED))
        return [] if all(map(_is_leaf, set(map(type, items)))) else list(enumerate(items))
    if type(value) is types.MethodType:
        return list(enumerate([value.__self__, value.__func__]))
    if type(value) is functools.partial:
        return list(enumerate([value.func, value.args, value.keywords]))
    if type(value) is types.FunctionType and _is_users(value):
        return [*enumerate([value.__closure__, value.__defaults__]), *named_in(value).items()]
    if type(value) is dict:
        return [(plain_name(name), it) for name, it in islice(value.items(), MOST_FOLLOWED)]
    if type(value) is torch.Tensor and not vars(value):
        return []
    if isinstance(value, types.ModuleType | types.FunctionType) or (isinstance(value, type) and not _is_users(value)):
        return []
    classes = value.__bases__ if isinstance(value, type) else [type(value)]
    named = islice(named_in(value).items(), MOST_FOLLOWED)
    return [*((it.__name__, it) for it in classes), *((plain_name(name), it) for name, it in named)]


def plain_name(key: Any) -> str | int:
    """A dict's key may be any object, whose own text would hold its address."""
    return key if type(key) in (str, int) else type(key).__name__


def named_in(value: Any) -> Any:
    """A dict's items, the global variables that a function uses, or an object's attributes."""
    if isinstance(value, dict):
        return value
    if type(value) is types.FunctionType:
        return {name: value.__globals__.get(name) for name in value.__code__.co_names}
    if isinstance(value, type):  # Python itself adds to a class, as `__slotnames__` when an object is pickled
        return {name: it for name, it in vars(value).items() if not name.startswith("__") or callable(it)}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    names = ["cell_contents"] if type(value) is types.CellType else slots if _is_users(type(value)) else []
    try:
        return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in names}}
    except ValueError:  # an empty cell
        return {}


def numbers_in(holder: Any) -> Any:
    if is_generator(holder):
        return get_state(holder)
    if isinstance(holder, torch.Tensor):
        return holder.is_inference() or holder._version
    if is_array(holder):
        return zlib.crc32(holder.tobytes())
    if isinstance(holder, list | deque | set | tuple):
        # A list of tokens or of file names is long, but has items of only one kind.
        kinds = set(map(type, holder))
        if len(number_kinds := set(filter(_is_number, kinds))) in (0, len(kinds)):
            return len(holder), list(holder) if number_kinds else []
        return len(holder), [it for it in holder if type(it) in number_kinds]
    if isinstance(holder, dict):  # a new list in it is most likely a cached sample
        return {name: mark for name, it in holder.items() if type(it) is not list and (mark := _mark(it)) is not None}
    marks = ((name, it if type(it) is str else _mark(it)) for name, it in named_in(holder).items())
    return {name: mark for name, mark in marks if mark is not None}


def _mark(value: Any) -> Any:
    """What stands for a value in the comparison, or None if it is no state."""
    if _is_number(cast(type, type(value))):
        # A dataset may note its process so as to open a file once in each. NaN is equal to itself only as a text.
        return None if type(value) is int and value == os.getpid() else repr(value)
    if isinstance(value, list | deque | set):
        return len(value)
    is_iterator = hasattr(type(value), "__next__") and type(value).__module__ in ("builtins", "itertools")
    return object() if is_iterator else None  # its position does not show, so it always differs


@functools.lru_cache(maxsize=1024)
def _is_number(kind: type) -> bool:
    """A flag is none, since it mostly says that something has been set up."""
    return kind is not bool and issubclass(kind, Number)


@functools.lru_cache(maxsize=1024)
def _is_leaf(kind: type) -> bool:
    """Such a value leads to none of a dataset's state. A logger would lead to all other loggers."""
    return issubclass(kind, str | bytes | None | Number | logging.Logger)


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (type(value).__name__, type(value).__module__) == ("ndarray", "numpy")


def _size(holder: Any) -> int:
    if is_array(holder):
        return 1 if isinstance(holder, torch.Tensor) else int(holder.size) // 50 + 1  # its bytes are read that fast
    return len(holder if isinstance(holder, list | deque | set | tuple) else named_in(holder))
