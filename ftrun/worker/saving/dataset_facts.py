"""What can be said of a dataset's state, in the same words in every process. `dataset_watch` compares these facts."""

from __future__ import annotations

import ctypes
import enum
import functools
import types
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ftrun.worker.saving import digests
from ftrun.worker.saving.dataset_columns import Column, columns_of
from ftrun.worker.saving.dataset_numbers import (
    MOST_FOLLOWED,
    Reached,
    affordable,
    is_array,
    is_step,
    named_in,
    numbers_in,
    plain_name,
    walk,
)
from ftrun.worker.saving.fingerprint import fingerprint
from ftrun.worker.saving.randomness import is_generator

_FEW_ITEMS = 32  # a container with more texts than that holds samples, not settings
_MOST_NEW_NAMES = 1000  # that are compared in one list
_MOST_TABLES = 4  # in one dataset
_SMALL_BYTES, _HUGE_BYTES = 1 << 20, 1 << 30
_PLAIN = (bool, int, float, str)

Facts = Counter[int]  # digests of statements such as "dataset.transform has a scale of 2", and how often each is true


class FactFinder:
    """Finds the facts about one dataset, time after time."""

    def __init__(self, left_out: Sequence[Any], most_tables: int = _MOST_TABLES) -> None:
        self._left_out, self._most_tables = left_out, most_tables
        # Of all that it led to the first time. Any new item of a container is a cached sample.
        self._paths: set[tuple[Any, ...]] | None = None
        self.shared = Facts()  # what the last `find` saw in memory that is shared with the workers
        self._checksums = WeakTensorKeyDictionary()
        self._first_names: dict[tuple[Any, ...], Sequence[Any]] = {}  # by path, a copy of each long list of them
        self._tables: dict[tuple[Any, ...], _Table] = {}  # by path
        self._columns: dict[tuple[Any, ...], list[Column]] = {}  # the same

    def find(self, roots: Iterable[Any]) -> Facts:
        facts = Facts()
        with suppress(Exception):  # an object may answer a look at it in any way
            admits_item = bool if self._paths is None else self._paths.__contains__
            reached = list(walk(roots, self._left_out, admits_item, enters=lambda it: not self._table_for(it)))
            if self._paths is None:
                longest = _longest_tables(reached, self._most_tables)
                self._columns = {it.path: columns_of(it.value, self.checksum) for it in longest}
            self._paths = self._paths or {it.path for it in reached}
            for it in reached:  # these come first, since an empty Counter is filled much faster
                if table := self._table_for(it):
                    facts.update(table.facts_about(it))
            # A generator's state belongs to the place in the data.
            holders = [it for it in reached if it.is_watched and not is_generator(it.value)]
            facts.update(digests.digest((it.path, _describe_step(it))) for it in _steps_among(reached))
            facts.update(digests.digest((it.path, new)) for it in reached if (new := self._new_names(it)))
            facts.update(digests.digest((it.path, new)) for it in reached if (new := self._new_cells(it)))
            self.shared = Facts(digests.digest((it.path, data)) for it in reached if (data := _shared_bytes(it)))
            for holder, is_whole in zip(holders, affordable([it.value for it in holders]), strict=True):
                with suppress(Exception):  # as when a thread is filling a dict
                    facts.update([digests.digest((holder.path, it)) for it in self.parts_of(holder.value, is_whole)])
        return facts

    def _table_for(self, reached: Reached) -> _Table | None:
        """The one that looks after this list's rows. The first `find` makes one for each long list of plain samples."""
        rows = reached.value
        if type(rows) not in (list, tuple):
            return None
        is_first = self._paths is None and len(self._tables) < self._most_tables
        if is_first and _has_samples(reached) and fingerprint(rows[:MOST_FOLLOWED], self.checksum):
            self._tables[reached.path] = _Table(FactFinder(self._left_out, most_tables=0))
        return self._tables.get(reached.path)

    def _new_cells(self, reached: Reached) -> list[Any]:
        """The columns in which a long list of samples differs from how it was at first, and what they hold now."""
        columns = self._columns.get(reached.path, ()) if type(reached.value) in (list, tuple) else ()
        return [(number, change) for number, it in enumerate(columns) if (change := it.change(reached.value))]

    def _new_names(self, reached: Reached) -> list[Any]:
        """The places at which a long list of texts or files differs from how it was at first, and what they hold now.

        Comparing with a copy is quick even for millions, since most items are still the very same objects.
        """
        names = reached.value
        if not (reached.is_watched and type(names) in (list, tuple) and len(names) > _FEW_ITEMS and _is_name(names[0])):
            return []
        if (first := self._first_names.get(reached.path)) is None:
            self._first_names[reached.path] = names[:]
            return []
        with suppress(RuntimeError, ValueError):  # an item holds a tensor or an array, so it is a sample
            pairs = () if names == first else enumerate(zip(names, first, strict=False))
            # An item of another type is a sample that has been cached in place of its name.
            new = ((place, now) for place, (now, then) in pairs if type(now) is type(then) and now != then)
            return [(place, _digest_of_name(name)) for place, name in islice(new, _MOST_NEW_NAMES)]
        return []

    def parts_of(self, holder: Any, is_whole: bool) -> list[Any]:
        """Unlike in `numbers_in`, flags count: a resume loads a batch, and so repeats any set-up that they tell of."""
        if isinstance(holder, torch.Tensor):
            return [(holder.shape, self.checksum(holder))]
        if not is_whole:
            return [len(holder), digests.batch_digest(holder) if is_array(holder) else 0]
        numbers = numbers_in(holder)
        if not isinstance(numbers, dict):
            is_short_list = isinstance(holder, list | tuple) and len(holder) <= _FEW_ITEMS
            return [numbers, [it for it in holder if type(it) in (bool, str)] if is_short_list else []]
        named = named_in(holder)
        kinds = (bool, str) if len(named) <= _FEW_ITEMS else (bool,)
        parts = numbers | {name: it for name, it in named.items() if type(it) in kinds}
        # A bare object stands for an iterator, whose position does not show.
        shown = ((plain_name(name), it) for name, it in parts.items() if type(it) is not object)
        return [type(holder).__name__, *shown]

    def checksum(self, tensor: torch.Tensor) -> Any:
        """A large tensor is read again only if it shows a sign of change. Of a huge one, those signs must do."""
        is_plain = digests.has_plain_numbers(tensor)
        if is_plain and tensor.nbytes <= _SMALL_BYTES:
            numbers = tensor.cpu().contiguous()
            return zlib.crc32(ctypes.string_at(numbers.data_ptr(), numbers.nbytes))
        signs = numbers_in(tensor), digests.batch_digest(tensor) if is_plain and tensor.is_contiguous() else 0
        if not is_plain or tensor.nbytes > _HUGE_BYTES:
            return signs
        if self._checksums.get(tensor, (None,))[0] != signs:  # type: ignore[no-untyped-call]
            self._checksums[tensor] = signs, digests.read({"": tensor.detach()}).sums
        return self._checksums[tensor][1]


