"""Putting an agent together."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Collection

from ftrun import __version__
from ftrun.agent.control import attend
from ftrun.agent.loop import Agent
from ftrun.agent.machine import Machine
from ftrun.agent.reporting.notifier import Notifier
from ftrun.agent.reporting.reporter import Reporter
from ftrun.agent.signals import Signals
from ftrun.errors import EXIT_SIGNAL_BASE, FtrunError, UsageError
from ftrun.journal.places import make_log_folder
from ftrun.node.offloop import OffLoop
from ftrun.node.processes import identity
from ftrun.node.processes.children import Children
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.protocol.inputs import Timing
from ftrun.rendezvous.protocol.records import JobConfig, Member
from ftrun.rendezvous.stores.contract import Store
from ftrun.settings import Rendezvous, Settings


def serve(settings: Settings, stops: Collection[int], from_guard: int) -> int:
    """The agent's whole life. Returns its exit code."""
    loop = asyncio.new_event_loop()  # not asyncio.run, which would wait for a DNS lookup that hangs
    asyncio.set_event_loop(loop)
    reporter = Reporter(settings.shared_output, settings.journal_copy)
    try:
        return loop.run_until_complete(_serve(settings, stops, from_guard, reporter))
    except FtrunError as error:
        return reporter.left(error.exit_code, str(error))
    finally:
        reporter.close()


async def _serve(settings: Settings, stops: Collection[int], from_guard: int, reporter: Reporter) -> int:
    children = Children()
    machine = Machine(settings, children, reporter)
    notifier = (
        Notifier(settings.on_event, settings.rendezvous.job_id, children, reporter) if settings.on_event else None
    )
    if notifier:
        reporter.listeners.append(notifier.hear)
    timing = timing_of(settings)
    me = member_of(settings, identity.member_id())
    agent = Agent(me, timing, open_store(settings.rendezvous, me.id, timing), machine, reporter)
    setting_up = asyncio.create_task(_set_up(settings, me, machine, agent, reporter))
    background: list[asyncio.Task[None]] = []  # the loop itself keeps no task alive
    stopped_by = 0

    def on_signal(number: int, delivered: bool) -> None:
        nonlocal stopped_by
        if number not in stops and number != signal.SIGKILL:
            machine.pass_on(number, delivered)
        elif setting_up.cancel():
            stopped_by = number
        else:
            agent.stop(number, delivered)

    signals = Signals(stops, from_guard, settings.signals_may_reach_ranks, on_signal)
    machine.stop_is_coming = lambda: not signals.undecided.isdisjoint(stops)
    try:
        await setting_up
        if reporter.folder:
            background.append(asyncio.create_task(attend(reporter.folder, agent, machine.last_progress, reporter)))
        return await agent.run()
    except asyncio.CancelledError:
        return reporter.left(EXIT_SIGNAL_BASE + stopped_by, f"stopped by {signal.Signals(stopped_by).name}")
    finally:
        await agent.close()
        if notifier:
            await notifier.close()


async def _set_up(settings: Settings, me: Member, machine: Machine, agent: Agent, reporter: Reporter) -> None:
    rendezvous, log_dir = settings.rendezvous, settings.logs.directory
    for notice in settings.notices:
        reporter.say_of_all(notice)
    if settings.metrics_addr:
        from ftrun.agent.reporting import metrics

        shown = metrics.Metrics(rendezvous.job_id, me.node, machine.last_progress)
        metrics.serve(settings.metrics_addr, shown, lambda: agent.ticked_at)
        reporter.listeners.append(shown.hear)
    try:
        folder = await OffLoop("the log folder").call(
            lambda: make_log_folder(log_dir, rendezvous.job_id, os.environ), 30
        )
    except OSError as error:
        raise UsageError(f"cannot make a log folder: {error}; choose another --log-dir") from None
    reporter.begin(
        folder,
        version=__version__,
        member=me.id,
        node=me.node,
        run_id=rendezvous.job_id,
        command=[settings.command.target, *settings.command.args],
        cwd=os.getcwd(),
        log_folder=folder and str(folder),
        nproc=settings.nproc,
        store=rendezvous.store,
        endpoints=[str(endpoint) for endpoint in rendezvous.endpoints],
        slurm_job=settings.scheduler_job,
    )
    await machine.open(folder)
    await agent.connect(rendezvous.local_addr)


def timing_of(settings: Settings) -> Timing:
    rendezvous = settings.rendezvous
    return Timing(
        node_timeout_s=rendezvous.node_timeout_s,
        join_timeout_s=rendezvous.join_timeout_s,
        last_call_s=rendezvous.last_call_s,
        stuck_s=Timing.stuck_s + settings.shutdown_timeout_s + settings.gpu_release_timeout_s,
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
    )
    return Member(
        id=member_id,
        node=rendezvous.node_name or socket.gethostname(),
        address="",
        config=config,
        nproc=settings.nproc,
        role=settings.role,
        node_rank=rendezvous.node_rank,
    )


def open_store(rendezvous: Rendezvous, member_id: str, timing: Timing) -> Store:
    """Each store's imports are paid for only by the jobs that use it."""
    common = rendezvous.job_id, member_id, timing.lease_s, rendezvous.connect_timeout_s
    if rendezvous.store == "etcd":
        from ftrun.rendezvous.stores.etcd.store import EtcdStore

        return EtcdStore(rendezvous.endpoints, rendezvous.credentials, rendezvous.etcd_prefix, *common)
    if rendezvous.store == "tcp":
        from ftrun.rendezvous.stores.tcp.store import TcpStore

        # People give the host `localhost`, and the other nodes its real address.
        everywhere = not is_loopback(rendezvous.local_addr or "")
        return TcpStore(rendezvous.endpoints[0], rendezvous.endpoint_option, rendezvous.is_host, *common, everywhere)
    from ftrun.rendezvous.stores.inprocess import MemoryStore

    return MemoryStore(member_id)
