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

BATCH, STATE = "ftrun.batch", "ftrun.state"


class Collate:
    """Sends the worker's random state along with each batch."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> dict[str, Any]:
        return {BATCH: self._collate(samples), STATE: get_states(_generators())}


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
