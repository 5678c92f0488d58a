"""The life of one srun task: meet the others, run this node's agent, and keep the job's etcd up around it."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_SIGNAL_BASE, MachineError
from ftrun.outcome import Outcome
from ftrun.schedulers.interface import RunAgent
from ftrun.schedulers.slurm import survival
from ftrun.schedulers.slurm.meeting import Meeting, etcd_version
from ftrun.schedulers.slurm.record import ETCD_MEMBERS, StepRecord
from ftrun.schedulers.slurm.step import SlurmStep
from ftrun.settings import Rendezvous, Settings
from ftrun.text import say

if TYPE_CHECKING:
    from ftrun.schedulers.slurm.etcd_member import EtcdMember

_ETCD_START_S = 60.0
_VERDICT_S = 5.0


def run(settings: Settings, step: SlurmStep, run_agent: RunAgent, on_joining: Callable[[StepRecord], None]) -> Outcome:
    """Settle the store with the other tasks, and run the agent. `on_joining` is called if the job is another step's."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # meant for ranks, and there are none yet
        signal.signal(number, lambda *_: None)
    meeting = Meeting(settings, step, os.environ, say)
    record = meeting.hold()
    if record is None:
        return run_agent(replace(settings, rendezvous=replace(settings.rendezvous, node_rank=None)))
    settings = replace(settings, rendezvous=_on_store(settings.rendezvous, record, step))
    founder, member = record.step == step.number, None
    if not founder:
        on_joining(record)
    try:
        if step.node in record.nodes[: len(record.peers)]:
            member = _start_member(record, step)
        may_lose_nodes = founder and record.min_nodes < len(step.nodes)
        if may_lose_nodes and step.node_index == 0 and (warning := survival.warning(os.environ)):
            say(warning)
        outcome = run_agent(settings)
        if member and not member.is_reserve():
            _linger(member, settings, record, step, outcome.exit_code)
        return outcome
    finally:
        serves = (member is not None and not member.is_reserve()) or settings.rendezvous.is_host
        if member:
            member.stop()
        if serves and not record.answers():  # the last to leave, who may be of another step than the key
            name = Path(record.key_file).parent.name if record.key_file else meeting.folder.name
            shutil.rmtree(meeting.folder.with_name(name), ignore_errors=True)
        if not founder and step.node_index == 0:
            shutil.rmtree(meeting.folder, ignore_errors=True)


def _on_store(wanted: Rendezvous, record: StepRecord, step: SlurmStep) -> Rendezvous:
    """The rendezvous settings for the store that the record describes."""
    founder, node_rank = record.step == step.number, wanted.node_rank
    if not founder:
        node_rank = record.nodes.index(step.node) if step.node in record.nodes else None
    members, reserves = record.endpoints[:ETCD_MEMBERS], record.endpoints[ETCD_MEMBERS:]
    first = step.node_index % len(members)  # spreads the agents over etcd's members
    return replace(
        wanted,
        job_id=record.job_id,
        store=record.store,
        endpoints=members[first:] + members[:first] + reserves,
        credentials=record.credentials,
        is_host=record.store == "tcp" and founder and step.node_index == 0,
        min_nodes=record.min_nodes,
        max_nodes=record.max_nodes,
        node_rank=node_rank,
        connect_timeout_s=wanted.join_timeout_s if record.store == "tcp" else _ETCD_START_S,
    )


def _start_member(record: StepRecord, step: SlurmStep) -> EtcdMember | None:
    """Start this node's member of etcd. Returns None if it cannot serve and the job can do without it."""
    from ftrun.schedulers.slurm.etcd_member import EtcdMember

    index = record.nodes.index(step.node)
    as_reserve = index >= ETCD_MEMBERS or record.step != step.number
    try:
        return EtcdMember(record, index, version, as_reserve) if (version := etcd_version()) else None
    except OSError as error:
        if as_reserve:
            return None
        raise MachineError(f"cannot start etcd on {step.node}: {error}; {_without_etcd(record)}") from None


def _without_etcd(record: StepRecord) -> str:
    """The options that avoid etcd. They include --nnodes, or c10d would mean one node, as under torchrun."""
    sizes = dict.fromkeys(map(str, (record.min_nodes, record.max_nodes)))
    return f"--rdzv-backend=c10d --nnodes={':'.join(sizes)} does without it"


def _linger(member: EtcdMember, settings: Settings, record: StepRecord, step: SlurmStep, code: int) -> None:
    """Keep this node's member of etcd running while other agents have yet to see the verdict, or train on."""
    from ftrun.rendezvous.stores.etcd.job import members_prefix

    if code == EXIT_MACHINES_FAILED and (words := member.last_words()) is not None:
        say(f"etcd had ended on {step.node} ({words}); {_without_etcd(record)}")
    began, told = time.monotonic(), False
    stops = {signal.Signals[name] for name in settings.stop_signals}

    def give_up() -> bool:
        nonlocal told
        waited_s, is_signalled = time.monotonic() - began, not stops.isdisjoint(signal.sigpending())
        if code > EXIT_SIGNAL_BASE:  # this node was told to go, so it stays only while the others may be stopping too
            return is_signalled or waited_s > settings.shutdown_timeout_s + _VERDICT_S
        if waited_s > 2 * _VERDICT_S and not told:
            told = True
            say(f"{step.node} keeps its member of the job's etcd running until the other nodes are done")
        return is_signalled

    member.serve_while_needed(members_prefix(settings.rendezvous.etcd_prefix, settings.rendezvous.job_id), give_up)
