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
from dataclasses import dataclass, field, replace
from itertools import islice
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

from ftrun.worker.saving.digests import batch_digest
from ftrun.worker.saving.loader_workers import BATCH, HAS_COUNTED, HAS_DRAWN, STATE, Collate, Start, WithState
from ftrun.worker.saving.pickling import Unsavable
from ftrun.worker.saving.randomness import RandomState, generators_in, get_states, set_states

_LOOKAHEAD = 3  # batches that the wrappers around a loader may have fetched before the training needs them
_MOST_DROPPED = 1000  # batches for each worker, all of which a resume would load


@dataclass
class Place:
    """How far one pass over a loader has come. Autosaves store it, so add fields and never rename one."""

    loader: str  # a description that is the same in every process
    number: int = 0  # of the passes over such a loader before this one
    at_start: RandomState = ()
    at_first_batch: RandomState = ()  # a sampler draws its order only then
    had_workers: bool = False  # persistent ones, from an earlier pass; they draw no new seed
    before: dict[int, RandomState] = field(default_factory=dict)  # by batch, in the process that loads it
    count: int = 0
    last_batch: int = 0  # its digest
    last_indices: int = 0  # the digest of its samples' indices
    is_open: bool = True  # its iterator is alive. A wrapper may hold the last batch of one that is used up.
    # The rest is for persistent workers. If a pass is left early, they still load what they were asked for, and draw
    # random numbers for it that no batch tells of.
    seed: int | None = None  # that they began with
    ahead: dict[int, Any] = field(default_factory=dict)  # by batch, the indices that they have been asked for
    dropped: dict[int, list[Any]] = field(default_factory=dict)  # by worker, what it loaded between `before` and this
    have_changed: bool = False  # they have drawn random numbers, or their dataset has counted something
    needs_replay: bool = False  # only loading all again would bring their state back, as for an IterableDataset
    have_ended: bool = False  # with their loader, before the snapshot


class _Pass:
    """What is known of one of torch's iterators."""

    def __init__(self, loader: Any, place: Place, goal: Place | None, may_jump: bool) -> None:
        self.loader, self.place, self.goal = weakref.ref(loader), place, goal
        self.workers = loader.num_workers
        self.generators = generators_of(loader)
        self.known = dict(goal.before if goal else place.before)  # states that are to be put in place
        # A whole number of rounds, so that each worker goes on with the batches that it had.
        jump = max(0, goal.count - _LOOKAHEAD) if goal and may_jump and _has_sampler(loader) else 0
        self.jump = jump - jump % max(self.workers, 1)
        self.next_index = 0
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
last_batch = 0, 0  # of those that were handed out for training: their count, and the digest of the last


def places() -> list[dict[str, Any]]:
    """The places to save: those of the passes that are under way, and that of each loader's last pass."""
    under_way = [it.place for it in list(_passes.values())]
    changed = [it for it in under_way if it.have_changed]
    # A resume loads only the last pass again, and goes by a loader's description to tell whose workers are whose.
    if any(it.needs_replay and it.had_workers for it in changed) or len({it.loader for it in changed}) < len(changed):
        raise Unsavable(
            "a DataLoader's workers carry state from epoch to epoch that ftrun cannot restore "
            "(with persistent_workers=False they do not)"
        )
    closed = [_closed(it) for it in _latest.values() if not any(it is other for other in under_way)]
    return [dict(vars(it), before=dict(it.before), ahead=dict(it.ahead)) for it in (*closed, *under_way)]


def _closed(place: Place) -> Place:
    """A persistent loader keeps its iterator, so a pass of this process closes only when the loader is gone."""
    return replace(place, is_open=False, have_ended=place.have_ended or not _is_saved(place))


def _is_saved(place: Place) -> bool:
    return any(place is it for it in _saved)


def place_of(iterator: Any) -> Place | None:
    this = _passes.get(iterator) if issubclass(type(iterator), dataloader._BaseDataLoaderIter) else None
    return this.place if this else None


def loader_of(iterator: Any) -> Any:
    return _passes[iterator].loader()


def expect(saved: list[dict[str, Any]]) -> None:
    """Takes the saved places. Call it before any batch is skipped."""
    _saved[:] = sorted((Place(**place) for place in saved), key=lambda place: place.number)


def settle() -> None:
    """Makes later passes go on from the saved ones. Call it once all batches have been skipped."""
    _latest.update({place.loader: _carried_on_in(place) or place for place in _saved})
    numbers.update({place.loader: place.number + 1 for place in _saved})


def has_missed() -> bool:
    """Some pass was entered again, and did not come to the batch that it had come to before."""
    global is_unrepeatable
    if any(it.have_changed and it.needs_replay and not (it.have_ended or _carried_on_in(it)) for it in _saved):
        return True  # the next pass would find other workers than the undisturbed run's
    for this in list(_passes.values()):
        place, goal = this.place, this.goal
        if goal and goal.last_batch and (place.count, place.last_batch) != (goal.count, goal.last_batch):
            if (place.count, place.last_indices) != (goal.count, goal.last_indices) or _loads_alike_twice(this):
                return True
            is_unrepeatable = True
    return False


