"""What the agent's decisions mean on a real machine. It owns all that outlives a generation."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ftrun.agent.checkpoints.listing import ListingKeeper
from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.checkpoints.snapshots import Snapshots
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.generation import Generation, NodeServices
from ftrun.agent.generation.rehearsal import Rehearsal
from ftrun.agent.health import NodeHealth
from ftrun.agent.launch_checks import LaunchChecks
from ftrun.agent.node_check import NodeCheck
from ftrun.agent.rank_store import RankStoreHost
from ftrun.agent.reruns.guard import RerunGuard
from ftrun.agent.self_check import SelfCheck
from ftrun.agent.standbys import Standbys
from ftrun.agent.stopwatch import Stopwatch
from ftrun.errors import EXIT_MACHINES_FAILED, FtrunError, MachineError
from ftrun.journal.control_files import TimeSpent
from ftrun.node.processes import error_files
from ftrun.node.processes.identity import known_dead
from ftrun.node.processes.teardown import RankStopper, StopMode
from ftrun.outcome import LastSave
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.actions import TakePart
from ftrun.rendezvous.protocol.inputs import Observations, View
from ftrun.rendezvous.protocol.records import Cause, Plan, Seat, Settlement, line

T = TypeVar("T")
_PLANNED = ("signal", "drain", "grow")

_AUTOSAVES_SERIES = -1  # no series of a script's saves has this number


class LocalNode:
    """Carries out the loop's actions on this machine. It is the real `loop.Node`; the simulator has another."""

    def __init__(self, context: AgentContext, rank_store: RankStoreHost) -> None:
        self._rank_store = rank_store
        self._context, self._me, settings = context, context.me, context.settings
        self._health = NodeHealth(settings, context.children, context.reporter)
        self._self_check, self._node_check = SelfCheck(context, self._health), NodeCheck(context)
        self._checks = LaunchChecks(context.reporter)
        self._standbys = Standbys(settings, context.children, context.reporter)
        self._reruns = RerunGuard(context, self._standbys.dismiss_all)
        self._saves = Saves(settings, context.reporter)
        self._snapshots = Snapshots(settings, context.reporter, self._saves.claim)
        self._listing = ListingKeeper(context, self._saves)
        self._stopper = RankStopper(
            context.children,
            settings.checkpoint_dir,
            settings.shutdown_timeout_s,
            settings.deadlines.kill_s,
            context.reporter.say,
            lambda: context.delivery.holds_ranks_up,
        )
        self._generation: Generation | None = None  # the last one here, which may have ended
        self._roster = ""  # its
        self._stopwatch: Stopwatch | None = None  # of the recovery that is under way
        self._rehearsal = Rehearsal()
        self._stop: StopMode | None = None  # once a signal has told this node to stop

    @property
    def _running(self) -> Generation | None:
        return self._generation if self._generation and self._generation.is_running else None

    async def open(self) -> None:
        """Prepare the node before it joins. Raises FtrunError for anything that would keep every rank from starting."""
        self._rank_store.open()
        await self._saves.open()
        await self._reruns.open()
        await self._health.open()
        await self._self_check.open()

    def connected(self) -> None:
        me = self._me.member
        if me.config.max_nodes > 1 and (peer := self._snapshots.offer_copies(me.id, me.address)):
            self._me.report(events.CopiesOffered(peer))

    def observe(self, view: View) -> Observations:
        observed, plan = Observations(), view.remembered
        if self._running and plan and self._me.member.stage != "clearing":
            observed = self._running.observe(plan, view.hopeless)
        # The leader sees no seated member at all. If one of them ran on this machine, we can tell whether it is dead.
        if view.roster and view.members is not None and view.members.keys().isdisjoint(view.roster):
            observed = dataclasses.replace(observed, known_dead=frozenset(filter(known_dead, view.roster)))
        return observed

    def tend(self, plan: Plan) -> None:
        me = self._me.member
        is_outdated = me.snapshots and me.snapshots_roster not in ("", plan.roster)
        if is_outdated or (me.copies_of and plan.roster != self._roster):  # the job has gone on with other nodes
            self._snapshots.release()
            self._me.report(events.CopiesHeld(""))
            self._me.report(events.SnapshotsHeld((), me.snapshots_roster))
        self._self_check.tend(plan, lambda: self.last_progress()[0])
        if me.stage != "ready":
            return
        self._listing.refresh_if_due(plan)
        if plan.phase == "running":
            self._standbys.stand_by(plan)
        elif plan.phase == "stopping" and self._stopwatch:
            self._stopwatch.still_waiting_for_nodes()

    def await_answer(self, plan: Plan) -> None:
        if plan.generation >= 0:  # a replacement can use the wait for the lost node
            self._standbys.stand_by(plan)

    def last_progress(self) -> tuple[float | None, int | None]:
        """When this node's ranks last made progress, and at which step."""
        return self._running.last_progress() if self._running else (None, None)

    def last_save(self) -> LastSave | None:
        """How far the job has come on disk.

        It is None if the script started over, as its saves are then no progress.
        """
        plan = self._context.current_plan()
        if plan and plan.resumed == "no":
            return None
        scripts, step = self._saves.last_save, self._snapshots.own_loops_step
        if step is None:
            return scripts
        # A loop's autosaves lie apart from the script's own saves, and show progress between two of those.
        if scripts and scripts.position:
            return LastSave(scripts.series, (*scripts.position, step))
        return LastSave(_AUTOSAVES_SERIES, (step,))

    def time_spent(self) -> TimeSpent:
        return self._generation.time_spent() if self._generation else TimeSpent()

    async def launch(self, plan: Plan, seat: Seat) -> None:
        self._lap("rendezvous")
        self._roster = plan.roster
        self._checks.shared_memory()
        await self._checks.master_addr(plan.master_addr)
        self._saves.begin(plan, is_first_node=seat.group_rank == 0)
        services = NodeServices(
            self._health,
            self._rank_store,
            self._reruns,
            self._saves,
            self._snapshots,
            self._standbys,
            self._stopper,
            self._rehearsal,
        )
        generation = Generation(self._context, services, plan, seat, self._stopwatch)
        specs = await generation.prepare()
        for_store = await self._rank_store.begin(plan, seat)
        generation.start([dataclasses.replace(spec, env={**spec.env, **for_store}) for spec in specs])
        self._generation, self._stopwatch = generation, None

    async def tear_down(self, cause: Cause | None) -> None:
        """End any ranks, check the node, list its checkpoints, and report Ready.

        Ready must come last, because it tells the leader that no rank is left and that the listing is current.
        """
        if self._running and cause:
            self._stopwatch = Stopwatch(self._running.time_of(cause))
        self._lap("detect")
        fault = await self._running.end(cause, self._stop) if self._running else None
        self._rank_store.end()
        self._lap("teardown")
        fault = fault or await self._await_gpus()
        self._lap("gpu_release")
        self._leave_for(fault or await self._unless_leaving(self._health.health_check()))
        await self._unless_leaving(self._examine())
        kind = cause.kind if cause else None
        await self._report_snapshots()
        if kind in (*_PLANNED, "node_unfit") or self._me.member.departure:  # the seats are about to change
            await self._persist(planned=kind in _PLANNED)
        await self._reruns.look(is_thorough=not self._stop)
        if not self._stop:
            await self._listing.after_teardown()
        self._me.report(events.Ready(self._rank_store.reserve_port()))

    async def quarantine(self, order: Settlement) -> None:
        await self._saves.settle(order)
        await self._listing.report()

    async def persist_snapshots(self, order: Settlement) -> None:
        await self._report_snapshots()
        await self._persist(planned=False, with_copies=self._snapshots.copies_of in order.absent)
        await self.quarantine(order)  # moves nothing, and notes the order as done

    async def take_part(self, action: TakePart) -> None:
        if trial := await self._unless_leaving(self._node_check.take_part(action)):
            self._leave_for(await self._await_gpus())
            self._me.report(events.Tried(trial))
        else:
            self._node_check.close()

    async def finish(self, verdict: Plan | None) -> None:
        """Wind up before the agent exits: end the ranks, write the snapshots to disk, and give up the folders.

        Raises FtrunError if the job seemed to succeed, but a save was cut short or never reached the disk.
        """
        self._standbys.close()
        self._node_check.close()
        # `has_regrouped` says that the ranks are gone on every node, so torn saves can safely be undone. A leader that
        # gives up has waited for that. It has not waited if the job was stopped, or if the script started over instead
        # of resuming (`resumed == "no"`).
        has_regrouped = (
            verdict is not None and verdict.phase == "failed" and verdict.resumed != "no" and not self._running
        )
        if verdict and verdict.phase == "failed" and verdict.resumed == "no":
            self._stopper.hurry()  # a script that has started over must not get to save on its way out
        if self._running and (fault := await self._running.end(None, self._stop)):
            self._context.reporter.say(fault)
        self._rank_store.close()
        await self._report_snapshots()
        succeeded, plan = verdict is not None and verdict.phase == "succeeded", self._context.current_plan()
        if succeeded:
            await self._snapshots.succeeded()
        has_lost_a_node = bool(
            plan and (plan.lost_any or plan.silent or (plan.cause and plan.cause.kind == "node_lost"))
        )
        # After a signal there is little time, so each node writes only its own snapshots. After a lost node or any
        # other end, this may be the last node left, so it also writes the copies that it holds for its neighbour.
        may_be_last = has_lost_a_node or self._stop is None
        await self._persist(planned=self._stop is not None, with_copies=may_be_last and not succeeded)
        last_saves = await self._saves.conclude(succeeded)
        await self._saves.end(plan, are_all_ranks_gone=plan is not None and (plan.nodes == 1 or has_regrouped))
        await self._snapshots.remove_own_folders()
        if self._health.broken_gpu:
            await self._self_check.remember(self._health.broken_gpu)
        if succeeded and self._generation:
            self._generation.conclude_rehearsal(last_saves)
        if succeeded and self._stopper.cut_short:
            problem = f"the script ended before {self._stopper.cut_short} was written, and that is incomplete"
            raise FtrunError(f"{problem}; have the script wait for it, or raise --shutdown-timeout")
        if succeeded and self._snapshots.failure:
            raise MachineError(f"the Checkpointer could not commit any checkpoint: {self._snapshots.failure}")
        if verdict and verdict.phase == "failed":
            await self._write_own_error_file(verdict)

    def stop(self, number: int, delivered: bool, at_once: bool) -> None:
        """Note the signal with which the ranks are to be ended. The protocol decides when that happens."""
        self._stop = self._stop or StopMode(number, graceful=True, delivered=delivered)
        if at_once:
            self._stopper.hurry()

    def is_unhandled(self, number: int) -> bool:
        return self._running is not None and not self._running.has_handler(number)

    def pass_on(self, number: int, delivered: bool) -> None:
        if self._running and (number == signal.SIGWINCH or not delivered):
            self._running.pass_on(number)
        elif not self._running and number != signal.SIGWINCH:
            self._context.reporter.say(f"got {signal.Signals(number).name} while no rank runs here; nobody is told")

    def _lap(self, stage: str) -> None:
        if self._stopwatch:
            self._stopwatch.lap(stage)

    def _is_leaving(self) -> bool:
        plan = self._context.current_plan()
        return self._me.member.departure is not None or bool(plan and plan.over)

    async def _unless_leaving(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Run `work`, but cancel it and return None as soon as this node is leaving or the job is over."""
        if self._is_leaving():
            work.close()
            return None
        task = asyncio.create_task(work)
        while not task.done() and not self._is_leaving():
            await asyncio.wait([task], timeout=0.1)
        return None if task.cancel() else task.result()

    async def _await_gpus(self) -> str | None:
        return await self._health.await_gpus(self._me.member.node, self._context.clock.now, self._is_leaving)

    def _leave_for(self, fault: str | None) -> None:
        if fault:
            self._me.report(events.Leaving("node_unfit", line(fault), EXIT_MACHINES_FAILED))

    async def _examine(self) -> None:
        await self._node_check.prepare()
        await self._self_check.look()

    async def _report_snapshots(self) -> None:
        snapshots = self._snapshots
        await snapshots.end()
        are_late = self._generation is not None and self._snapshots.all_taken_after(self._generation.ended_at)
        roster = self._me.member.snapshots_roster
        self._me.report(events.SnapshotsHeld(snapshots.steps(), roster, are_late, snapshots.are_autosaves))
        self._me.report(events.CopiesHeld(snapshots.copies_of))

    async def _persist(self, planned: bool, with_copies: bool = False) -> None:
        await self._snapshots.persist(lambda: self._stopper.is_hurried, planned, with_copies)
        self._me.report(events.CopiesHeld(self._snapshots.copies_of))
        me = self._me.member  # the steps stay, as the policy counts them as progress
        self._me.report(events.SnapshotsHeld(me.snapshots, "", me.late_snapshot))

    async def _write_own_error_file(self, verdict: Plan) -> None:
        """Write the job's failure to the agent's own TORCHELASTIC_ERROR_FILE, as torchrun does."""
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            cause = verdict.cause or Cause(kind="setup", summary=verdict.note, at=time.time())
            fields = cause.exception or cause.summary, cause.detail, cause.at, cause.status or 1
            with suppress(OSError):
                await self._context.logs.call(lambda: error_files.write(Path(path), *fields), 5)
