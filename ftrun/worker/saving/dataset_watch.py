"""What a script changes in its datasets while a framework trains, as when a callback makes the samples harder.

No snapshot holds that state. It comes back only if the script's hooks set it again, so each snapshot notes what has
changed, and a resume checks that the same is true of its datasets.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ftrun.worker.saving.dataset_numbers import holders_near, named_in, numbers_in, size_of
from ftrun.worker.saving.digests import batch_digest, digest
from ftrun.worker.saving.randomness import is_generator

_MOST_ITEMS = 20_000  # that are read for each snapshot. Of the containers beyond them, only the length is.

Facts = Counter[int]  # digests of statements such as "some Rows has a scale of 2", and how often each is true


@dataclass
class _Holder:
    """A dataset, or an object or a container that it leads to."""

    value: Any
    is_read_whole: bool
    first: Facts
    as_the_pass_began: Facts


class DatasetWatch:
    """Watches the datasets that one training reads."""

    def __init__(self, give_up: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._give_up, self._warn, self._has_warned = give_up, warn, False
        self._by_loader: dict[str, tuple[weakref.ref[Any], list[_Holder]]] = {}
        self.left_out: list[Any] = []  # the framework's objects, whose state is saved in other ways

    def begin_pass(self, name: str, loader: Any, has_counted: bool) -> None:
        if has_counted:  # a resume reads only one pass again
            self._give_up("the dataset changes as it is read, and ftrun cannot restore that from epoch to epoch")
        firsts = {id(it.value): it.first for _, holders in self._by_loader.values() for it in holders}
        holders, items_left = [], _MOST_ITEMS
        with suppress(Exception):  # an object may answer a look at it in any way
            for value in holders_near([loader.dataset, loader.collate_fn], self.left_out):
                items_left -= size_of(value)
                now = _facts_of(value, items_left >= 0)
                holders.append(_Holder(value, items_left >= 0, firsts.get(id(value), now), now))
        self._by_loader = {name: it for name, it in self._by_loader.items() if it[0]() is not None}
        self._by_loader[name] = weakref.ref(loader), holders

    def can_save(self, is_within_an_epoch: bool) -> bool:
        """Whether a resume from here could tell if its datasets are as they should be."""
        if not is_within_an_epoch:  # it checks before it has begun any pass
            return not self.changes()
        # Workers keep the dataset that they began with, whereas a resume would start them with today's.
        is_ahead = any(it.as_the_pass_began != now for it, now in self._read(lambda loader: loader.num_workers))
        if is_ahead and not self._has_warned:
            self._has_warned = True
            self._warn(
                "WARNING: the script has changed a dataset that a DataLoader's workers are reading, so --autosave "
                "takes no snapshot in the rest of such an epoch; change it between epochs"
            )
        return not is_ahead

    def changes(self) -> dict[int, int]:
        """The facts that have changed since training began, and how often each is true now."""
        read = self._read()
        changed = {fact for it, now in read if now != it.first for fact in (now - it.first) + (it.first - now)}
        return _counted(changed, read)

    def has_all(self, changes: Mapping[int, int]) -> bool:
        return not changes or _counted(changes, self._read()) == changes

    def clear(self) -> None:
        self._by_loader.clear()

    def _read(self, is_wanted: Callable[[Any], bool] = lambda _: True) -> list[tuple[_Holder, Facts]]:
        alive = [holders for ref, holders in self._by_loader.values() if (it := ref()) is not None and is_wanted(it)]
        unique = {id(it.value): it for holders in alive for it in holders}
        return [(it, _facts_of(it.value, it.is_read_whole)) for it in unique.values()]


def _counted(facts: Iterable[int], read: list[tuple[_Holder, Facts]]) -> dict[int, int]:
    counts = dict.fromkeys(facts, 0)
    for _, now in read if counts else ():
        for fact in now.keys() & counts.keys():
            counts[fact] += now[fact]
    return counts


def _facts_of(holder: Any, is_read_whole: bool) -> Facts:
    """The same in every process. Flags count here, since a resume loads a batch and so repeats a dataset's set-up."""
    view: Any = {}
    with suppress(Exception):  # as when a thread is filling a dict
        if isinstance(holder, torch.Tensor):
            view = holder.shape, batch_digest(holder)
        elif not is_read_whole:
            view = size_of(holder) if isinstance(holder, list) else {}
        elif not is_generator(holder):  # whose state belongs to the place in the data
            view = numbers_in(holder)
            if isinstance(view, dict):
                view |= {name: it for name, it in named_in(holder).items() if type(it) is bool}
    parts = view.items() if isinstance(view, dict) else [("", view)]
    # A bare object stands for an iterator, whose position does not show.
    return Counter(digest((type(holder).__name__, name, part)) for name, part in parts if type(part) is not object)
