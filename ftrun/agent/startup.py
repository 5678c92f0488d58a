"""Putting an agent together."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
import zlib
from collections.abc import Collection
from functools import partial

from msgspec.structs import replace

from ftrun import __version__
from ftrun.agent.clock import SystemClock
from ftrun.agent.context import AgentContext
from ftrun.agent.control import serve_control_files
from ftrun.agent.delivery import Delivery
from ftrun.agent.local_node import LocalNode
from ftrun.agent.loop import Agent
from ftrun.agent.notifier import Notifier
from ftrun.agent.own_member import OwnMember
from ftrun.agent.rank_store import RankStoreHost
from ftrun.agent.reporting.announcer import Announcer, in_full
from ftrun.agent.reporting.reporter import Reporter
from ftrun.agent.reruns.script import describe_script
from ftrun.agent.signals import Signals
from ftrun.agent.stores import open_store
from ftrun.errors import EXIT_SIGNAL_BASE, EXIT_TRAINING_FAILED, FtrunError, UsageError
from ftrun.journal import events as journal
from ftrun.journal.log_folder import make_log_folder
from ftrun.node.offloop import OffLoop
from ftrun.node.processes import identity, tree
from ftrun.node.processes.children import Children
from ftrun.outcome import Outcome, SharedOutcome
from ftrun.rendezvous.client import StoreClient
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.actions import Decision
from ftrun.rendezvous.protocol.inputs import Timing, View
from ftrun.rendezvous.protocol.records import JobConfig, Member, line
from ftrun.settings import DEFAULT_JOB_ID, WARNINGS, Settings

_QUIET_CONNECT_S = 5.0
_STUCK_LOOP_S = 30.0


def serve(settings: Settings, stops: Collection[int], from_guard: int, shared: SharedOutcome) -> int:
    """Run the agent from start to end in this process, and return its exit code."""
    loop = asyncio.new_event_loop()  # not asyncio.run, which would wait for a DNS lookup that hangs
    asyncio.set_event_loop(loop)
    reporter = Reporter(settings.shared_output != "other", settings.journal_copy)

    async def live() -> Outcome:
        return await AgentProcess(settings, stops, from_guard, reporter, shared).run()

    try:
        outcome = loop.run_until_complete(live())
    except FtrunError as error:
        outcome = replace(shared.read(), exit_code=reporter.exit(error.exit_code, str(error)), reason=str(error))
    finally:
        reporter.close()
    shared.write(outcome)
    return outcome.exit_code


class AgentProcess:
    """Builds all the parts of an agent, runs its loop, handles its signals, and tells the guard how it went."""

    def __init__(
        self, settings: Settings, stops: Collection[int], from_guard: int, reporter: Reporter, shared: SharedOutcome
    ) -> None:
        self._settings, self._stops, self._reporter, self._shared = settings, stops, reporter, shared
        self._speaks_for_job, self._was_warned, self._guard_pid = True, False, os.getppid()
        timing, clock, wakeup = timing_of(settings), SystemClock(), asyncio.Event()
        self._signals = Signals(stops, from_guard, settings.signals_may_reach_ranks, self._on_signal)
        self._me = OwnMember(member_of(settings, identity.member_id()), wakeup.set)
        store = open_store(settings.rendezvous, self._me.member.id, timing.lease_s)
        self._client = client = StoreClient(store, clock.now, wakeup.set, reporter.say_once)
        self._context = AgentContext(
            settings=settings,
            me=self._me,
            clock=clock,
            reporter=reporter,
            delivery=Delivery(reporter),
            children=Children(),
            logs=OffLoop("the log folder"),
            current_plan=lambda: client.plan,
            stop_is_coming=lambda: not self._signals.undecided.isdisjoint(stops),
        )
        self._node = LocalNode(self._context, RankStoreHost(self._context, store.share_port))
        self._agent = Agent(self._me, client, self._node, timing, clock, wakeup, self._on_decision)
        self._announcer = Announcer(reporter, settings)
        client.subscribe(self._announcer.plan_changed)
        self._notifier = Notifier(self._context, settings.on_event) if settings.on_event else None
        if self._notifier:
            client.subscribe(self._notifier.plan_changed)
        self._decided_at = time.monotonic()
        self._stopped_by = 0  # the first signal that told it to stop
        self._setting_up = asyncio.create_task(self._set_up())

    async def run(self) -> Outcome:
        """Take part in the job, and then deliver the ranks' remaining output.

        Lost output turns a success into a failure.
        """
        try:
            outcome = await self._take_part()
        finally:
            # After the store has been left, so that no other node waits for this one's reader.
            loss = await self._context.delivery.complete()
        if not loss:
            return outcome
        reason = f"some of the ranks' output is lost: {loss}"
        if outcome.exit_code:
            self._reporter.say(reason)
            return outcome
        code = EXIT_SIGNAL_BASE + self._stopped_by if self._stopped_by else EXIT_TRAINING_FAILED
        return replace(outcome, exit_code=self._reporter.exit(code, reason), reason=reason)

    async def _take_part(self) -> Outcome:
        background: list[asyncio.Task[None]] = []  # the loop itself keeps no task alive
        try:
            await self._setting_up
            if folder := self._reporter.folder:
                control = serve_control_files(
                    self._context, folder, self._node.last_progress, self._node.time_spent, self._agent.submit
                )
                background.append(asyncio.create_task(control))
            end = await self._agent.run()
            return replace(
                self._outcome(),
                exit_code=self._announcer.exit(end),
                reason=in_full(end),
                is_verdict=end.verdict is not None,
                lost_peer=end.lost_peer,
            )
        except asyncio.CancelledError:
            reason = f"stopped by {signal.Signals(self._stopped_by).name}"
            return Outcome(exit_code=self._reporter.exit(EXIT_SIGNAL_BASE + self._stopped_by, reason), reason=reason)
        finally:
            await self._client.close()
            if self._notifier:
                await self._notifier.close()

    def _on_decision(self, view: View, decision: Decision) -> None:
        """Print what a decision calls for, and keep the outcome up to date in case the agent is killed."""
        self._decided_at = time.monotonic()
        self._announcer.decided(view, decision)
        me, plan = self._me.member, view.remembered
        if plan and not (me.departure or plan.over or view.problem):
            # While ranks run it is rank 0's node, which is usually the last to finish a save.
            is_first = view.seat is not None and view.seat.group_rank == 0
            self._speaks_for_job = view.members is not None if plan.phase == "gathering" else is_first
        elif plan and plan.phase == "failed":
            self._speaks_for_job |= view.members is not None
        self._shared.write(self._outcome())

    def _outcome(self) -> Outcome:
        return Outcome(
            speaks_for_job=self._speaks_for_job, last_save=self._node.last_save(), was_warned=self._was_warned
        )

    def _on_signal(self, number: int, delivered: bool) -> None:
        """Stop the job for a stop signal, and pass any other on to the ranks. SIGKILL stands for the guard's death."""
        if number not in self._stops and number != signal.SIGKILL:
            if self._is_warning(number):
                self._heed_warning(number)
                return
            self._node.pass_on(number, delivered)
            return
        at_once = number == signal.SIGKILL or (self._me.member.departure is not None and number == signal.SIGINT)
        self._stopped_by = self._stopped_by or number
        self._context.delivery.limit_wait(0 if at_once else self._settings.shutdown_timeout_s)
        if not self._setting_up.cancel():
            self._node.stop(number, delivered, at_once)
            was_killed, name = number == signal.SIGKILL, signal.Signals(number).name
            self._announcer.signalled("ftrun was killed" if was_killed else f"got {name}")
            reason = "its ftrun was killed" if was_killed else f"it got {name}"
            self._me.report(events.Leaving("signal", reason, EXIT_SIGNAL_BASE + number))

    def _is_warning(self, number: int) -> bool:
        """Whether this signal warns of the time limit, and would kill the ranks because none handles it.

        `sbatch --signal=USR1@90` sends such a warning, which is meant for a framework's own handler.
        """
        can_stop = (
            bool(self._settings.scheduler_job) and signal.SIGTERM in self._stops and os.getppid() == self._guard_pid
        )
        return can_stop and number in WARNINGS and self._node.is_unhandled(number)

    def _heed_warning(self, number: int) -> None:
        if self._stopped_by:
            return
        advice = "" if self._settings.requeue else "; with --requeue, ftrun would also put it back into the queue"
        name = signal.Signals(number).name
        self._reporter.say(
            f"no rank handles {name}, so it is taken for the time limit's warning, and the job stops{advice}"
        )
        self._was_warned = True
        self._shared.write(self._outcome())
        os.kill(self._guard_pid, signal.SIGTERM)  # by way of the guard, which tells the scheduler

    async def _set_up(self) -> None:
        settings, reporter = self._settings, self._reporter
        for notice in settings.notices:
            reporter.say_of_all(notice)
        if not tree.PROC_IS_OURS:
            reporter.say(
                "WARNING: /proc is of another pid namespace, so ftrun follows only the ranks' own process groups, "
                "and has no standbys or stacks; mount a /proc of this namespace"
            )
        self._serve_metrics()
        await self._open_journal()
        await self._node.open()
        loop = asyncio.get_running_loop()
        patience = loop.call_later(_QUIET_CONNECT_S, reporter.say_of_all, "waiting for the rendezvous to answer")
        try:
            await self._agent.connect(settings.rendezvous.local_addr)
        finally:
            patience.cancel()
        self._node.connected()
        if reporter.folder and settings.shared_output != "other":
            reporter.show(
                f"logs are in {reporter.folder}{', and likewise for each node' * bool(settings.shared_output)}"
            )

    def _serve_metrics(self) -> None:
        if address := self._settings.metrics_addr:
            from ftrun.agent.reporting import metrics

            run_id, node = self._settings.rendezvous.job_id, self._me.member.node
            shown = metrics.Metrics(run_id, node, self._node.last_progress, self._context.current_plan)
            self._client.subscribe(shown.plan_changed)
            self._reporter.subscribe(shown.hear)
            metrics.serve(address, shown, is_healthy=lambda: time.monotonic() - self._decided_at < _STUCK_LOOP_S)

    async def _open_journal(self) -> None:
        settings, rendezvous, me = self._settings, self._settings.rendezvous, self._me.member
        try:
            make = partial(make_log_folder, settings.logs.directory, rendezvous.job_id, os.environ)
            folder = await self._context.logs.call(make, 30)
        except OSError as error:
            raise UsageError(f"cannot make a log folder: {error}; choose another --log-dir") from None
        if folder:
            self._reporter.open_journal(folder)
        started = journal.Started(
            version=__version__,
            member=me.id,
            node=line(me.node),
            run_id=line(rendezvous.job_id),
            command=[line(word) for word in (settings.command.target, *settings.command.args)],
            cwd=line(os.getcwd()),
            log_folder=line(str(folder)) if folder else None,
            nproc=settings.nproc,
            store=rendezvous.store,
            endpoints=[str(endpoint) for endpoint in rendezvous.endpoints],
            scheduler_job=settings.scheduler_job and line(settings.scheduler_job),
        )
        self._reporter.record(started)


