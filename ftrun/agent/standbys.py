"""Keeping a standby parked for each of this node's ranks: when to warm them, with what, and when to do without."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ftrun.agent.rank_specs import RankSpecs
from ftrun.agent.reporting.reporter import Reporter
from ftrun.journal.events import StandbyChanged
from ftrun.node import memory
from ftrun.node.processes import tree
from ftrun.node.processes.channel import Orders, Recipe, Unfit
from ftrun.node.processes.children import Children
from ftrun.node.processes.rank import Process, Rank, RankSpec
from ftrun.node.processes.standby import Standby
from ftrun.rendezvous.protocol.records import Plan, Seat
from ftrun.settings import STDERR, STDOUT, Settings
from ftrun.snapshots.slot import AGENT_VARIABLE

# An import that reads one of these is never worth doing ahead of time.
_CHANGING = (
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    "FTRUN_GENERATION",
    "FTRUN_RESUME_FROM",
    AGENT_VARIABLE,
)
_FIRST_DELAY_S = 2.0  # a job that is over by then pays nothing
_IMPORTS_OVER_S = 3.0  # for a script that shows no steps
_POLL_S, _LOAD_SAMPLE_S, _TEND_EVERY_S = 0.25, 0.5, 2.0
_WARM_UP_LIMIT_S = 900.0
_WORTH_KEEPING_S = 0.1
_TRIES = 4  # for each rank and generation
_USUAL_BYTES, _RESERVE_BYTES = 1 << 30, 128 << 20
T = TypeVar("T")


class Standbys:
    """The pool of standbys: processes that have done a rank's imports and wait to become that rank.

    The imports come from a recipe, which a running rank gives. A rank with no usable standby starts "cold", as a new
    process.
    """

    def __init__(self, settings: Settings, children: Children, reporter: Reporter) -> None:
        self._settings, self._children, self._reporter = settings, children, reporter
        self._wanted = settings.standby and settings.command.kind != "program" and tree.PROC_IS_OURS
        self._slots: dict[int, Standby] = {}  # these two by local rank
        self._recipes: dict[int, Recipe] = {}
        self._left_out: set[str] = set()  # modules at which every recipe ends
        self._left_out_for_now: set[str] = set()
        self._task: asyncio.Task[None] | None = None
        self._generation = 0
        self._no_room_for: list[RankSpec] = []

    def take(self, spec: RankSpec, generation: int) -> Process | None:
        """Turn this rank's standby into the rank, and return its process. None means that the rank must start cold."""
        if generation == 0:  # any that are there were for an earlier job, whose plan the store still held
            self.dismiss_all()
        standby = self._slots.pop(spec.local_rank, None)
        if standby is None:
            return None
        outcome = standby.become(spec)
        if isinstance(outcome, Process):
            self._reporter.record(
                StandbyChanged(state="woken", generation=generation, local_rank=spec.local_rank, pid=outcome.child.pid)
            )
            return outcome
        standby.dismiss()
        self._started_cold(spec, generation, outcome)
        return None

    def turned_cold(self, rank: Rank, unfit: Unfit) -> None:
        """Note that a standby has found, after it was woken, that its imports cannot be used."""
        if unfit.lasting:
            self._left_out.add(unfit.module)
        self._started_cold(rank.spec, self._generation, unfit.reason)

    def _started_cold(self, spec: RankSpec, generation: int, reason: str) -> None:
        self._reporter.record(
            StandbyChanged(state="cold", generation=generation, local_rank=spec.local_rank, reason=reason)
        )
        self._reporter.say_once(f"a rank starts cold: {reason}")

    def follow(self, ranks: Sequence[Rank], generation: int) -> None:
        """Warm new standbys in the background, once these ranks have done their imports."""
        self._generation = generation
        self._left_out_for_now.clear()
        self.pause()
        if self._wanted and ranks:
            self._start(self._follow, ranks)

    def stand_by(self, plan: Plan) -> None:
        """Warm standbys on a spare. It goes by the ranks that it once ran, or else by the script's text."""
        if self._wanted and self._task is None:
            self._start(self._serve_as_spare, plan)

    def pause(self) -> None:
        """Start no more standbys. One that is still warming goes on, and may be ready for the next generation."""
        if self._task:
            self._task.cancel()
        self._task, self._no_room_for = None, []

    def close(self) -> None:
        self.pause()
        self._wanted = False
        self.dismiss_all()

    def dismiss_all(self) -> None:
        while self._slots:
            self._slots.popitem()[1].dismiss()

    def _start(self, work: Callable[[T], Coroutine[Any, Any, None]], argument: T) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._reporter.say_once(f"internal error in keeping standbys, please report it: {error!r}")

        self._task = asyncio.create_task(work(argument))
        self._task.add_done_callback(ended)

    async def _follow(self, ranks: Sequence[Rank]) -> None:
        def under_way() -> bool:
            return any(rank.pulse and rank.pulse.under_way for rank in ranks)

        def imports_over() -> bool:
            times = [rank.pulse and rank.pulse.imported_at for rank in ranks]
            return all(at and time.time() - at >= _IMPORTS_OVER_S for at in times)

        while not under_way():
            await asyncio.sleep(_POLL_S)
            if imports_over() and not under_way():
                await self._learn_and_fill(ranks)
                while not under_way():  # training may yet begin, and import more
                    await self._tend([rank.spec for rank in ranks])
        await asyncio.sleep(0 if self._generation else _FIRST_DELAY_S)
        await self._learn_and_fill(ranks)
        while True:
            await self._tend([rank.spec for rank in ranks])

    async def _learn_and_fill(self, ranks: Sequence[Rank]) -> None:
        """Ask each rank what it has imported, and warm a standby with that recipe."""
        at_once = await self._idle_cpus()
        for rank in ranks:
            index = rank.spec.local_rank
            while (recipe := await rank.ask_recipe(1)) is None and rank.status is None and rank.pulse:
                await asyncio.sleep(_POLL_S)  # it holds the GIL
            if recipe and index in self._slots and recipe.entries != self._recipes.get(index, Recipe()).entries:
                self._slots.pop(index).dismiss()
            self._recipes[index] = recipe or self._recipes.get(index, Recipe())
        await self._fill([rank.spec for rank in ranks if self._recipes[rank.spec.local_rank].entries], at_once)

    async def _serve_as_spare(self, plan: Plan) -> None:
        await asyncio.sleep(_FIRST_DELAY_S if plan.phase == "running" else 0)
        nproc, consoles = self._settings.nproc, {STDOUT: self._reporter.stdout, STDERR: self._reporter.stderr}
        seat = Seat(
            member="", node="", group_rank=0, first_rank=0, nproc=nproc, first_role_rank=0, role_size=plan.world_size
        )
        specs = RankSpecs(self._settings, plan, seat, None, self._reporter.folder, consoles).all()
        await self._fill(specs, await self._idle_cpus())
        while True:
            await self._tend(specs)

    async def _idle_cpus(self) -> int:
        """How many CPUs the job leaves idle, which is how many standbys may warm at once."""
        pids, began = self._children.job_pids(), time.monotonic()
        before_s = sum(map(tree.cpu_s, pids))
        await asyncio.sleep(_LOAD_SAMPLE_S)
        busy = max(0.0, sum(map(tree.cpu_s, pids)) - before_s) / (time.monotonic() - began)
        return max(1, round(len(os.sched_getaffinity(0)) - busy))

    async def _fill(self, specs: Sequence[RankSpec], at_once: int) -> None:
        """Warm a standby for each of these ranks that has none, if there is enough memory."""
        missing = [spec for spec in specs if spec.local_rank not in self._slots]
        sizes = [tree.memory_bytes(pid, "RssAnon") for pid in self._children.job_pids()]
        need_bytes = len(missing) * min(max(sizes, default=_USUAL_BYTES // 2), _USUAL_BYTES)
        if missing and (free_bytes := memory.available_bytes()) < need_bytes + _RESERVE_BYTES + sum(sizes) // 4:
            self._reporter.say_once("memory is too short for standbys, so ranks will restart cold")
            if not self._no_room_for:
                self._reporter.record(StandbyChanged(state="no_memory", need_bytes=need_bytes, free_bytes=free_bytes))
            self._no_room_for = missing
            return
        self._no_room_for = []

        async def work() -> None:
            while missing:
                await self._warm(missing.pop(0))

        await asyncio.gather(*(work() for _ in range(min(at_once, len(missing)))))

    async def _warm(self, spec: RankSpec) -> None:
        """Start one standby and wait until it is parked. If an import proves unsafe, try again without it."""
        index = spec.local_rank
        for _ in range(_TRIES):
            try:
                standby = self._slots[index] = Standby(spec, self._orders(index), self._children)
            except OSError as error:
                self._reporter.say_once(f"cannot start a standby, so ranks will restart cold: {error}")
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(standby.settled.wait(), _WARM_UP_LIMIT_S)
            parked, unfit = standby.parked, standby.unfit
            if parked and parked.modules and parked.import_s >= _WORTH_KEEPING_S:
                self._reporter.record(
                    StandbyChanged(
                        state="parked",
                        local_rank=index,
                        generation=self._generation,
                        pid=standby.child.pid,
                        modules=parked.modules,
                        import_s=parked.import_s,
                        libraries=parked.libraries,
                    )
                )
                return
            self._slots.pop(index).dismiss()
            reason = unfit.reason if unfit else "its imports are quick" if parked else "it died or hung while importing"
            if unfit and unfit.module:
                (self._left_out if unfit.lasting else self._left_out_for_now).add(unfit.module)
                self._leave_out(index, unfit.module, reason)
            else:
                self._reporter.record(StandbyChanged(state="dismissed", local_rank=index, reason=reason))
                if not parked:
                    self._reporter.say_once(f"a standby is lost, so its rank will restart cold: {reason}")
                return

    def _leave_out(self, index: int, module: str, reason: str) -> None:
        self._reporter.record(StandbyChanged(state="left_out", local_rank=index, module=module, reason=reason))
        self._reporter.say_once(f"standbys leave out {module} and the imports after it: {reason}")

    def _orders(self, index: int) -> Orders:
        left_out = tuple(self._left_out | self._left_out_for_now)
        return Orders(f"for local rank {index}", self._recipes.get(index, Recipe()).packed, left_out, _CHANGING)

    async def _tend(self, specs: Sequence[RankSpec]) -> None:
        """Give the memory back before the kernel has to take it, and replace what somebody has killed."""
        await asyncio.sleep(_TEND_EVERY_S)
        if self._slots and memory.available_bytes() < _RESERVE_BYTES:
            self._reporter.say_once("memory has run short, so the standbys go and ranks will restart cold")
            self.dismiss_all()
        dead = [spec for spec in specs if (slot := self._slots.get(spec.local_rank)) and slot.child.exited.done()]
        for spec in dead:
            self._slots.pop(spec.local_rank).dismiss()
            self._reporter.record(StandbyChanged(state="died", local_rank=spec.local_rank))
        if dead or self._no_room_for:
            await self._fill(dead + self._no_room_for, 1)
