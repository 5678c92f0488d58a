"""One generation on this node, from its launch to the end of its last process."""

from __future__ import annotations

import asyncio
import dataclasses
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftrun.agent.checkpoints.describing import Completed
from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.checkpoints.snapshots import Snapshots
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.local_ranks import LocalRanks
from ftrun.agent.generation.progress import Progress
from ftrun.agent.generation.progress_monitor import ProgressMonitor
from ftrun.agent.generation.rehearsal import Rehearsal
from ftrun.agent.generation.resume_watch import ResumeWatch
from ftrun.agent.generation.save_monitor import SaveMonitor
from ftrun.agent.generation.save_requests import SaveRequests
from ftrun.agent.health import NodeHealth
from ftrun.agent.rank_specs import RankSpecs
from ftrun.agent.rank_store import RankStoreHost
from ftrun.agent.reruns.guard import RerunGuard
from ftrun.agent.standbys import Standbys
from ftrun.agent.stopwatch import Stopwatch
from ftrun.errors import EXIT_MACHINES_FAILED, FtrunError
from ftrun.journal import events as journal
from ftrun.journal.control_files import TimeSpent
from ftrun.node.processes import channel, tree
from ftrun.node.processes.rank import Rank, RankSpec
from ftrun.node.processes.teardown import RankStopper, StopMode
from ftrun.rendezvous.protocol import events, policy
from ftrun.rendezvous.protocol.inputs import Observations
from ftrun.rendezvous.protocol.records import REQUESTED, SCRIPT_FAULTS, Cause, Plan, Seat, line
from ftrun.settings import STDERR, STDOUT


@dataclass(frozen=True)
class NodeServices:
    """The parts that outlive a generation."""

    health: NodeHealth
    rank_store: RankStoreHost
    reruns: RerunGuard
    saves: Saves
    snapshots: Snapshots
    standbys: Standbys
    stopper: RankStopper
    rehearsal: Rehearsal


