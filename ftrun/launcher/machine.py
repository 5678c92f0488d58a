"""What the agent's decisions mean on a real machine: launch, clear, settle, finish."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftrun.checkpoint.notes import Notes
from ftrun.checkpoint.owner import Ownership
from ftrun.errors import EXIT_MACHINES_FAILED, MachineError, UsageError
from ftrun.launcher import error_files
from ftrun.launcher.fitness import Fitness
from ftrun.launcher.lookout import Lookout
from ftrun.launcher.narrator import Narrator
from ftrun.launcher.own_member import OwnMember
from ftrun.launcher.progress import AUTO_MARGIN, Progress
from ftrun.launcher.rank_specs import Generation
from ftrun.launcher.saves import Saves
from ftrun.launcher.settings import STDERR, STDOUT, Settings
from ftrun.launcher.snapshots import Snapshots
from ftrun.launcher.standbys import Standbys
from ftrun.launcher.stopwatch import Stopwatch
from ftrun.launcher.world import Surroundings, World
from ftrun.node import tree
from ftrun.node.children import Children
from ftrun.node.offloop import OffLoop
from ftrun.node.ports import PortReservation
from ftrun.node.teardown import Manner, Teardown
from ftrun.rendezvous.records import SCRIPT_FAULTS, Cause, Plan, Seat, Settlement, line
from ftrun.rendezvous.situation import Senses

_RELIST_EVERY_S, _SPARE_RELIST_EVERY_S = 0.25, 5.0
_LAST_LOOK_S = 2.0
_STALLED_S = 3.0  # a failure after so long a standstill may be a timeout in disguise


class Machine:
    _me: OwnMember

    def __init__(self, settings: Settings, children: Children, narrator: Narrator) -> None:
        self._settings, self._narrator = settings, narrator
        self._children = children
        self._logs = OffLoop("the log folder")
        self._fitness = Fitness(settings, self._children, narrator)
        self._teardown = Teardown(self._children, settings.checkpoint_dir, settings.shutdown_timeout_s, narrator.say)
        self._standbys = Standbys(settings, self._children, narrator)
        self._saves: Saves | None = None
        self._snapshots = Snapshots(settings.checkpoint_dir, narrator, self._claim, lambda _: None)
        self._ownerships: dict[Path, Ownership] = {}
        self._folder: Path | None = None
        self._port: PortReservation | None = None
        self._running: tuple[World, Lookout] | None = None
        self._launched_at = 0.0
        self._failed_at = float("inf")
        self._stopwatch: Stopwatch | None = None
        self._stop: Manner | None = None
        self._plan: Plan | None = None
        self._relisting: asyncio.Task[None] | None = None
        self._relist_at = 0.0
        self.stop_is_coming: Callable[[], bool] = lambda: False

    async def _claim(self, folder: Path) -> str | None:
        assert self._plan
        folder.mkdir(parents=True, exist_ok=True)
        ownership = self._ownerships.setdefault(folder, Ownership(Notes(folder, True)))
        rival = await asyncio.to_thread(ownership.claim, self._plan.job, self._plan.generation)
        return str(rival) if rival else None

    def attach(self, me: OwnMember) -> None:
        self._me = me

    async def open(self, log_folder: Path | None) -> None:
        settings, self._folder = self._settings, log_folder
        if settings.checkpoint_dir:
            self._saves = Saves(settings.checkpoint_dir, settings.checkpoint_pattern, self._narrator)
        if port := settings.rendezvous.master_port:
            try:
                PortReservation(settings.rendezvous.local_addr or "", port).release()
            except OSError as error:
                option = settings.rendezvous.endpoint_option
                raise UsageError(f"port {port} ({option}) cannot be used: {error.strerror}; choose another") from None
        await self._fitness.open()

    def sense(self, plan: Plan | None) -> Senses:
        self._plan = plan
        self._keep_listing_fresh(plan)
        me = self._me.member
        if self._snapshots and me.snapshots and plan and me.snapshots_roster not in ("", plan.roster):
            self._snapshots.release()  # the job has gone on with other nodes
            self._me.update(snapshots=())
        if plan and plan.phase == "running" and me.stage == "ready" and not self._running:
            self._standbys.stand_by(plan)
        if self._running and self._me.member.stage != "clearing":
            senses = self._running[1].sense(plan, self._settings.rendezvous.node_timeout_s / 2)
            in_memory = plan and plan.request and self._snapshots and self._snapshots.steps()
            return dataclasses.replace(senses, saved_since_request=True) if in_memory else senses
        return Senses()

    def last_progress(self) -> tuple[float | None, int | None]:
        """When, and at which step."""
        running = self._running
        return (running[1].progress.moved_at_wall, running[1].progress.step) if running else (None, None)

    async def launch(self, plan: Plan, seat: Seat) -> None:
        settings, me, narrator, saves = self._settings, self._me, self._narrator, self._saves
        self._lap("rendezvous")
        resume_from = None
        for_snapshots = await self._snapshots.begin(plan, seat) if self._snapshots else {}
        me.update(snapshots=(), snapshots_roster=plan.roster)
        if saves:
            saves.folder.note_launch(plan.world_size)
            resume_from = saves.folder.resume_path(plan.checkpoint.name) if plan.checkpoint else None
        consoles = {STDOUT: narrator.stdout, STDERR: narrator.stderr}
        specs = Generation(settings, plan, seat, resume_from, await self._attempt_folder(plan), consoles).specs()
        around = Surroundings(
            me,
            narrator,
            self._children,
            self._logs,
            self._fitness.gpu_label,
            self.stop_is_coming,
            record_errors=settings.command.kind == "run_path",
        )
        if self._port:
            self._port.release()
        world = World(around)
        world.start([dataclasses.replace(spec, env={**spec.env, **for_snapshots}) for spec in specs], self._standbys)
        self._standbys.follow(world.ranks, plan.generation)
        progress = Progress(world.ranks, plan.world_size, me.now, settings.hang_timeout_s, plan.budget.longest_pause_s)
        self._running = world, Lookout(around, world, progress, self._fitness, saves, plan)
        self._running[1].stopwatch, self._stopwatch = self._stopwatch, None
        self._launched_at = me.now()
        pids = [rank.child.pid for rank in world.ranks]
        narrator.record(
            "launched", generation=plan.generation, seat=seat, pids=pids, resumes_work_of=self._saved_at(plan)
        )

    def _saved_at(self, plan: Plan) -> float | None:
        if self._snapshots and plan.snapshot is not None:
            return self._snapshots.taken_at(plan.snapshot)
        return self._saves.saved_at.get(plan.checkpoint.name) if self._saves and plan.checkpoint else None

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
            self._narrator.say_once(f"cannot make log folders under {self._folder}: {error.strerror or error}")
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
        fault = fault or await self._fitness.await_gpus(me.member.node, me.now, self._leaving)
        self._lap("gpu_release")
        if not (fault or self._leaving()):
            fault = await self._unless_stopped(self._fitness.health_check())
        if fault:
            me.depart("node_unfit", line(fault), EXIT_MACHINES_FAILED)
        resizing = cause is not None and cause.kind in ("signal", "node_unfit", "drain", "grow")
        planned = cause is not None and cause.kind in ("signal", "drain", "grow")
        await self._account_for_snapshots(resizing or me.member.departure is not None, planned)
        if self._saves and not self._stop:
            self._saves.forget_settlements()
            await self._saves.safeguard()
            me.update(listing=await self._saves.look(self._failed_at))
        self._relist_at = time.monotonic() + _RELIST_EVERY_S
        me.update(stage="ready", port=self._reserve_port())

    def _lap(self, stage: str) -> None:
        if self._stopwatch:
            self._stopwatch.lap(stage)

    async def _account_for_snapshots(self, persist: bool, planned: bool = False) -> None:
        if snapshots := self._snapshots:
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
        (world, lookout), me = self._running, self._me
        self._failed_at = time.time()
        lookout.close()
        self._standbys.pause()
        progress = lookout.progress
        longest_pause_s = progress.longest_pause_s
        if cause and cause.kind == "hang" and self._settings.hang_timeout_s == "auto":
            # It may have been a pause longer than any so far, so the next one gets twice the time.
            longest_pause_s = max(longest_pause_s, 2 * progress.quiet_s / AUTO_MARGIN)
        me.update(ran_s=me.now() - self._launched_at, longest_pause_s=longest_pause_s)
        if cause and (cause.kind in ("hang", "timeout") or cause.secondary):
            stalled = not cause.secondary or (progress.visible and progress.quiet_s > _STALLED_S)
            me.update(stall=await lookout.diagnose(cause, stacks=stalled))
        await self._fitness.note_users(self._children.job_pids(), 0.05)
        world.begin_teardown()
        failed = cause is not None and cause.kind in (*SCRIPT_FAULTS, "node_lost", "node_unfit")
        survivors = await self._teardown.run(world.ranks, self._stop or Manner(graceful=not failed))
        await world.conclude()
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
        if self._saves is None:
            return
        await self._saves.settle(order)
        self._me.update(listing=await self._saves.look(self._failed_at))

    def _keep_listing_fresh(self, plan: Plan | None) -> None:
        """A peer may finish a save after we looked, and a file system may show it late."""
        saves, me = self._saves, self._me
        if saves is None or plan is None or me.member.stage != "ready" or time.monotonic() < self._relist_at:
            return

        async def relist() -> None:
            before = me.member.listing
            listing = await saves.look(self._failed_at)
            if me.member.stage == "ready" and me.member.listing is before:
                me.update(listing=listing)

        if self._relisting is None or self._relisting.done():
            self._relist_at = time.monotonic() + (_SPARE_RELIST_EVERY_S if plan.phase == "running" else _RELIST_EVERY_S)
            self._relisting = asyncio.create_task(relist())

    async def finish(self, verdict: Plan | None) -> None:
        self._standbys.close()
        if fault := await self._end_ranks(None):
            self._narrator.say(fault)
        await self._account_for_snapshots(persist=True, planned=self._stop is not None)
        for ownership in self._ownerships.values():
            ownership.release()
        if self._snapshots.failure and verdict and verdict.phase == "succeeded":
            raise MachineError(f"the Checkpointer could not commit any checkpoint: {self._snapshots.failure}")
        if self._saves and self._launched_at:  # so that the journal has the last save
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._saves.follow(at_once=True), _LAST_LOOK_S)
        own_file, cause = os.environ.get("TORCHELASTIC_ERROR_FILE"), verdict.cause if verdict else None
        if own_file and verdict and verdict.phase == "failed":
            cause = cause or Cause(kind="setup", summary=verdict.note, at=time.time())
            message = cause.summary.partition(" failed: ")[2] or cause.summary
            fields = message, cause.detail, cause.at, cause.status or 1
            with suppress(OSError):
                await self._logs.call(lambda: error_files.write(Path(own_file), *fields), 5)

    def stop(self, number: int, delivered: bool, at_once: bool) -> None:
        self._stop = self._stop or Manner(number, graceful=True, delivered=delivered)
        self._teardown.hurry |= at_once

    def pass_on(self, number: int, delivered: bool) -> None:
        world = self._running[0] if self._running else None
        if number == signal.SIGWINCH:
            for rank in world.ranks if world else ():
                rank.resize()
        elif world is None:
            self._narrator.say(f"got {signal.Signals(number).name} while no rank runs here; nobody is told")
        elif not delivered:
            world.send(number)
