"""The place that each DataLoader has reached, and the way back to it.

A pass's order follows from the random state at its start. A batch's contents also depend on the random state of the
process that loads it, which may be a worker. So a `Place` keeps the first, and the second for the last few batches. To
go back, the sampler jumps over all earlier batches, and only those last few are loaded again.
"""

from __future__ import annotations

import copy
import functools
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

from ftrun.worker.saving.dataset_numbers import DatasetNumbers
from ftrun.worker.saving.digests import batch_digest
from ftrun.worker.saving.entropy import differs_by_itself
from ftrun.worker.saving.loader_workers import BATCH, HAS_COUNTED, HAS_DRAWN, IS_OTHER, STATE, Collate, Start, WithState
from ftrun.worker.saving.pickling import Unsavable
from ftrun.worker.saving.places import Persistent, Place
from ftrun.worker.saving.randomness import generators_in, get_states, set_states

_LOOKAHEAD = 3  # batches that the wrappers around a loader may have fetched before the training needs them


class _Pass:
    """What is known of one of torch's iterators."""

    def __init__(self, loader: Any, place: Place, goal: Place | None, may_jump: bool) -> None:
        self.loader, self.place, self.goal = weakref.ref(loader), place, goal
        self.workers = loader.num_workers
        self.generators = generators_of(loader)
        self.known = dict(goal.before if goal else place.before)  # states that are to be put in place
        # A whole number of rounds, so that each worker goes on with the batches that it had.
        may_jump = may_jump and _has_sampler(loader)
        jump = max(0, goal.count - _LOOKAHEAD) if goal and may_jump and not goal.has_counted else 0
        self.jump = jump - jump % max(self.workers, 1)
        self.next_index = 0
        self.watches_dataset = False  # as it gives its first batch in this process
        self.follows_saved_workers = False  # with new ones, which have yet to show that they load the same
        self.indices: dict[int, Any] = {}  # of the batches that are on their way, and of the last
        self.stand_in: list[Any] = []  # the first real batch, and a copy that is handed out for those jumped over


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
_origins: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_latest: dict[str, Place] = {}  # by loader
_starting: dict[int, _Pass] = {}  # by thread, while an iterator is being made
numbers: dict[str, int] = {}  # by loader, of its next pass
_saved: list[Place] = []  # what this process has resumed from
_mode = {"is_skipping": False, "may_jump": True, "repeats_passes": False}
is_unrepeatable = False  # a loader gives other batches each time, whatever is restored
on_other_batches: Callable[[], None] | None = None  # called when new persistent workers do not load as the saved did
# Called with the description, the loader, and whether an earlier pass has changed this process's dataset by reading.
on_training_pass: Callable[[str, Any, bool], None] | None = None
last_batch = 0, 0  # of those that were handed out for training: their count, and the digest of the last


def places() -> list[dict[str, Any]]:
    """The places to save: those of the passes that are under way, and that of each loader's last pass."""
    under_way = [it.place for it in list(_passes.values())]
    changed = [it for it in under_way if it.have_workers_changed]
    # A resume loads only the last pass again, and goes by a loader's description to tell whose workers are whose.
    if any(it.needs_replay and it.had_workers for it in changed) or len({it.loader for it in changed}) < len(changed):
        raise Unsavable(
            "a DataLoader's workers carry state from epoch to epoch that ftrun cannot restore "
            "(with persistent_workers=False they do not)"
        )
    closed = [_closed(it) for it in _latest.values() if not any(it is other for other in under_way)]
    return [it.as_stored() for it in (*closed, *under_way)]


def _closed(place: Place) -> Place:
    """A persistent loader keeps its iterator, so a pass of this process closes only when the loader is gone."""
    workers = place.persistent
    if workers and not _is_saved(place):
        workers = replace(workers, have_ended=True)
    return replace(place, is_open=False, persistent=workers)


def _is_saved(place: Place) -> bool:
    return any(place is it for it in _saved)


def place_of(iterator: Any) -> Place | None:
    this = _passes.get(iterator) if issubclass(type(iterator), dataloader._BaseDataLoaderIter) else None
    return this.place if this else None


