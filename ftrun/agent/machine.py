"""What the agent's decisions mean on a real machine: launch, clear, settle, finish."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import re
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftrun.agent.generation.local_ranks import AgentContext, LocalRanks
from ftrun.agent.generation.monitor import GenerationMonitor
from ftrun.agent.generation.progress import AUTO_MARGIN, Progress
from ftrun.agent.generation.rank_specs import Generation
from ftrun.agent.generation.resume_watch import ResumeWatch
from ftrun.agent.generation.stopwatch import Stopwatch
from ftrun.agent.health import NodeHealth
from ftrun.agent.own_member import OwnMember
from ftrun.agent.reporting.reporter import Reporter
from ftrun.agent.saves import Saves
from ftrun.agent.snapshots import Snapshots
from ftrun.agent.standbys import Standbys
from ftrun.checkpoint.follow import Activity, Completed
from ftrun.errors import EXIT_MACHINES_FAILED, MachineError, UsageError
from ftrun.node.offloop import OffLoop
from ftrun.node.ports import PortReservation
from ftrun.node.processes import error_files, tree
from ftrun.node.processes.children import Children
from ftrun.node.processes.teardown import StopMode, Teardown
from ftrun.node.processes.writers import bytes_written
from ftrun.rendezvous.protocol.inputs import Observations
from ftrun.rendezvous.protocol.records import SCRIPT_FAULTS, Cause, Listing, Plan, Seat, Settlement, line
from ftrun.settings import STDERR, STDOUT, Settings

_RELIST_EVERY_S, _SPARE_RELIST_EVERY_S = 0.25, 5.0
_NO_SPACE = re.compile("No space left|quota exceeded|file write failed|unexpected pos")
_STALLED_S = 3.0  # a failure after so long a standstill may be a timeout in disguise


class Machine:
    _me: OwnMember

    def __init__(self, settings: Settings, children: Children, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._children = children
        self._logs = OffLoop("the log folder")
        self._health = NodeHealth(settings, self._children, reporter)
        self._teardown = Teardown(self._children, settings.checkpoint_dir, settings.shutdown_timeout_s, reporter.say)
        self._standbys = Standbys(settings, self._children, reporter)
        self._saves = Saves(settings, reporter)
        self._snapshots = Snapshots(settings.checkpoint_dir, reporter, self._saves.claim, self._restored)
        self._resume: ResumeWatch | None = None  # of the last generation here
        self._folder: Path | None = None
        self._port: PortReservation | None = None
        self._running: tuple[LocalRanks, GenerationMonitor] | None = None
        self._launched_at = 0.0
        self._failed_at = float("inf")
        self._stopwatch: Stopwatch | None = None
        self._stop: StopMode | None = None
        self._plan: Plan | None = None
        self._relisting: asyncio.Task[None] | None = None
        self._relist_at = 0.0
        self.stop_is_coming: Callable[[], bool] = lambda: False

    def _restored(self, name: str) -> None:
        if self._resume:
            self._resume.restored(name)

    def _activity(self) -> Activity:
        """While no rank runs."""
        return Activity(self._resume.steps if self._resume else 0, bytes_written([os.getpid()]))

    def attach(self, me: OwnMember) -> None:
        self._me = me

    async def open(self, log_folder: Path | None) -> None:
        settings, self._folder = self._settings, log_folder
        await self._saves.check_resume_from()
        if port := settings.rendezvous.master_port:
            try:
                PortReservation(settings.rendezvous.local_addr or "", port).release()
            except OSError as error:
                option = settings.rendezvous.endpoint_option
                raise UsageError(f"port {port} ({option}) cannot be used: {error.strerror}; choose another") from None
        await self._health.open()

    def observe(self, plan: Plan | None) -> Observations:
        self._plan = plan
        self._keep_listing_fresh(plan)
        me = self._me.member
        if me.snapshots and plan and me.snapshots_roster not in ("", plan.roster):
            self._snapshots.release()  # the job has gone on with other nodes
            self._me.update(snapshots=())
        if plan and plan.phase == "running" and me.stage == "ready" and not self._running:
            self._standbys.stand_by(plan)
        if self._running and self._me.member.stage != "clearing":
            observations = self._running[1].observe(plan, self._settings.rendezvous.node_timeout_s / 2)
            in_memory = plan and plan.request and self._snapshots.steps()
            return dataclasses.replace(observations, saved_since_request=True) if in_memory else observations
        return Observations()

    def last_progress(self) -> tuple[float | None, int | None]:
        """When, and at which step."""
        running = self._running
        return (running[1].progress.moved_at_wall, running[1].progress.step) if running else (None, None)

    async def launch(self, plan: Plan, seat: Seat) -> None:
        settings, me, reporter, saves = self._settings, self._me, self._reporter, self._saves
        self._lap("rendezvous")
        for_snapshots = await self._snapshots.begin(plan, seat)
        me.update(snapshots=(), snapshots_roster=plan.roster)
        await saves.begin(plan, Activity(0, bytes_written([os.getpid()])))
        resume = self._resume = ResumeWatch(plan, saves, me, reporter, lambda: self._plan or plan)
        resume_from = saves.main.folder.resume_path(plan.checkpoint.name) if saves.main and plan.checkpoint else None
        consoles = {STDOUT: reporter.stdout, STDERR: reporter.stderr}
        specs = Generation(settings, plan, seat, resume_from, await self._attempt_folder(plan), consoles).specs()
        around = AgentContext(
            me,
            reporter,
            self._children,
            self._logs,
            self._health.gpu_label,
            self.stop_is_coming,
            resume.is_in_checkpoint,
            record_errors=settings.command.kind == "run_path",
        )
        if self._port:
            self._port.release()
        world = LocalRanks(around)
        world.start([dataclasses.replace(spec, env={**spec.env, **for_snapshots}) for spec in specs], self._standbys)
        resume.attach(world.ranks)
        self._standbys.follow(world.ranks, plan.generation)
        progress = Progress(world.ranks, plan.world_size, me.now, settings.hang_timeout_s, plan.budget.longest_pause_s)
        self._running = (
            world,
            GenerationMonitor(around, world, progress, self._health, saves, resume, plan, settings.rehearse),
        )
        self._running[1].stopwatch, self._stopwatch = self._stopwatch, None
        self._launched_at = me.now()
        pids = [rank.child.pid for rank in world.ranks]
        reporter.record(
            "launched", generation=plan.generation, seat=seat, pids=pids, resumes_work_of=self._saved_at(plan)
        )

    def _saved_at(self, plan: Plan) -> float | None:
        if plan.snapshot is not None:
            return self._snapshots.taken_at(plan.snapshot)
        return self._saves.saved_at.get(plan.checkpoint.name) if plan.checkpoint else None

    async def _attempt_folder(self, plan: Plan) -> Path | None:
        if self._folder is None:
            return None
        folder = self._folder / f"attempt_{plan.generation}"

        def make() -> None:
            for local_rank in range(self._settings.nproc):
                (folder / str(local_rank)).mkdir(parents=True, exist_ok=True)

        try:
            await self._logs.call(make, 5)
        except OSError as error:
            self._reporter.say_once(f"cannot make log folders under {self._folder}: {error.strerror or error}")
            return None
        return folder

    async def clear(self, cause: Cause | None) -> None:
        me = self._me
        if self._running and cause:
            # Nothing tells when a hang began or a node died, but the last progress comes close.
            unseen = cause.kind in ("hang", "timeout", "node_lost")
            failed_at = self._running[1].progress.moved_at_wall if unseen else cause.at
            self._stopwatch = Stopwatch(min(failed_at or float("inf"), time.time()))
        self._lap("detect")
        fault = await self._end_ranks(cause)
        self._lap("teardown")
        fault = fault or await self._health.await_gpus(me.member.node, me.now, self._leaving)
        self._lap("gpu_release")
        if not (fault or self._leaving()):
            fault = await self._unless_stopped(self._health.health_check())
        if fault:
            me.depart("node_unfit", line(fault), EXIT_MACHINES_FAILED)
        resizing = cause is not None and cause.kind in ("signal", "node_unfit", "drain", "grow")
        planned = cause is not None and cause.kind in ("signal", "drain", "grow")
        await self._account_for_snapshots(resizing or me.member.departure is not None, planned)
        if not self._stop:
            self._saves.forget_settlements()
            await self._look()
        self._relist_at = time.monotonic() + _RELIST_EVERY_S
        me.update(stage="ready", port=self._reserve_port())

    async def _look(self) -> None:
        if self._plan:
            listing = await self._saves.look(self._plan, self._activity())
            self._me.update(listing=listing, ledger=self._saves.ledger)

    def _lap(self, stage: str) -> None:
        if self._stopwatch:
            self._stopwatch.lap(stage)

    async def _account_for_snapshots(self, persist: bool, planned: bool = False) -> None:
        snapshots = self._snapshots
        snapshots.end()
        self._me.update(snapshots=snapshots.steps(), late_snapshot=snapshots.all_taken_after(self._failed_at))
        if persist:
            await snapshots.persist(lambda: self._teardown.hurry, planned)
            self._me.update(snapshots_roster="")

    def _leaving(self) -> bool:
        return self._me.member.departure is not None or bool(self._plan and self._plan.over)

    async def _unless_stopped(self, check: Coroutine[Any, Any, str | None]) -> str | None:
        task = asyncio.create_task(check)
        while not task.done() and not self._leaving():
            await asyncio.wait([task], timeout=0.1)
        return None if task.cancel() else task.result()

    async def _end_ranks(self, cause: Cause | None) -> str | None:
        """Returns what is wrong with this node, if something would not die."""
        if self._running is None:
            return None
        (world, monitor), me = self._running, self._me
        self._failed_at = time.time()
        if cause or not (self._plan and self._plan.phase == "succeeded"):
            self._saves.failed(is_for_space=bool(cause and _NO_SPACE.search(cause.summary + cause.detail)))
        monitor.close()
        self._standbys.pause()
        progress = monitor.progress
        longest_pause_s = progress.longest_pause_s
        if cause and cause.kind == "hang" and self._settings.hang_timeout_s == "auto":
            # It may have been a pause longer than any so far, so the next one gets twice the time.
            longest_pause_s = max(longest_pause_s, 2 * progress.quiet_s / AUTO_MARGIN)
        me.update(ran_s=me.now() - self._launched_at, longest_pause_s=longest_pause_s)
        if cause and (cause.kind in ("hang", "timeout") or cause.secondary):
            stalled = not cause.secondary or (progress.visible and progress.quiet_s > _STALLED_S)
            me.update(stall=await monitor.diagnose(cause, stacks=stalled))
        await self._health.note_users(self._children.job_pids(), 0.05)
        world.begin_teardown()
        failed = cause is not None and (cause.kind in (*SCRIPT_FAULTS, "node_lost", "node_unfit") or cause.rehearsal)
        survivors = await self._teardown.run(world.ranks, self._stop or StopMode(graceful=not failed))
        await world.conclude()
        monitor.resume.close()
        self._running = None
        return f"{tree.describe(survivors)} cannot be killed" if survivors else None

    def _reserve_port(self) -> int:
        if port := self._settings.rendezvous.master_port:
            return port
        if self._port:
            self._port.release()
        self._port = PortReservation(self._me.member.address)
        return self._port.port

    async def settle(self, order: Settlement) -> None:
        if order.persist:
            await self._account_for_snapshots(persist=True)
        await self._saves.settle(order)
        await self._look()

    def _keep_listing_fresh(self, plan: Plan | None) -> None:
        """A peer may finish a save after we looked, and a file system may show it late."""
        saves, me = self._saves, self._me
        if plan is None or not (plan.follows_saves or saves.main) or me.member.stage != "ready":
            return
        known = me.member.listing or Listing()
        has_news = plan.ledger is not None and known.ledger_serial < plan.ledger.serial and not known.error
        if time.monotonic() < self._relist_at and not has_news:
            return

        async def relist() -> None:
            before = me.member.listing
            listing = await saves.look(plan, self._activity(), fresh=has_news or bool(plan.waiting))
            if me.member.stage == "ready" and me.member.listing is before:
                me.update(listing=listing)

        if self._relisting is None or self._relisting.done():
            self._relist_at = time.monotonic() + (_SPARE_RELIST_EVERY_S if plan.phase == "running" else _RELIST_EVERY_S)
            self._relisting = asyncio.create_task(relist())

    async def finish(self, verdict: Plan | None) -> None:
        self._standbys.close()
        # A script that has started over must not get to save on its way out.
        self._teardown.hurry |= bool(verdict and verdict.phase == "failed" and verdict.resumed == "no")
        if fault := await self._end_ranks(None):
            self._reporter.say(fault)
        await self._account_for_snapshots(persist=True, planned=self._stop is not None)
        succeeded = verdict is not None and verdict.phase == "succeeded"
        last_saves = await self._saves.end(self._activity(), succeeded)
        if self._resume and succeeded:
            self._conclude_rehearsal(self._resume, last_saves, verdict)
        if self._snapshots.failure and succeeded:
            raise MachineError(f"the Checkpointer could not commit any checkpoint: {self._snapshots.failure}")
        own_file, cause = os.environ.get("TORCHELASTIC_ERROR_FILE"), verdict.cause if verdict else None
        if own_file and verdict and verdict.phase == "failed":
            cause = cause or Cause(kind="setup", summary=verdict.note, at=time.time())
            message = cause.summary.partition(" failed: ")[2] or cause.summary
            fields = message, cause.detail, cause.at, cause.status or 1
            with suppress(OSError):
                await self._logs.call(lambda: error_files.write(Path(own_file), *fields), 5)

    def _conclude_rehearsal(self, resume: ResumeWatch, last_saves: list[Completed], verdict: Plan | None) -> None:
        for save in last_saves:
            resume.judge(save)
        seat = self._me.member.seat
        if self._settings.rehearse and seat and seat.group_rank == 0:
            resume.conclude()
            if verdict and verdict.rehearsed is None:
                self._reporter.say("nothing was rehearsed: the job ended before training had moved on from a save")

    def stop(self, number: int, delivered: bool, at_once: bool) -> None:
        self._stop = self._stop or StopMode(number, graceful=True, delivered=delivered)
        self._teardown.hurry |= at_once

    def pass_on(self, number: int, delivered: bool) -> None:
        world = self._running[0] if self._running else None
        if number == signal.SIGWINCH:
            for rank in world.ranks if world else ():
                rank.resize()
        elif world is None:
            self._reporter.say(f"got {signal.Signals(number).name} while no rank runs here; nobody is told")
        elif not delivered:
            world.send(number)