class _Table:
    """The first rows of a long list of plain samples. Its finder looks through them only when they have changed."""

    def __init__(self, finder: FactFinder) -> None:
        self._finder, self._facts = finder, Facts()
        self._fingerprint: bytes | None = None

    def facts_about(self, table: Reached) -> Facts:
        rows = list(table.value[:MOST_FOLLOWED])
        before, self._fingerprint = self._fingerprint, fingerprint(rows, self._finder.checksum)
        if before is None or before != self._fingerprint:
            self._facts = Facts(digests.digest((table.path, fact)) for fact in self._finder.find([rows]).elements())
        return self._facts


def _has_samples(reached: Reached) -> bool:
    """Whether it is a long list of more than names, numbers or room for a cache."""
    rows = reached.value
    is_long = reached.is_watched and type(rows) in (list, tuple) and len(rows) > _FEW_ITEMS
    return is_long and not isinstance(rows[0], (*_PLAIN, PurePath, type(None)))


def _longest_tables(reached: Iterable[Reached], count: int) -> list[Reached]:
    return sorted(filter(_has_samples, reached), key=lambda it: -len(it.value))[:count]


def digest_of_contents(dataset: Any, left_out: Sequence[Any]) -> int:
    """Of the numbers in the tensors, arrays and lists that it leads to.

    Other attributes and texts are left out, since they may differ between processes, as a temporary folder does.
    """
    finder, contents = FactFinder(left_out), list[Any]()
    with suppress(Exception):  # an object may answer a look at it in any way
        reached = [it for it in walk([dataset], left_out) if it.is_watched]
        for table in _longest_tables(reached, _MOST_TABLES):
            contents += [column.of_numbers() for column in columns_of(table.value, finder.checksum)]
        holders = [it.value for it in reached if is_array(it.value) or isinstance(it.value, list | tuple)]
        for holder, is_whole in zip(holders, affordable(holders), strict=True):
            is_list = is_whole and not is_array(holder)
            contents.append(numbers_in(holder) if is_list else finder.parts_of(holder, is_whole))
    return digests.digest(contents)


