"""What a script changes in its datasets while a framework trains, as when a callback makes the samples harder.

No snapshot holds that state. It comes back only if the script's hooks set it again, so each snapshot notes what has
changed, and a resume checks that the same is true of its datasets.
"""

from __future__ import annotations

import ctypes
import types
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ftrun.worker.saving import digests
from ftrun.worker.saving.dataset_numbers import affordable, named_in, numbers_in, plain_name, walk
from ftrun.worker.saving.randomness import generators_in, get_states, is_generator, set_states

_FEW_ITEMS = 32  # a container with more texts than that holds samples, not settings
_SMALL_BYTES = 1 << 20

Facts = Counter[int]  # digests of statements such as "dataset.transform has a scale of 2", and how often each is true


@dataclass
class _WatchedLoader:
    """One loader's dataset and collate function."""

    loader: weakref.ref[Any]
    paths: set[tuple[Any, ...]]  # of all that they led to at first. Any new item of a container is a cached sample.
    first: Facts
    as_the_pass_began: Facts


class DatasetWatch:
    """Watches the datasets that one training reads."""

    def __init__(self, give_up: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._give_up, self._warn, self._has_warned = give_up, warn, False
        self._by_loader: dict[str, _WatchedLoader] = {}
        self._inherited: set[int] = set()  # the facts that had changed before this process resumed
        self.left_out: list[Any] = []  # the framework's objects, whose state is saved in other ways
        self.changes: dict[int, int] = {}  # the facts that `can_save` last found changed, and how often each was true

    def watch(self, name: str, loader: Any) -> None:
        """Call it before any of the script's hooks has run, if that is before the loader's first pass."""
        known = self._by_loader.get(name)
        paths = known.paths if known else set()
        now = self._facts(loader, paths, is_first=not known)
        self._by_loader[name] = _WatchedLoader(weakref.ref(loader), paths, known.first if known else now, now)

    def begin_pass(self, name: str, loader: Any, has_counted: bool) -> None:
        if has_counted:  # a resume reads only one pass again
            self._give_up("the dataset changes as it is read, and ftrun cannot restore that from epoch to epoch")
        self.watch(name, loader)

    def can_save(self, is_within_an_epoch: bool) -> bool:
        """Finds the `changes`, and says whether a resume from here could tell if it has them."""
        read = self._read()
        changed = {fact for watched, _, now in read for fact in (now - watched.first) + (watched.first - now)}
        self.changes = _counted(changed | self._inherited, read)
        if not is_within_an_epoch:  # it would check before the epoch's pass has begun
            return not self.changes
        # Workers keep the dataset that they began with, whereas a resume would start them with today's.
        is_ahead = any(workers and watched.as_the_pass_began != now for watched, workers, now in read)
        if is_ahead and not self._has_warned:
            self._has_warned = True
            self._warn(
                "WARNING: the script has changed a dataset after its DataLoader's workers had started, which so do "
                "not see the change; --autosave takes no snapshot in the rest of such an epoch"
            )
        return not is_ahead

    def has_all(self, changes: Mapping[int, int]) -> bool:
        """Whether the changes that a snapshot has noted have come back."""
        self._inherited = set(changes)
        if changes and _counted(changes, self._read()) != changes:
            self._look_at_a_sample()
        return not changes or _counted(changes, self._read()) == changes

    def _look_at_a_sample(self) -> None:
        """A hook that logs a sample has made the dataset set itself up in this process, which workers would not do."""
        for name, watched in list(self._by_loader.items()):
            if (loader := watched.loader()) is not None and loader.num_workers:
                generators = generators_in([loader.dataset])
                state = get_states(generators)
                with suppress(Exception):  # it may be a stream
                    loader.dataset[0]
                set_states(state, generators)
                self.watch(name, loader)

    def _read(self) -> list[tuple[_WatchedLoader, int, Facts]]:
        """For each loader that is still there, its number of workers and what is true of it now."""
        alive = [(it, loader) for it in self._by_loader.values() if (loader := it.loader()) is not None]
        return [(it, loader.num_workers, self._facts(loader, it.paths)) for it, loader in alive]

    def _facts(self, loader: Any, paths: set[tuple[Any, ...]], is_first: bool = False) -> Facts:
        facts = Facts()
        with suppress(Exception):  # an object may answer a look at it in any way
            found = list(walk([loader.dataset, loader.collate_fn], self.left_out, lambda it: is_first or it in paths))
            paths.update(it.path for it in found if is_first)
            # A generator's state belongs to the place in the data.
            holders = [it for it in found if it.is_watched and not is_generator(it.value)]
            owners = {it.path for it in holders}
            steps = (it for it in found if callable(it.value) and it.path[:-1] in owners)  # such as a transform
            facts.update(digests.digest((it.path, _name_of(it.value))) for it in steps)
            for holder, is_whole in zip(holders, affordable([it.value for it in holders]), strict=True):
                with suppress(Exception):  # as when a thread is filling a dict
                    facts.update([digests.digest((holder.path, it)) for it in _parts_of(holder.value, is_whole)])
        return facts


def _counted(facts: Iterable[int], read: list[tuple[_WatchedLoader, int, Facts]]) -> dict[int, int]:
    return {fact: sum(now[fact] for *_, now in read) for fact in facts}


def _name_of(step: Any) -> Any:
    if type(step) is types.FunctionType:
        return step.__qualname__, step.__code__.co_firstlineno  # all lambdas have one name
    return step.__name__ if type(step) is types.BuiltinFunctionType else type(step).__name__


def _parts_of(holder: Any, is_whole: bool) -> list[Any]:
    """What there is to say of it, in the same words in every process.

    Flags count here, since a resume loads a batch, and so repeats any set-up that they tell of.
    """
    if isinstance(holder, torch.Tensor):
        if not (digests.has_plain_numbers(holder) and holder.nbytes <= _SMALL_BYTES):
            return [(holder.shape, numbers_in(holder))]
        numbers = holder.cpu().contiguous()
        return [(holder.shape, zlib.crc32(ctypes.string_at(numbers.data_ptr(), numbers.nbytes)))]
    if not is_whole:
        return [len(holder)]
    numbers = numbers_in(holder)
    if not isinstance(numbers, dict):
        is_short_list = isinstance(holder, list | tuple) and len(holder) <= _FEW_ITEMS
        return [numbers, [it for it in holder if type(it) in (bool, str)] if is_short_list else []]
    named = named_in(holder)
    kinds = (bool, str) if len(named) <= _FEW_ITEMS else (bool,)
    parts = numbers | {name: it for name, it in named.items() if type(it) in kinds}
    # A bare object stands for an iterator, whose position does not show.
    return [type(holder).__name__, *((plain_name(name), it) for name, it in parts.items() if type(it) is not object)]