def _carried_on_in(saved: Place) -> Place | None:
    """The pass that was entered again in its stead, or that the set-up has begun and that has been led as far."""
    passes, where = list(_passes.values()), (saved.loader, saved.number, saved.count)
    entered = [it.place for it in passes if it.goal is saved]
    led_as_far = [it.place for it in passes if (it.place.loader, it.place.number, it.place.count) == where]
    return next(iter(entered + led_as_far), None)


def _loads_alike_twice(this: _Pass) -> bool:
    """Unlike a dataset that draws on the system's entropy, which no undisturbed run could repeat either."""
    loader: Any = this.loader()
    if not (loader is not None and _has_sampler(loader)):
        return True
    create: Any = dataloader._DatasetKind.create_fetcher
    fetcher = loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    state, attributes, digests = get_states(this.generators), dict(getattr(loader.dataset, "__dict__", ())), set()
    with suppress(Exception):  # it may work only in a worker
        for _ in range(2):
            digests.add(batch_digest(create(*fetcher).fetch(this.indices[this.place.count - 1])))
            set_states(state, this.generators)
    # A dataset that counts its calls also differs each time, but an undisturbed run would have repeated it.
    has_state = any(vars(loader.dataset).get(name) is not value for name, value in attributes.items())
    return len(digests) < 2 or has_state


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
    place = Place(name, number=numbers.get(name, 0), needs_replay=not _has_sampler(loader))
    if goal := _goal_for(place, loader):
        place.number, place.had_workers = goal.number, goal.had_workers
        place.seed, place.dropped, place.have_changed = goal.seed, goal.dropped, goal.have_changed
        place.needs_replay |= goal.needs_replay
    elif last and is_persistent and (loader._iterator is not None or _had_them_before_the_resume(last)):
        _keep_workers(last, place, loader.num_workers)
        if _is_saved(last):
            loader._iterator = None  # any workers are from the set-up, and have not drawn what the saved ones had
    this = _Pass(loader, place, goal, _mode["may_jump"])
    if goal:
        set_states(goal.at_start, this.generators)
        place.before = dict(goal.before)
        if is_persistent:
            loader._iterator = None  # workers that have begun on other batches are of no use
    place.at_start, _latest[name] = get_states(this.generators), place
    numbers[name], _starting[get_ident()] = place.number + 1, this
    try:
        with patch.object(loader, "worker_init_fn", Start(loader.worker_init_fn)) if is_persistent else nullcontext():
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
    return _is_saved(last) and not last.have_ended and (last.had_workers or last.number == 0)


def _keep_workers(last: Place, place: Place, workers: int) -> None:
    """Hands what is known of persistent workers on from their last pass to the next."""
    place.had_workers, place.seed, place.have_changed = True, last.seed, last.have_changed
    if place.needs_replay:
        return
    place.before = {number % workers: state for number, state in sorted(last.before.items())}
    # A worker from which that pass took no batch has not told of its earlier ones either.
    dropped = {worker: [*last.dropped.get(worker, ())] if last.count <= worker else [] for worker in range(workers)}
    for number, index in last.ahead.items():
        dropped[number % workers].append(index)
    place.needs_replay = last.needs_replay or any(len(it) > _MOST_DROPPED for it in dropped.values())
    place.dropped = {} if place.needs_replay else dropped


def _make_iterator(iterator: Any, original: Callable[[Any, Any], None], loader: Any) -> None:
    original(iterator, loader)
    this = _starting.get(get_ident())
    if this and this.loader() is loader and type(iterator) is dataloader._MultiProcessingDataLoaderIter:
        iterator._collate_fn = Collate(iterator._collate_fn)
        seed: Any = iterator._base_seed if this.place.seed is None else this.place.seed
        this.place.seed = iterator._base_seed = seed
        if this.place.had_workers:  # the undisturbed run had them already, and drew no seed
            set_states(this.place.at_start, this.generators)


def _next_index(iterator: Any, original: Callable[[Any], Any]) -> Any:
    this = _starting.get(get_ident()) or _passes.get(iterator)
    if this is None or iterator._dataset is not getattr(this.loader(), "dataset", iterator._dataset):
        return original(iterator)
    if this.next_index == 0 and this.jump:
        this.next_index = sum(1 for _ in islice(iterator._sampler_iter, this.jump))
    number, this.next_index = this.next_index, this.next_index + 1
    index, state = original(iterator), this.known.get(number)
    this.indices[number] = index
    this.indices.pop(this.place.count - 2, None)
    if this.workers:
        if iterator._persistent_workers:
            this.place.ahead[number] = index
        # Only a worker's first batch needs its state, and only if that worker is new.
        dropped = this.place.dropped.get(number, [])
        if (state or dropped) and number < this.jump + this.workers and _is_new(this):
            return WithState(index, state or (), dropped)
        return index
    if state:
        set_states(state, this.generators)
    before = this.place.before
    before[number] = get_states(this.generators)
    before.pop(number - _LOOKAHEAD, None)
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
    place, batch = this.place, original(iterator)
    if type(iterator._collate_fn) is not Collate:
        return batch
    place.ahead.pop(number, None)
    if iterator._persistent_workers:
        place.have_changed |= batch[HAS_DRAWN] or batch[HAS_COUNTED]
        place.needs_replay |= batch[HAS_COUNTED]  # a random state can be sent to a new worker, but a count cannot
    place.before[number + this.workers] = batch[STATE]
    place.before.pop(number - this.workers - _LOOKAHEAD, None)
    return batch[BATCH]
