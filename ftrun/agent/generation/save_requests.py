"""Asking the ranks to save under --autosave: before they are ended on purpose, and before the time limit."""

from __future__ import annotations

import asyncio
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ftrun.agent.context import AgentContext
from ftrun.node.offloop import OffLoop
from ftrun.node.processes.channel import Question, Saving
from ftrun.node.processes.rank import Rank
from ftrun.node.processes.teardown import StopMode

_SPARE_S = 10.0  # before the time limit, beyond twice what a save has been seen to need
_LIMIT_COMES_LATE_S = 90.0  # Slurm looks at its jobs' limits twice a minute
_ASK_SCHEDULER_EVERY_S = 300.0
_POLL_S, _FRESH_PULSE_S = 0.02, 1.0
_scheduler = OffLoop("the scheduler")


class SaveRequests:
    """Asks one generation's ranks for a save. `write_s` tells how long this node needs to write a snapshot to disk."""

    def __init__(self, context: AgentContext, ranks: Sequence[Rank], write_s: Callable[[], float]) -> None:
        self._context, self._ranks, self._write_s = context, ranks, write_s
        self._limit_at = math.inf
        self._ask_at = 0.0

    def _savers(self) -> dict[Rank, Saving]:
        """The ranks that can save on request, each with its latest report on saving."""
        return {rank: rank.pulse.saving for rank in self._ranks if rank.pulse and rank.pulse.saving.on_request}

    def _need_s(self) -> float:
        return max((saving.step_s + saving.save_s for saving in self._savers().values()), default=0.0)

    async def save(self, is_hurried: Callable[[], bool], has_deadline: bool) -> None:
        """Ask the ranks to save and then stand still, and wait until they have.

        With `has_deadline`, as after a signal, half of --shutdown-timeout is left for writing the snapshot to disk.
        """
        timeout_s = self._context.settings.shutdown_timeout_s
        patience_s = timeout_s / 2 if has_deadline else max(timeout_s, 2 * self._need_s())
        question, deadline = Question(hold_s=patience_s + timeout_s), time.monotonic() + patience_s
        if self._context.settings.autosave and not self._savers():  # training may have begun since the last pulse
            await asyncio.gather(*(rank.ask(_FRESH_PULSE_S, Question()) for rank in self._ranks if rank.pulse))
        while savers := self._savers():
            await asyncio.gather(*(rank.ask(_POLL_S, question) for rank in savers))
            has_failed = any(rank.status is not None or rank.raised for rank in self._ranks)
            if has_failed or is_hurried() or all(saving.is_held for saving in self._savers().values()):
                return
            if time.monotonic() > deadline:
                self._context.reporter.say(
                    f"the ranks made no save in {patience_s:g} s, so their last snapshot is used; "
                    "a longer --shutdown-timeout gives them more time"
                )
                return
            await asyncio.sleep(_POLL_S)

    async def release_sigterm(self, mode: StopMode) -> None:
        """Tell the ranks to stop putting SIGTERM off, and send it again to those that have put off the scheduler's."""
        savers = list(self._savers())
        await asyncio.gather(*(rank.ask(0.2, Question(ending=True)) for rank in savers if rank.status is None))
        for rank in savers if mode.delivered and mode.number == signal.SIGTERM else ():
            if rank.status is None and rank.pulse and rank.pulse.saving.owes_sigterm:
                with suppress(ProcessLookupError):
                    os.kill(rank.child.pid, signal.SIGTERM)

    async def watch_time_limit(self) -> None:
        """Ask for a save shortly before the job's time limit. One node does this, and its ranks pass the request on."""
        ask = self._context.settings.time_left_s
        if ask is None or not self._savers():
            return
        lead_s, clock = _SPARE_S + 2 * (self._need_s() + self._write_s()), self._context.clock
        if clock.now() < min(self._ask_at, self._limit_at - lead_s):
            return
        left_s = None
        with suppress(OSError):  # again just before acting, as the limit may have been raised
            left_s = await _scheduler.call(ask, 15)
        self._limit_at = self._limit_at if left_s is None else clock.now() + left_s
        self._ask_at, left_s = clock.now() + _ASK_SCHEDULER_EVERY_S, self._limit_at - clock.now()
        if left_s > lead_s + 1:
            return
        self._limit_at = math.inf
        if left_s > 0:  # otherwise this site lets jobs run over
            self._context.reporter.say(f"{left_s:.0f} s are left of the time limit; the ranks save, and wait for it")
            for rank in self._savers():
                await rank.ask(0, Question(hold_s=left_s + _LIMIT_COMES_LATE_S, to_disk=True))