def loader_of(iterator: Any) -> Any:
    return _passes[iterator].loader()


def expect(saved: list[dict[str, Any]]) -> None:
    """Takes the saved places. Call it before any batch is skipped."""
    _saved[:] = sorted(map(Place.from_stored, saved), key=lambda place: place.number)


def settle() -> None:
    """Makes later passes go on from the saved ones. Call it once all batches have been skipped."""
    _latest.update({place.loader: _carried_on_in(place) or place for place in _saved})
    numbers.update({place.loader: place.number + 1 for place in _saved})


def has_missed() -> bool:
    """Some pass was entered again, and did not come to the batch that it had come to before."""
    global is_unrepeatable
    if not all(it.can_new_workers_follow or _carried_on_in(it) for it in _saved):
        return True  # the next pass would find other workers than the undisturbed run's
    for iterator, this in list(_passes.items()):
        place, goal = this.place, this.goal
        if goal and goal.last_batch and (place.count, place.last_batch) != (goal.count, goal.last_batch):
            has_same_samples = (place.count, place.last_indices) == (goal.count, goal.last_indices)
            if not (has_same_samples and _draws_entropy(iterator, this)):
                return True
            is_unrepeatable = True
    return False


def _carried_on_in(saved: Place) -> Place | None:
    """The pass that was entered again in its stead, or that the set-up has begun and that has been led as far."""
    passes, where = list(_passes.values()), (saved.loader, saved.number, saved.count)
    entered = [it.place for it in passes if it.goal is saved]
    led_as_far = [it.place for it in passes if (it.place.loader, it.place.number, it.place.count) == where]
    return next(iter(entered + led_as_far), None)


def _draws_entropy(iterator: Any, this: _Pass) -> bool:
    """Whether that, and no lost state, is why its last batch has other numbers than it had before the resume."""
    dataset, collate = iterator._dataset, iterator._collate_fn  # the loader itself may be gone
    if isinstance(dataset, IterableDataset):
        return False
    collate = collate.original if type(collate) is Collate else collate
    create: Any = dataloader._DatasetKind.create_fetcher
    fetcher = iterator._dataset_kind, dataset, iterator._auto_collation, collate, iterator._drop_last
    state = get_states(this.generators)

    def load() -> int | None:
        set_states(state, this.generators)
        watched = DatasetNumbers([dataset, collate], this.generators)
        digest = batch_digest(create(*fetcher).fetch(this.indices[this.place.count - 1]))
        # A dataset may count as well. Workers that do so have loaded the whole pass again, and have lost nothing.
        return None if not this.workers and watched.look() else digest

    return differs_by_itself(load, [dataset, collate])


def was_under_way(which: tuple[str, int]) -> bool:
    return any(place.is_open and (place.loader, place.number) == which for place in _saved)


def is_beyond_goal() -> bool:
    return any(it.goal and it.goal.is_open and it.place.count > it.goal.count for it in list(_passes.values()))


@contextmanager
def skipping(may_jump: bool = True, repeats_passes: bool = False) -> Iterator[None]:
    """A pass that begins meanwhile is the saved one. With `repeats_passes`, the passes before it come first.

    Without `may_jump` every batch is really loaded, as for a wrapper that keeps them.
    """
    before = dict(_mode)
    _mode.update(is_skipping=True, may_jump=may_jump, repeats_passes=repeats_passes)
    try:
        yield
    finally:
        _mode.update(before)


def describe(loader: Any) -> str:
    length = None
    with suppress(TypeError, NotImplementedError):
        length = len(loader)
    kinds = f"{type(loader.dataset).__name__} by {type(loader.sampler).__name__}"
    return f"{length} x {loader.batch_size} of {kinds}{_origins.get(loader, '')}"


def note_origin(loader: Any, is_users: Callable[[str], bool]) -> None:
    """The lines at which the script has made it tell two loaders apart that are otherwise alike."""
    if issubclass(type(loader), DataLoader):
        lines = [line for frame, line in traceback.walk_stack(None) if is_users(frame.f_code.co_filename)]
        _origins[loader] = f" from {lines}"


