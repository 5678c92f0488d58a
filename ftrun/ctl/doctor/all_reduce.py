"""A real all-reduce among the nodes and, if it fails, smaller ones that tell which node is at fault."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from ftrun.agent.rank_specs import public_environment
from ftrun.ctl.doctor.findings import Finding
from ftrun.node.ports import PortReservation
from ftrun.node.trials.messages import Order, Result
from ftrun.node.trials.tester import Tester
from ftrun.rendezvous.protocol import pairing
from ftrun.rendezvous.protocol.records import Trial
from ftrun.words import plural

FIX = "check its firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or leave it out (sbatch --exclude)"
RunGroups = Callable[[Sequence[Sequence[int]]], Mapping[int, Result]]  # all at once


class Readiness(Struct):
    """Whether a node can take part in the all-reduce, and with what."""

    error: str
    gpus: int
    port: int  # reserved on that node


class Reducer(Tester):
    """This node's tester for the doctor, with a port reserved for its trials."""

    def __init__(self, python: str) -> None:
        super().__init__(python, public_environment(), self._spawn)
        self._port = PortReservation("")

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str], fd: int) -> None:
        null = subprocess.DEVNULL
        self._process = subprocess.Popen(
            argv, env=env, stdin=null, stdout=null, stderr=null, pass_fds=[fd], start_new_session=True
        )

    def ready(self, deadline: float, timeout_s: float) -> Readiness:
        """Has torch been imported by the deadline, and does a trial work on this node alone?"""
        imported, port = self.await_import(deadline), self._port.port
        ranks = imported.gpus or 1
        alone = Order("127.0.0.1", port, 0, ranks, ranks, bool(imported.gpus), timeout_s)
        return Readiness(imported.error or self.carry_out(alone).error, imported.gpus, port)

    def close(self) -> None:
        self._port.release()
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(5)


def examine(names: Sequence[str], ready: Mapping[int, Readiness], run: RunGroups, on_gpus: bool) -> Iterator[Finding]:
    """Run one all-reduce among all nodes that are ready, and yield the findings. Nodes go by their index in `names`."""
    able = [node for node, readiness in ready.items() if not readiness.error]
    for node in ready.keys() - able:
        fix = "mend torch, the GPUs or the network settings there, or leave it out (sbatch --exclude)"
        yield Finding("all-reduce", "fail", f"cannot take part: {ready[node].error}", fix, (names[node],))
    results = run([able]) if len(able) > 1 else {}
    if any(result.error for result in results.values()):
        yield from _blame({str(node): names[node] for node in able}, results, run, on_gpus)
    elif able:
        ranks = sum(ready[node].gpus for node in able) if on_gpus else len(able)
        summary = f"{plural(ranks, 'rank')} got the right sum over {'NCCL' if on_gpus else 'gloo'}"
        yield Finding("all-reduce", "ok", summary, "", tuple(names[node] for node in able))


def _blame(names: Mapping[str, str], results: Mapping[int, Result], run: RunGroups, on_gpus: bool) -> Iterator[Finding]:
    """Find the node at fault by trials in pairs.

    `results` are of all nodes together, which counts as the first round.
    """
    nodes, trials = list(names), {node: list[Trial]() for node in names}
    groups, number = [tuple(sorted(nodes))], 1
    while True:
        for group in groups:
            for node in group:
                trials[node].append(pairing.trial_of(results[int(node)], number, group))
        found, number = pairing.judge(trials, names, on_gpus), number + 1
        if not (groups := pairing.next_groups(nodes, found, number)):
            break
        results = run([list(map(int, group)) for group in groups])
    for node, why in found.guilty.items():
        yield Finding("all-reduce", "fail", f"cannot take part: {why}", FIX, (names[node],))
    if (unproven := found.unproven(nodes)) or not found.guilty:
        summary = f"the all-reduce failed ({found.problem}), and trials in pairs do not single out one of these nodes"
        fix = "check the firewall between them, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or raise --timeout"
        yield Finding("all-reduce", "fail", summary, fix, tuple(names[node] for node in unproven or nodes))
    if found.guilty and found.sound:
        yield Finding("all-reduce", "ok", "works in pairs", "", tuple(names[it] for it in nodes if it in found.sound))