def _is_name(item: Any) -> bool:
    """A text, a path or an index, alone or at the head of a tuple such as ("cat.png", 3)."""
    return isinstance(item[0] if type(item) is tuple and item else item, str | int | PurePath)


def _digest_of_name(item: Any) -> int:
    parts = item if type(item) is tuple else [item]
    return digests.batch_digest([str(it) if isinstance(it, PurePath) else it for it in parts])


def _shared_bytes(reached: Reached) -> list[Any]:
    """Of a few numbers that the script shares with the workers. More would be a cache of samples."""
    numbers = digests.shared_numbers(reached.value)
    return [] if numbers is None or numbers.nbytes > 8 * _FEW_ITEMS else numbers.tolist()


def sampler_settings(loader: Any, left_out: Sequence[Any]) -> list[dict[str, Any]]:
    """What each of its samplers draws by, such as weights. Whole numbers are left out, as they count its epochs."""
    reached = walk([loader.sampler, loader.batch_sampler], [loader.dataset, *left_out])
    samplers = (it.value for it in reached if issubclass(type(it.value), torch.utils.data.Sampler))

    def is_setting(value: Any) -> bool:
        return value is not loader.dataset and (is_array(value) or type(value) in (float, list))

    settings = [{name: it for name, it in named_in(sampler).items() if is_setting(it)} for sampler in samplers]
    # Plain indices may serve as a sampler.
    return settings + [{"indices": it} for it in (loader.sampler, loader.batch_sampler) if is_setting(it)]


def _steps_among(reached: Iterable[Reached]) -> Iterator[Reached]:
    """What a dataset may call on its samples, such as a transform, and the transforms within that.

    Other objects of a library's, such as an open database, are not entered, since they change by themselves.
    """
    entered: set[tuple[Any, ...]] = set()
    for it in reached:
        is_root = len(it.path) == 1
        is_near = is_root or it.path[:-1] in entered
        if is_near and is_step(it.value):
            yield it
        if is_root or it.is_watched or (is_near and (is_step(it.value) or isinstance(it.value, dict | list | tuple))):
            entered.add(it.path)


def _describe_step(reached: Reached) -> Any:
    step = reached.value
    if type(step) is types.FunctionType:
        return step.__qualname__, step.__code__.co_firstlineno  # all lambdas have one name
    if isinstance(step, type | types.BuiltinFunctionType):
        return step.__name__
    if reached.is_watched or type(step) is types.MethodType:  # other facts tell the rest
        return type(step).__name__
    # It is a library's, such as Resize(64). What it keeps privately, or in dicts, is mostly about its last call.
    named = dict(enumerate(step.args)) | step.keywords if type(step) is functools.partial else named_in(step)
    settings = [(name, it) for name, it in named.items() if not str(name).startswith("_") and _is_setting(it)]
    return type(step).__name__, settings


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _FEW_ITEMS and all(type(it) in _PLAIN for it in value)
    return type(value) in _PLAIN or isinstance(value, enum.Enum)