@functools.cache
def watch() -> None:
    base = dataloader._BaseDataLoaderIter
    wrappers: list[tuple[type, str, Callable[..., Any]]] = [
        (DataLoader, "__iter__", _begin_pass),
        (base, "__init__", _make_iterator),
        (base, "_next_index", _next_index),
        (base, "__next__", _next_batch),
    ]
    for kind, name, around in wrappers:
        setattr(kind, name, _method(around, getattr(kind, name)))


def _method(around: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda self, *arguments: around(self, original, *arguments))


def _has_sampler(loader: Any) -> bool:
    return not isinstance(loader.dataset, IterableDataset)


def generators_of(loader: Any) -> list[Any]:
    return generators_in([loader.generator, loader.sampler, loader.batch_sampler, loader.collate_fn, loader.dataset])


def _begin_pass(loader: Any, original: Callable[[Any], Any]) -> Any:
    if get_worker_info() or get_ident() in _starting:
        return original(loader)
    name, is_persistent = describe(loader), bool(loader.persistent_workers and loader.num_workers)
    last = _latest.get(name)
    workers = Persistent(is_stream=not _has_sampler(loader)) if is_persistent else None
    place, follows_saved_workers = Place(name, number=numbers.get(name, 0), persistent=workers), False
    if goal := _goal_for(place, loader):
        place.number, place.had_workers, place.has_counted = goal.number, goal.had_workers, goal.has_counted
        place.persistent = replace(goal.persistent, ahead={}) if workers and goal.persistent else workers
    elif last and is_persistent and (loader._iterator is not None or _had_them_before_the_resume(last)):
        place.take_workers_from(last, loader.num_workers)
        if follows_saved_workers := _is_saved(last):
            loader._iterator = None  # any workers are from the set-up, and have not drawn what the saved ones had
    this = _Pass(loader, place, goal, _mode["may_jump"])
    this.follows_saved_workers = follows_saved_workers
    if on_training_pass and torch.is_grad_enabled():
        this.watches_dataset = not loader.num_workers
        on_training_pass(name, loader, bool(this.watches_dataset and last and last.has_counted and not goal))
    if goal:
        set_states(goal.at_start, this.generators)
        place.before = dict(goal.before)
        if is_persistent:
            loader._iterator = None  # workers that have begun on other batches are of no use
    place.at_start, _latest[name] = get_states(this.generators), place
    numbers[name], _starting[get_ident()] = place.number + 1, this
    try:
        start = Start(loader.worker_init_fn, loader.collate_fn)
        with patch.object(loader, "worker_init_fn", start) if loader.num_workers else nullcontext():
            iterator = original(loader)
    finally:
        del _starting[get_ident()]
    if type(iterator) in (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter):
        _passes[iterator] = this
    return iterator


def _goal_for(place: Place, loader: Any) -> Place | None:
    """The saved place that a pass which begins now must catch up with, or None for an ordinary pass."""
    if not _mode["is_skipping"]:
        return None
    taken = [it.goal for it in list(_passes.values())]
    waiting = (it for it in _saved if it.loader == place.loader and not any(it is other for other in taken))
    goal = max((it for it in waiting if it.is_open), key=lambda it: it.number, default=None)
    if goal and _mode["repeats_passes"] and place.number < goal.number:
        # This pass had ended before the snapshot, so all of it is skipped.
        length = len(loader) if _has_sampler(loader) else 0
        return Place(place.loader, place.number, count=length, is_open=False)
    return goal


def _had_them_before_the_resume(last: Place) -> bool:
    """Unless the script makes such a loader anew for each pass."""
    have_ended = last.persistent and last.persistent.have_ended
    return _is_saved(last) and not have_ended and (last.had_workers or last.number == 0)


def _make_iterator(iterator: Any, original: Callable[[Any, Any], None], loader: Any) -> None:
    original(iterator, loader)
    this = _starting.get(get_ident())
    if this and this.loader() is loader and type(iterator) is dataloader._MultiProcessingDataLoaderIter:
        iterator._collate_fn = Collate(iterator._collate_fn)
        if workers := this.place.persistent:
            seed: Any = iterator._base_seed if workers.seed is None else workers.seed
            workers.seed = iterator._base_seed = seed
        if this.place.had_workers:  # the undisturbed run had them already, and drew no seed
            set_states(this.place.at_start, this.generators)


