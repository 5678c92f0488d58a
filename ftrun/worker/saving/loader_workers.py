"""What runs in a DataLoader's workers: telling their random state, and taking a saved one on."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ftrun.worker.saving.randomness import RandomState, generators_in, get_states, set_states

BATCH, STATE, HAS_DRAWN, HAS_COUNTED = "ftrun.batch", "ftrun.state", "ftrun.has_drawn", "ftrun.has_counted"
_at_start: dict[str, object] = {}  # this worker's random state and its dataset's numbers, before it has loaded anything


class Start:
    """Stands in for `worker_init_fn`, and notes how the worker stands after that."""

    def __init__(self, initialise: Callable[[int], None] | None) -> None:
        self._initialise = initialise

    def __call__(self, worker: int) -> None:
        if self._initialise is not None:
            self._initialise(worker)
        _at_start.update(random=get_states(_generators.__wrapped__()), numbers=_datasets_numbers())


class Collate:
    """Sends along with each batch the worker's random state, and whether it has drawn or counted anything."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> dict[str, Any]:
        batch, state = self._collate(samples), get_states(_generators())
        has_drawn, has_counted = state != _at_start.get("random"), _datasets_numbers() != _at_start.get("numbers")
        return {BATCH: batch, STATE: state, HAS_DRAWN: has_drawn, HAS_COUNTED: has_counted}


@dataclass
class WithState:
    """A batch's indices. The worker that unpickles them takes on the random state, and sees the plain indices.

    Before that batch it loads the `dropped` ones for nothing, as the undisturbed run's worker did.
    """

    index: Any
    state: RandomState
    dropped: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_on, (self.index, self.state, self.dropped)


def _take_on(index: Any, state: RandomState, dropped: list[Any]) -> Any:
    set_states(state, _generators())
    for each in dropped:
        loop = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_worker_loop")
        with suppress(Exception):  # torch drops a dropped batch's error too
            loop.f_locals["fetcher"].fetch(each)
    return index


@functools.cache
def _generators() -> list[Any]:
    worker = get_worker_info()
    return generators_in([worker.dataset] if worker else [])


def _datasets_numbers() -> dict[str, int]:
    """Such as a count of the epochs."""
    attributes = getattr(getattr(get_worker_info(), "dataset", None), "__dict__", {})
    return {name: it for name, it in attributes.items() if type(it) is int}
