"""Watching a generation while it runs: its progress, its GPUs and its checkpoints."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ftrun.agent.generation.diagnosis import with_stacks
from ftrun.agent.generation.local_ranks import AgentContext, LocalRanks
from ftrun.agent.generation.progress import PROOF_S, Progress
from ftrun.agent.generation.resume_watch import ResumeWatch
from ftrun.agent.generation.stopwatch import Stopwatch
from ftrun.agent.health import NodeHealth
from ftrun.agent.saves import Saves
from ftrun.checkpoint.follow import Activity
from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.node.processes.stacks import StackReader
from ftrun.node.processes.writers import bytes_written
from ftrun.rendezvous.protocol.inputs import Observations
from ftrun.rendezvous.protocol.records import Cause, Checkpoint, Plan, Request, Stall

JOURNAL_EVERY_S = 300.0
_GPUS_EVERY_S = 2.0
_LEDGER_EVERY_S = 30.0
_COPY_FOUND_AFTER_S = 10.0  # unless the script has read it sooner


class GenerationMonitor:
    def __init__(
        self,
        around: AgentContext,
        world: LocalRanks,
        progress: Progress,
        health: NodeHealth,
        saves: Saves,
        resume: ResumeWatch,
        plan: Plan,
        rehearses: bool,
    ) -> None:
        self.resume, self._rehearses = resume, rehearses and plan.rehearsed is None
        self._ledger_due = 0.0
        self._has_copied_found = False
        self._around, self._world, self._health, self._saves = around, world, health, saves
        self.progress, self._plan = progress, plan
        self._began_at = time.time()
        self._stacks = StackReader(around.children)
        self._request: Request | None = None
        self._at_request: tuple[Checkpoint | None, float] | None = None  # the newest, and the work unsaved, back then
        self._stepped = False
        self.stopwatch: Stopwatch | None = None  # of the recovery that this generation ends
        self._journal_due = 0.0
        progress.has_saved = plan.checkpoint is not None and plan.generation > 0
        watches = [(self._watch_progress, 0.25), (self._watch_gpus, _GPUS_EVERY_S), (self._watch_saves, 0.5)]
        self._tasks = [asyncio.create_task(self._every(*watch)) for watch in watches]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._journal_progress(force=True)

    def observe(self, plan: Plan | None, silence_s: float) -> Observations:
        request = plan.request if plan and plan.request and plan.request.after_checkpoint else None
        if request != self._request:
            self._request, self._at_request = request, None
        newest, unsaved_s = self._at_request or (None, float("inf"))
        failing = bool(self._world.failures) or (plan is not None and plan.phase == "stopping")
        return Observations(
            world_advancing=bool(plan and plan.silent) and self.progress.world_advancing(silence_s),
            rank_leaving=failing and any(rank.leaving for rank in self._world.ranks),
            saved_since_request=bool(self._at_request and self._saves.newest != newest),
            unsaved_work_s=unsaved_s,
        )

    async def diagnose(self, cause: Cause, stacks: bool) -> Stall:
        if stacks:
            await self.progress.inspect(0.5, peer_failed=cause.kind != "hang")
        stall = self.progress.stall(failed=list(self._world.failures))
        return await with_stacks(stall, self._world.ranks, self._stacks, self._around.logs) if stacks else stall

    async def _every(self, watch: Callable[[], Awaitable[None]], period_s: float) -> None:
        while True:
            await asyncio.sleep(period_s)
            try:
                await watch()
            except Exception as error:  # a fault in watching the job must not end it
                self._around.reporter.say_once(f"internal error in {watch.__name__}, please report it: {error!r}")

    async def _watch_progress(self) -> None:
        me, progress = self._around.me, self.progress
        self._journal_progress(force=False)
        self.resume.check()
        me.update(waiting_percent=progress.waiting_percent)
        for pulse in progress.pulses:
            if pulse.blind:
                fallback = "hangs are told from what remains, and from ftrun.worker.heartbeat()"
                self._around.reporter.say_once(f"this torch does not show {pulse.blind}; {fallback}")
        if progress.blank():
            self._around.reporter.say_once(
                "--hang-timeout sees no collectives on this node to go by; "
                "if the script has none, call ftrun.worker.heartbeat() each step"
            )
        if me.member.stage == "finished" or progress.overdue() or progress.blank() or progress.suspicious():
            await self._publish_stall()
        else:
            me.update(stall=None)

    async def _publish_stall(self) -> None:
        me, progress = self._around.me, self.progress
        if not progress.overdue() and any(pulse.pending for pulse in progress.pulses):
            await progress.inspect(0.5)
        stall, shown = progress.stall(), me.member.stall
        notable = any(
            state.condition != "running" or any(p.waiting_in for p in state.positions) for state in stall.ranks
        )
        if not (notable or stall.long or stall.overdue):
            return
        unusual = progress.quiet_s >= max(PROOF_S, 2 * progress.longest_pause_s) and not stall.overdue
        if shown and _essence(shown) == _essence(stall) and (shown.stacks or not unusual):
            return
        if unusual:
            stall = await with_stacks(stall, self._world.ranks, self._stacks, self._around.logs)
        if progress.quiet_s >= stall.quiet_s or me.member.stage == "finished":  # they may have moved on meanwhile
            me.update(stall=stall)

    def _journal_progress(self, force: bool) -> None:
        pulses, record, generation = self.progress.pulses, self._around.reporter.record, self._plan.generation
        firsts = [pulse.first_step_at for pulse in pulses if pulse.first_step_at]
        if not self._stepped and firsts and (force or len(firsts) == len(self._world.ranks)):
            self._stepped = True
            record("first_step", generation=generation, step_at=max(firsts))
        if self.stopwatch and (self._stepped or force):
            if firsts:
                self.stopwatch.lap("start", max(pulse.joined_at or min(firsts) for pulse in pulses))
                self.stopwatch.lap("first_step", max(firsts))
            record("recovery", generation=generation, failed_at=self.stopwatch.failed_at, **self.stopwatch.seconds())
            self.stopwatch = None
        if force or time.monotonic() >= self._journal_due:
            self._journal_due = time.monotonic() + JOURNAL_EVERY_S
            record("progress", generation=generation, moved_at=self.progress.moved_at_wall, step=self.progress.step)

    async def _watch_gpus(self) -> None:
        await self._health.note_users(self._around.children.job_pids(), 10)
        if fault := await self._health.gpu_fault():
            self._around.me.depart("node_unfit", fault, EXIT_MACHINES_FAILED)

    def activity(self) -> Activity:
        running = [rank.child.pid for rank in self._world.ranks if rank.status is None]
        pids = running if self.resume.has_hook else self._around.children.job_pids()
        return Activity(self.resume.steps, bytes_written([os.getpid(), *pids]))

    async def _watch_saves(self) -> None:
        saves, request, me, resume = self._saves, self._request, self._around.me, self.resume
        if not saves.folders.followers:
            return
        is_first_node = me.member.seat is not None and me.member.seat.group_rank == 0
        has_waited = resume.has_read or time.time() - self._began_at > _COPY_FOUND_AFTER_S
        if is_first_node and saves.main and has_waited and not (resume.has_hook or self._has_copied_found):
            self._has_copied_found = True
            resume.stop_watching_reads()
            await saves.copy_found()
        for save in await saves.follow(self.activity(), is_first_node, at_once=request is not None):
            resume.judge(save)
            if self._rehearses:
                self._rehearses = False
                self._world.rehearse(save.name)
        if saves.ledger and saves.ledger != me.member.ledger and time.monotonic() >= self._ledger_due:
            self._ledger_due = time.monotonic() + _LEDGER_EVERY_S
            me.update(ledger=saves.ledger)
        self.progress.has_saved |= saves.newest != self._plan.checkpoint
        if request and request == self._request and self._at_request is None:
            self._at_request = saves.newest, time.time() - max([self._began_at, *saves.saved_at.values()])


def _essence(stall: Stall) -> Stall:
    return replace(stall, quiet_s=0.0, stacks=(), ranks=tuple(replace(state, stack=None) for state in stall.ranks))