def timing_of(settings: Settings) -> Timing:
    rendezvous = settings.rendezvous
    return Timing(
        node_timeout_s=rendezvous.node_timeout_s,
        join_timeout_s=rendezvous.join_timeout_s,
        last_call_s=rendezvous.last_call_s,
        lagging_mount_s=settings.deadlines.lagging_mount_s,
        stale_mount_s=settings.deadlines.stale_mount_s,
        stuck_s=Timing.stuck_s + settings.shutdown_timeout_s + settings.gpu_release_timeout_s,
        restart_delay_s=settings.restart_delay_s,
        stragglers_s=settings.deadlines.proof_s,
        trial_s=settings.deadlines.trial_s,
        expected_nodes=rendezvous.expected_nodes,
    )


def member_of(settings: Settings, member_id: str) -> Member:
    rendezvous = settings.rendezvous
    config = JobConfig(
        min_nodes=rendezvous.min_nodes,
        max_nodes=rendezvous.max_nodes,
        node_multiple=rendezvous.node_multiple,
        max_restarts=settings.max_restarts,
        max_restarts_without_progress=settings.max_restarts_without_progress,
        checkpoints=settings.checkpoint_dir is not None,
        static=rendezvous.static,
        autosave=settings.autosave,
        restart_on_nan=settings.restart_on_nan,
        node_check=settings.node_check,
        user=identity.user_name(),
        has_default_id=rendezvous.job_id == DEFAULT_JOB_ID,
    )
    return Member(
        id=member_id,
        node=rendezvous.node_name or socket.gethostname(),
        address="",
        config=config,
        nproc=settings.nproc,
        role=settings.role,
        script=describe_script(settings.command),
        folder=f"{zlib.crc32(os.fsencode(settings.checkpoint_dir or '')):08x}",
        node_rank=rendezvous.node_rank,
        returns=rendezvous.nodes_return,
    )
