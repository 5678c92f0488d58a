"""When the next snapshot is due. All ranks compute it from the same numbers, so they agree without asking each step."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ftrun.snapshots.slot import SLOTS_PER_RANK

COST_SHARE = 0.03  # of the training's time
SHORTEST_INTERVAL_S = 1.0
_WORST_TIME_TO_FAILURE_S = 120.0
_MAX_GROWTH = 8  # a few quick steps say little about those to come


def steps_between(cost_s: float, step_s: float, last_steps: int, share: float = COST_SHARE) -> int:
    step_s = max(step_s, 1e-6)
    affordable = math.ceil(cost_s / share / step_s)
    # Young's interval. More snapshots would cost more than they save, even in a job that fails that often.
    worthwhile_s = max(SHORTEST_INTERVAL_S, math.sqrt(2 * cost_s * _WORST_TIME_TO_FAILURE_S))
    return max(1, affordable, min(int(worthwhile_s / step_s), _MAX_GROWTH * last_steps))


class Pace:
    """Measures what snapshots and steps cost, and sets `due_step` so that snapshots keep to their share of the time."""

    def __init__(self, step: int) -> None:
        self.due_step = self._last_step = step
        self._began_at = self._ended_at = time.monotonic()
        self._setup_s = 0.0
        self._costs_s: deque[float] = deque(maxlen=3)  # one slow snapshot must not put off the next for long

    def begin(self) -> None:
        self._began_at, self._setup_s = time.monotonic(), 0.0

    def wait_for(self, gpus: Iterable[torch.device]) -> None:
        """Work on any of their streams may still be changing the state. That time is the training's own."""
        began_at = time.monotonic()
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        self._began_at += time.monotonic() - began_at

    def put_off(self, step: int) -> None:
        self.due_step = step + max(1, (step - self._last_step) // _MAX_GROWTH)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Laying out each slot for the first time says nothing of later costs. Doing it again does."""
        began_at = time.monotonic()
        yield
        if len(self._costs_s) < SLOTS_PER_RANK:
            self._setup_s += time.monotonic() - began_at

    def own_times(self) -> tuple[float, float]:
        """For `end`. The least cost is that of the rank that came last: the others would have waited for it anyway."""
        return -(time.monotonic() - self._began_at - self._setup_s), self._began_at - self._ended_at

    def end(self, step: int, greatest_times: Sequence[float]) -> None:
        """It takes the maximum of each of `own_times` over all ranks."""
        steps, (negative_cost_s, trained_s) = step - self._last_step, greatest_times
        self._costs_s.append(-negative_cost_s)
        # The first may have cost many times what the others will, so the second comes early to tell.
        usual_s = statistics.median_low(self._costs_s) / (_MAX_GROWTH if len(self._costs_s) == 1 else 1)
        if steps:
            self.due_step = step + steps_between(usual_s, trained_s / steps, steps)
        self._last_step, self._ended_at = step, time.monotonic()
