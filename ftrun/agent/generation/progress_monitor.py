"""Telling the leader when this node's ranks stand still, and the journal when they move."""

from __future__ import annotations

import time

from msgspec.structs import replace

from ftrun.agent.context import AgentContext
from ftrun.agent.generation.diagnosis import with_stacks
from ftrun.agent.generation.local_ranks import LocalRanks
from ftrun.agent.generation.progress import Progress
from ftrun.agent.stopwatch import Stopwatch
from ftrun.journal import events as journal
from ftrun.node.processes.channel import Question
from ftrun.node.processes.stacks import StackReader
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Cause, Stall
from ftrun.words import rank_ranges

JOURNAL_EVERY_S = 300.0
_STALLED_S = 3.0  # a failure after so long a standstill may be a timeout in disguise


class ProgressMonitor:
    """Reports what `Progress` finds. The generation calls `watch` several times a second, and `conclude` at its end."""

    def __init__(
        self, context: AgentContext, generation: int, local: LocalRanks, progress: Progress, stopwatch: Stopwatch | None
    ) -> None:
        self._context, self._me, self._generation = context, context.me, generation
        self._local, self._progress, self._stopwatch = local, progress, stopwatch
        self._stacks = StackReader(context.children)
        self._has_stepped = self._has_named_stragglers = False
        self._first_finished_at = float("inf")
        self._journal_due_at = 0.0

    async def watch(self) -> None:
        progress = self._progress
        if self._context.delivery.holds_ranks_up:
            progress.excuse()
        self._journal(is_last=False)
        self._me.report(events.PaceMeasured(progress.waiting_percent, progress.waiting_samples))
        self._warn_if_blind()
        self._name_stragglers()
        await self._fail_deadlocked_exits()
        # A node that has finished reports too, since ranks elsewhere may be waiting for its ranks.
        if self._me.member.stage == "finished" or progress.overdue() or progress.blank() or progress.suspicious():
            await self._report_stall()
        else:
            self._me.report(events.StallChanged(None))

    async def conclude(self, cause: Cause | None) -> None:
        """Report where each rank stands, before the ranks are killed.

        After a hang or a timeout that shows who is to blame.
        """
        self._journal(is_last=True)
        if cause is None or not (cause.kind in ("hang", "timeout") or cause.secondary):
            return
        progress = self._progress
        has_stood_still = not cause.secondary or (progress.visible and progress.quiet_s > _STALLED_S)
        if has_stood_still:
            await progress.inspect(0.5, peer_failed=cause.kind != "hang")
        stall = progress.stall(failed=self._local.failed)
        self._me.report(events.StallChanged(await self._with_stacks(stall) if has_stood_still else stall))

    async def _fail_deadlocked_exits(self) -> None:
        """Make a rank give up that has raised, and is now stuck in destroy_process_group while others wait for it.

        NCCL's destroy_process_group waits for the node's other ranks, so a `finally` can hide an error for ever.
        """
        progress = self._progress
        if progress.quiet_s > _STALLED_S and progress.failing_ranks():
            await progress.keep_inspecting()
            for rank in filter(progress.is_awaited, progress.failing_ranks()):
                await rank.ask(0.5, Question(give_up=True))

    def _name_stragglers(self) -> None:
        ranks, now, after_s = self._local.ranks, self._context.clock.now(), self._context.settings.deadlines.proof_s
        finished = [rank.spec.rank for rank in ranks if rank.status == 0]
        running = [rank.spec.rank for rank in ranks if rank.status is None]
        self._first_finished_at = min(self._first_finished_at, now if finished else float("inf"))
        if running and now - self._first_finished_at > after_s and not self._has_named_stragglers:
            self._has_named_stragglers = True
            self._context.reporter.say(
                f"{rank_ranges(running)} still running, {after_s:g} s after {rank_ranges(finished)} finished"
            )

    def _warn_if_blind(self) -> None:
        say = self._context.reporter.say_once
        for pulse in self._progress.pulses:
            if pulse.blind:
                fallback = "hangs are told from what remains, and from ftrun.worker.heartbeat()"
                say(f"this torch does not show {pulse.blind}; {fallback}")
        if self._progress.blank():
            advice = "if the script has none, call ftrun.worker.heartbeat() each step"
            say(f"--hang-timeout sees no collectives on this node to go by; {advice}")

    async def _report_stall(self) -> None:
        """Tell the leader that this node's ranks stand still, unless that is harmless so far or no news."""
        progress = self._progress
        if not progress.overdue():
            await progress.keep_inspecting()
        stall, reported = progress.stall(), self._me.member.stall

        # A short pause in which every rank just computes, as in an evaluation, is not worth a report.
        has_rank_not_running = any(rank.condition != "running" for rank in stall.ranks)
        has_rank_waiting = any(position.waiting_in for rank in stall.ranks for position in rank.positions)
        if not (has_rank_not_running or has_rank_waiting or stall.long or stall.overdue):
            return

        # Stacks are due once the pause is unusually long for this job. After --hang-timeout they are not, since the
        # generation is about to end, and `conclude` takes them then.
        stacks_after_s = max(self._context.settings.deadlines.proof_s, 2 * progress.longest_pause_s)
        needs_stacks = progress.quiet_s >= stacks_after_s and not stall.overdue
        # The leader already has this same stall, with stacks if those are due.
        if reported and _essence(reported) == _essence(stall) and (reported.stacks or not needs_stacks):
            return
        if needs_stacks:
            stall = await self._with_stacks(stall)

        # Taking the stacks takes time. If a rank has moved since, the stall is over.
        has_moved_meanwhile = progress.quiet_s < stall.quiet_s and self._me.member.stage != "finished"
        if not has_moved_meanwhile:
            self._me.report(events.StallChanged(stall))

    async def _with_stacks(self, stall: Stall) -> Stall:
        return await with_stacks(stall, self._local.ranks, self._stacks, self._context.logs)

    def _journal(self, is_last: bool) -> None:
        progress, record, generation = self._progress, self._context.reporter.record, self._generation
        firsts = [pulse.first_step_at for pulse in progress.pulses if pulse.first_step_at]
        if not self._has_stepped and firsts and (is_last or len(firsts) == len(self._local.ranks)):
            self._has_stepped = True
            record(journal.FirstStep(generation=generation, step_at=max(firsts)))
        if self._stopwatch and (self._has_stepped or is_last):
            if firsts:
                self._stopwatch.lap("start", max(pulse.joined_at or min(firsts) for pulse in progress.pulses))
                self._stopwatch.lap("first_step", max(firsts))
            record(self._stopwatch.as_event(generation))
            self._stopwatch = None
        if is_last or time.monotonic() >= self._journal_due_at:
            self._journal_due_at = time.monotonic() + JOURNAL_EVERY_S
            record(
                journal.Progressed(
                    generation=generation, moved_at=progress.moved_at_wall, step=progress.step, spent=progress.spent
                )
            )


def _essence(stall: Stall) -> Stall:
    """The stall without its duration and its stacks, for telling whether it has changed."""
    return replace(stall, quiet_s=0.0, stacks=(), ranks=tuple(replace(state, stack=None) for state in stall.ranks))