class Generation:
    """One launch of this node's ranks. `LocalNode` calls `prepare`, then `start`, and at last `end`.

    It passes each message of the ranks to the part that needs it, and runs the periodic watches. `plan` is the plan
    that launched it. `stopwatch` times the recovery that this launch completes.
    """

    def __init__(
        self, context: AgentContext, services: NodeServices, plan: Plan, seat: Seat, stopwatch: Stopwatch | None
    ) -> None:
        self._context, self._services, self._plan, self._seat = context, services, plan, seat
        self._local = LocalRanks(context, services.health.gpu_label, self._hear, self._is_in_checkpoint, services.saves)
        self._resume = ResumeWatch(context, plan, services.saves, self._local.ranks, services.rehearsal)
        self._progress = Progress(context, plan)
        self._progress_monitor = ProgressMonitor(context, plan.generation, self._local, self._progress, stopwatch)
        self._save_monitor = SaveMonitor(context, plan, services.saves, self._local, self._resume)
        self._save_requests = SaveRequests(context, self._local.ranks, services.snapshots.write_s)
        self._watches: list[asyncio.Task[None]] = []
        self._started_at = 0.0
        self.is_running = False
        self.ended_at = float("inf")

    async def prepare(self) -> list[RankSpec]:
        """Return what to start for each rank.

        The list is empty if the ranks must not start, which then ends the job.
        """
        context, plan = self._context, self._plan
        for_snapshots = await self._services.snapshots.begin(plan, self._seat, self._resume)
        context.me.report(events.SnapshotsHeld((), plan.roster))
        context.me.report(events.CopiesHeld(""))
        resume_from = Path(self._services.saves.path_of(plan.checkpoint)) if plan.checkpoint else None
        consoles = {STDOUT: context.reporter.stdout, STDERR: context.reporter.stderr}
        folder = await self._make_log_folder()
        try:
            _check_step_is_known(context.settings.resume_arg, plan)
            for_reruns = await self._services.reruns.begin(folder)
        except FtrunError as refusal:
            context.me.report(events.RerunRefused(line(str(refusal))))
            context.me.report(events.RankFailed(Cause(kind="restart", summary=f"no rank starts on {self._seat.node}")))
            return []
        specs = RankSpecs(context.settings, plan, self._seat, resume_from, folder, consoles)
        return [dataclasses.replace(spec, env={**spec.env, **for_snapshots, **for_reruns}) for spec in specs.all()]

    def start(self, specs: Sequence[RankSpec]) -> None:
        standbys, ranks = self._services.standbys, self._local.ranks
        self._local.start(specs, standbys)
        self._progress.follow(ranks)
        standbys.follow(ranks, self._plan.generation)
        watches = [(self._watch_progress, 0.25), (self._save_monitor.watch, 0.5), (self._watch_machine, 2.0)]
        if self._seat.group_rank == 0:  # in case this node is lost, or the job could grow
            watches.append((self._watch_files, 10.0))
        if self._context.settings.time_left_s and self._seat.group_rank == 0:
            watches.append((self._save_requests.watch_time_limit, 0.5))
        self._watches = [asyncio.create_task(self._every(period_s, watch)) for watch, period_s in watches]
        self._started_at, self.is_running = self._context.clock.now(), True
        pids = [rank.child.pid for rank in ranks]
        self._context.reporter.record(
            journal.Launched(
                generation=self._plan.generation, seat=self._seat, pids=pids, resumes_work_of=self._saved_at()
            )
        )

    def observe(self, plan: Plan, is_host_gone: bool) -> Observations:
        is_failing = bool(self._local.failed) or plan.phase == "stopping"
        silence_s = self._context.settings.rendezvous.node_timeout_s / 2
        is_in_memory = plan.request is not None and bool(self._services.snapshots.steps())
        return Observations(
            world_advancing=(plan.silent is not None or is_host_gone) and self._progress.world_advancing(silence_s),
            rank_leaving=is_failing and any(rank.leaving for rank in self._local.ranks),
            saved_since_request=is_in_memory or self._save_monitor.has_saved_since(plan.request),
            cannot_write=is_in_memory and self._services.snapshots.cannot_write,
            unsaved_work_s=self._save_monitor.unsaved_work_s(plan.request),
        )

    def last_progress(self) -> tuple[float | None, int | None]:
        """A pulse that is heard after the ranks were told to end tells of steps from before their last save."""
        moved_at = self._progress.moved_at_wall
        return moved_at and min(moved_at, self.ended_at), self._progress.step

    def time_spent(self) -> TimeSpent:
        return self._progress.spent

    def time_of(self, cause: Cause) -> float:
        """When the failure happened. Nothing tells when a hang began or a node died, so the last progress stands in."""
        at = self._progress.moved_at_wall if cause.kind in ("hang", "timeout", "node_lost") else cause.at
        return min(at or float("inf"), time.time())

    def has_handler(self, number: int) -> bool:
        """Whether any rank handles this signal. If /proc cannot tell, the answer is yes."""
        masks = (tree.status_of(rank.child.pid).get("SigCgt", "0") for rank in self._local.ranks if rank.status is None)
        return not tree.PROC_IS_OURS or any(int(mask, 16) >> (number - 1) & 1 for mask in masks)

    def pass_on(self, number: int) -> None:
        if number == signal.SIGWINCH:
            for rank in self._local.ranks:
                rank.resize()
        else:
            self._local.send(number)

    async def end(self, cause: Cause | None, stop: StopMode | None) -> str | None:
        """End the ranks, after taking the evidence. If a process cannot be killed, return that as this node's fault."""
        context, services, plan = self._context, self._services, self._context.current_plan()
        if stop or _is_planned(cause, plan):
            await self._save_requests.save(lambda: services.stopper.is_hurried, has_deadline=stop is not None)
        self.ended_at = time.time()
        if cause or not (plan and plan.phase == "succeeded"):
            services.saves.failed(is_for_space=bool(cause and cause.out_of_space))
        for watch in self._watches:
            watch.cancel()
        services.standbys.pause()
        longest_pause_s = self._progress.longest_pause_to_allow_s(after_hang=bool(cause and cause.kind == "hang"))
        context.me.report(events.RanksEnding(context.clock.now() - self._started_at, longest_pause_s))
        await self._progress_monitor.conclude(cause)
        await services.health.note_users(context.children.job_pids(), 0.05)

        self._local.begin_teardown()
        has_failed = cause is not None and (
            cause.kind in (*SCRIPT_FAULTS, "node_lost", "node_unfit") or cause.rehearsal
        )
        mode = StopMode(graceful=not has_failed)
        if plan and policy.restarts_left(plan) == 0:  # nothing waits, so let a tracker send its last logs
            mode = dataclasses.replace(mode, exit_handlers_s=context.settings.deadlines.lingering_s)
        await self._save_requests.release_sigterm(stop or mode)
        survivors = await services.stopper.run(self._local.ranks, stop or mode)
        await self._local.conclude()
        services.reruns.note_output(self._local.ranks)
        statuses = {rank.spec.rank: rank.status for rank in self._local.ranks}
        context.reporter.record(journal.RanksEnded(generation=self._plan.generation, statuses=statuses))
        self._save_monitor.close()
        self._resume.stop_watching_reads()
        self.is_running = False
        return f"{tree.describe(survivors)} cannot be killed" if survivors else None

    def conclude_rehearsal(self, last_saves: Sequence[Completed]) -> None:
        """Give the result of --rehearse, if it is still open when the job succeeds."""
        for save in last_saves:
            self._resume.judge(save)
        if self._context.settings.rehearse and self._seat.group_rank == 0:
            self._resume.conclude()
            if (plan := self._context.current_plan()) and plan.rehearsed is None:
                self._context.reporter.say(
                    "nothing was rehearsed: the job ended before training had moved on from a save"
                )

    def _hear(self, rank: Rank, message: channel.Message) -> None:
        match message:
            case channel.Pulse():
                self._progress.hear(rank, message)
                if message.has_torch and self._plan.world_size > 1:
                    self._services.rank_store.expect_ranks()
                if message.uses_gpu:
                    self._services.health.note_gpu_use()
                if message.framework and rank.spec.rank == 0:
                    self._context.reporter.say_once(
                        f"this script uses {message.framework}; with --autosave it would lose only seconds to a failure"
                    )
                for feature in message.cannot:
                    self._context.reporter.say_once(f"WARNING: with this version of torch, ftrun cannot {feature}")
                if message.under_way:
                    self._context.me.report(events.RankStepped())
            case channel.Stepped():
                self._context.me.report(events.RankStepped())
                self._services.reruns.note_step()
            case channel.Trained():
                self._services.rehearsal.hear(rank.spec.rank, message.packed, self._plan.rehearsed is not None)
            case channel.Diverged():
                self._context.me.report(events.RankDiverged(self._local.divergence(rank, message)))
            case channel.Exiting():
                self._local.await_exit(rank, message)
            case channel.Changing():
                self._save_monitor.hear(rank, message)
            case channel.Loaded():
                self._resume.loaded(message.path)
            case channel.Unfit():
                self._services.standbys.turned_cold(rank, message)
                if message.entangled:
                    self._local.restart_for(rank, "must start cold, and its peers with it")
            case _ if isinstance(message, channel.AboutReruns):
                if what := self._services.reruns.hear(message, self._local.ranks):
                    self._local.restart_for(rank, what)

    def _is_in_checkpoint(self, path: str) -> bool:
        return self._resume.is_in_checkpoint(path)

    async def _every(self, period_s: float, watch: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(period_s)
            try:
                await watch()
            except Exception as error:  # a fault in watching the job must not end it
                self._context.reporter.say_once(f"internal error in {watch.__qualname__}, please report it: {error!r}")

    async def _watch_progress(self) -> None:
        self._resume.check()
        if self._context.reporter.stdout.loss and not self._context.me.member.has_stepped:
            self._end_for_lost_output()
        await self._progress_monitor.watch()

    def _end_for_lost_output(self) -> None:
        """End the job because nobody reads its output, as after `| head`.

        This is only for a script that has not trained.
        """
        why = f"the script's output cannot be written ({self._context.reporter.stdout.loss})"
        self._context.me.report(events.RerunRefused(why))
        self._context.me.report(events.RankFailed(Cause(kind="restart", summary=why)))

    async def _watch_files(self) -> None:
        await self._services.reruns.look(is_thorough=False)

    async def _watch_machine(self) -> None:
        self._local.note_memory()
        health = self._services.health
        await health.note_users(self._context.children.job_pids(), 10)
        if fault := await health.gpu_fault():
            self._context.me.report(events.Leaving("node_unfit", fault, EXIT_MACHINES_FAILED))

    def _saved_at(self) -> float | None:
        """When what this generation resumes from was saved."""
        plan = self._plan
        if plan.snapshot is not None:
            return self._services.snapshots.taken_at(plan.snapshot)
        return self._services.saves.saved_at.get(plan.checkpoint.name) if plan.checkpoint else None

    async def _make_log_folder(self) -> Path | None:
        context, parent = self._context, self._context.reporter.folder
        if parent is None:
            return None
        folder = parent / f"attempt_{self._plan.generation}"

        def make() -> None:
            for local_rank in range(context.settings.nproc):
                (folder / str(local_rank)).mkdir(parents=True, exist_ok=True)

        try:
            await context.logs.call(make, 5)
        except OSError as error:
            context.reporter.say_once(f"cannot make log folders under {parent}: {error.strerror or error}")
            return None
        return folder


def _is_planned(cause: Cause | None, plan: Plan | None) -> bool:
    """Whether somebody asked for the end and the ranks are well, so that they can save first.

    A restart that names a rank does not count, because that rank has already failed.
    """
    if cause is None:
        return plan is not None and plan.phase == "stopped"
    return cause.kind in REQUESTED and cause.rank is None


def _check_step_is_known(resume_arg: Sequence[str], plan: Plan) -> None:
    if plan.checkpoint and plan.checkpoint.step is None and any("{step}" in word for word in resume_arg):
        raise FtrunError(
            f"--resume-arg has {{step}}, but the step of {plan.checkpoint.name} is unknown; use {{}} for its path"
        )
