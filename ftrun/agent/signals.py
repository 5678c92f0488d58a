"""Signals as the agent hears them: through the guard, directly, or both."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable, Collection

from ftrun.settings import PASSED_ON

SAME_SIGNAL_S = 0.15  # arrivals so close together are one signal that took two ways

Handler = Callable[[int, bool], None]  # the signal, and whether the ranks have got it too


class Signals:
    """Calls `handler` once for each signal, and tells it whether the ranks have got that signal too.

    A signal that arrives both directly and through the guard must have come from a scheduler that signals every
    process, because the agent is in a session of its own. The guard's death is passed on as SIGKILL.
    """

    def __init__(self, stops: Collection[int], from_guard: int, may_reach_ranks: bool, handler: Handler) -> None:
        self._loop = asyncio.get_running_loop()
        self._from_guard, self._may_reach_ranks, self._handler = from_guard, may_reach_ranks, handler
        self._ways: dict[int, set[str]] = {}
        for number in {*stops, *PASSED_ON}:
            self._loop.add_signal_handler(number, self._arrived, number, "directly")
        self._loop.add_reader(from_guard, self._read_guard)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _read_guard(self) -> None:
        numbers = os.read(self._from_guard, 64)
        if not numbers:
            self._loop.remove_reader(self._from_guard)
            self._handler(signal.SIGKILL, False)
        for number in numbers:
            self._arrived(number, "by the guard")

    def _arrived(self, number: int, way: str) -> None:
        if number not in self._ways:
            self._ways[number] = set()
            self._loop.call_later(SAME_SIGNAL_S, self._close_window, number)
            if not self._may_reach_ranks:
                self._handler(number, False)
        self._ways[number].add(way)

    def _close_window(self, number: int) -> None:
        ways = self._ways.pop(number)
        if self._may_reach_ranks:
            self._handler(number, len(ways) > 1)

    @property
    def undecided(self) -> set[int]:
        """Signals that have arrived and are not handled yet."""
        return set(self._ways) if self._may_reach_ranks else set()
