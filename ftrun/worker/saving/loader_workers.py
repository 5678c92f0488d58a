"""What runs in a DataLoader's workers: telling their random state, and taking a saved one on."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from ftrun.worker.saving.dataset_numbers import DatasetNumbers
from ftrun.worker.saving.digests import batch_digest
from ftrun.worker.saving.entropy import differs_by_itself
from ftrun.worker.saving.randomness import RandomState, generators_in, get_states, set_states

BATCH, STATE, HAS_DRAWN, HAS_COUNTED = "ftrun.batch", "ftrun.state", "ftrun.has_drawn", "ftrun.has_counted"
IS_OTHER = "ftrun.is_other"

Sample = tuple[Any, RandomState, int]  # a batch's indices, the random state before it, and its digest


@dataclass
class _Worker:
    """How this worker stood before it had loaded anything, and whether it has failed to load a `Sample` alike."""

    random: RandomState = ()
    numbers: DatasetNumbers = field(default_factory=lambda: DatasetNumbers([]))
    is_other: bool = False


_this = _Worker()


class Start:
    """Stands in for `worker_init_fn`, and notes how the worker stands after that."""

    def __init__(self, initialise: Callable[[int], None] | None, collate: object) -> None:
        self._initialise, self._collate = initialise, collate

    def __call__(self, worker: int) -> None:
        if self._initialise is not None:
            self._initialise(worker)
        generators = _generators.__wrapped__()
        _this.random = get_states(generators)
        _this.numbers = DatasetNumbers([getattr(get_worker_info(), "dataset", None), self._collate], generators)


class Collate:
    """Sends along with each batch the worker's random state, and whether it has drawn or counted anything."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.original = collate

    def __call__(self, samples: Any) -> dict[str, Any]:
        batch, state = self.original(samples), get_states(_generators())
        found = {HAS_DRAWN: state != _this.random, HAS_COUNTED: _this.numbers.have_changed(), IS_OTHER: _this.is_other}
        return {BATCH: batch, STATE: state, **found}


@dataclass
class WithState:
    """A batch's indices. The worker that unpickles them takes on the random state, and sees the plain indices.

    Before that batch it tries the `sample`, and loads the `dropped` ones for nothing, as the undisturbed run's did.
    """

    index: Any
    state: RandomState
    dropped: list[Any]
    sample: Sample | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_on, (self.index, self.state, self.dropped, self.sample)


def _take_on(index: Any, state: RandomState, dropped: list[Any], sample: Sample | None) -> Any:
    state = state or get_states(_generators())
    if sample:
        load = functools.partial(_load, sample[0], sample[1] or _this.random)
        _this.is_other = load() != sample[2] and not differs_by_itself(load, _this.numbers.roots)
    set_states(state, _generators())
    for each in dropped:
        _load(each, ())
    return index


def _load(index: Any, state: RandomState) -> int | None:
    """Returns the batch's digest."""
    set_states(state, _generators())
    loop = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_worker_loop")
    with suppress(Exception):  # torch drops a dropped batch's error too
        return batch_digest(loop.f_locals["fetcher"].fetch(index)[BATCH])
    return None


@functools.cache
def _generators() -> list[Any]:
    worker = get_worker_info()
    return generators_in([worker.dataset] if worker else [])