def _next_index(iterator: Any, original: Callable[[Any], Any]) -> Any:
    this = _starting.get(get_ident()) or _passes.get(iterator)
    if this is None or iterator._dataset is not getattr(this.loader(), "dataset", iterator._dataset):
        return original(iterator)
    if this.next_index == 0 and this.jump:
        this.next_index = sum(1 for _ in islice(iterator._sampler_iter, this.jump))
    number, this.next_index = this.next_index, this.next_index + 1
    index = original(iterator)
    this.indices[number] = index
    this.indices.pop(this.place.count - 2, None)
    if this.workers:
        return _for_worker(this, number, index)
    if state := this.known.get(number):
        set_states(state, this.generators)
    before = this.place.before
    before[number] = get_states(this.generators)
    before.pop(number - _LOOKAHEAD, None)
    return index


def _for_worker(this: _Pass, number: int, index: Any) -> Any:
    """A new worker's first batch takes along what that worker needs to go on as the undisturbed run's did."""
    state, dropped, sample = this.known.get(number, ()), [], None
    if workers := this.place.persistent:
        workers.ahead[number], dropped = index, workers.dropped.get(number, [])
        sample = workers.sample if this.follows_saved_workers and number == 0 else None
    if (state or dropped or sample) and number < this.jump + this.workers and _is_new(this):
        return WithState(index, state, dropped, sample)
    return index


def _is_new(this: _Pass) -> bool:
    return getattr(this.loader(), "_iterator", None) is None or this.goal is not None


def _next_batch(iterator: Any, original: Callable[[Any], Any]) -> Any:
    global last_batch
    this = _passes.get(iterator)
    if this is None:
        return original(iterator)
    place = this.place
    if place.count == 0 and not this.workers:
        set_states(this.goal.at_first_batch if this.goal else (), this.generators)
        place.at_first_batch = get_states(this.generators)
    if place.count < this.jump:
        if not this.stand_in:
            batch = _load(this, iterator, original, this.jump)
            this.stand_in = [batch, copy.deepcopy(batch)]
        place.count += 1
        return this.stand_in[1]
    batch = this.stand_in[0] if this.stand_in else _load(this, iterator, original, place.count)
    this.stand_in = []
    place.count, place.last_batch = place.count + 1, batch_digest(batch)
    place.last_indices = batch_digest(this.indices.get(place.count - 1))
    last_batch = (last_batch[0] + 1, place.last_batch) if torch.is_grad_enabled() else last_batch
    return batch


def _load(this: _Pass, iterator: Any, original: Callable[[Any], Any], number: int) -> Any:
    place, loader = this.place, this.loader()
    if this.watches_dataset and loader is not None:
        this.watches_dataset, watched = False, DatasetNumbers.of(loader, this.generators)
        batch = original(iterator)
        place.has_counted |= watched.look()
        return batch
    batch = original(iterator)
    if type(iterator._collate_fn) is not Collate:
        return batch
    place.has_counted |= batch[HAS_COUNTED]
    if place.persistent:
        _note_persistent(this, place.persistent, batch, number)
    place.before[number + this.workers] = batch[STATE]
    place.before.pop(number - this.workers - _LOOKAHEAD, None)
    return batch[BATCH]


def _note_persistent(this: _Pass, workers: Persistent, batch: dict[str, Any], number: int) -> None:
    index, is_other = workers.ahead.pop(number, None), batch[IS_OTHER]
    workers.have_drawn |= batch[HAS_DRAWN]
    if workers.is_stream and number == 0:
        first, earlier = batch_digest(batch[BATCH]), workers.first_batches
        is_other = this.follows_saved_workers and bool(earlier) and first not in earlier
        workers.first_batches = earlier | {first} if len(earlier) < 2 else earlier
    # After dropped batches, the state before this one is not known.
    elif not (workers.is_stream or number % this.workers or workers.dropped.get(number)):
        workers.sample = index, this.place.before.get(number, ()), batch_digest(batch[BATCH])
    if is_other and on_other_batches:
        on_other_batches()
