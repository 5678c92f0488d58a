"""The agent's time."""

from __future__ import annotations

import time
from typing import Protocol

SUSPENDED_AFTER_S = 2.5  # a gap this long between ticks was not just a busy machine


class Clock(Protocol):
    resumed_at: float  # when the last suspension ended

    def now(self) -> float:
        """The time in seconds. It stands still while the job is suspended, so that no deadline runs out meanwhile."""


class SystemClock:
    """The real Clock. The agent's loop reads it at every tick, so a long gap between two readings is a suspension."""

    def __init__(self) -> None:
        self.resumed_at = float("-inf")
        self._suspended_s = 0.0
        self._asked_at = time.monotonic()

    def now(self) -> float:
        gap_s = time.monotonic() - self._asked_at
        self._asked_at += gap_s
        if gap_s > SUSPENDED_AFTER_S:
            self._suspended_s += gap_s
            self.resumed_at = self._asked_at - self._suspended_s
        return self._asked_at - self._suspended_s
