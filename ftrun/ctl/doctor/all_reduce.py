"""The doctor's all-reduce. It runs the trials of --node-check, with the same tester and the same search in pairs.

Unlike --node-check, it begins with each node alone and then all nodes together. So it also tests a single machine, and
finds a firewall between two nodes that would never have been paired.
"""

from __future__ import annotations

import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ftrun.agent.rank_specs import public_environment
from ftrun.ctl.doctor.findings import Finding
from ftrun.ctl.doctor.peers import SLACK_S, PeerGroup
from ftrun.node.ports import PortReservation
from ftrun.node.trials.messages import Order, Result
from ftrun.node.trials.tester import Tester
from ftrun.rendezvous.protocol import pairing
from ftrun.rendezvous.protocol.records import TesterOffer, Trial
from ftrun.words import plural

_ALONE_FIX = "mend torch, the GPUs or the network settings there, or leave it out (sbatch --exclude)"
_GUILTY_FIX = "check its firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or leave it out (sbatch --exclude)"
_UNPROVEN_FIX = "check the firewall between them, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or raise --timeout"


class Reducer(Tester):
    """This node's part in the trials. A node goes by its place in the roster, since two may have the same name."""

    def __init__(self, python: str, peers: PeerGroup, timeout_s: float) -> None:
        super().__init__(python, public_environment(), self._spawn)
        self._peers, self._timeout_s, self._port = peers, timeout_s, PortReservation("")

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str], fd: int) -> None:
        null = subprocess.DEVNULL
        self._process = subprocess.Popen(
            argv, env=env, stdin=null, stdout=null, stderr=null, pass_fds=[fd], start_new_session=True
        )

    def close(self) -> None:
        self._port.release()
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(5)

    def try_alone(self, imported_by: float) -> TesterOffer | Finding:
        """Run a trial on this node alone. Returns its offer to take part in more, or else the reason why it cannot."""
        imported, port = self.await_import(imported_by), self._port.port
        ranks = imported.gpus or 1
        alone = Order("127.0.0.1", port, 0, ranks, ranks, bool(imported.gpus), self._timeout_s)
        if error := imported.error or self.carry_out(alone).error:
            return Finding("all-reduce", "fail", f"cannot take part: {error}", _ALONE_FIX)
        return TesterOffer(gpus=imported.gpus, port=port)

    def try_together(self, offers: Mapping[str, TesterOffer]) -> Iterator[Finding]:
        """Run one trial among the nodes that have made an offer, and then more in pairs if it fails.

        All nodes must call this, with the same offers, and all get the same findings.
        """
        nodes, names = list(offers), {node: self._peers.roster.names[int(node)] for node in offers}
        on_gpus = all(offer.gpus for offer in offers.values())
        found, trials, number = pairing.Findings(), defaultdict[str, list[Trial]](list), 1
        groups = [tuple(sorted(nodes))] if len(nodes) > 1 else []
        while groups:
            take_part = partial(self._take_part, groups, offers, on_gpus)
            results = self._peers.everyones(Result, take_part, self._timeout_s + SLACK_S)
            for group in groups:
                for node in group:
                    trials[node].append(pairing.trial_of(results[int(node)] or Result("it fell silent"), number, group))
            if number == 1 and not any(own[0].error for own in trials.values()):
                break  # slowness alone is no reason to search, since the doctor may share its nodes with other work
            found, number = pairing.judge(trials, names, on_gpus), number + 1
            groups = pairing.next_groups(nodes, found, number)
        if found.problem:
            yield from _blame(found, names)
        elif nodes:
            ranks = sum(offer.gpus for offer in offers.values()) if on_gpus else len(nodes)
            summary = f"{plural(ranks, 'rank')} got the right sum over {'NCCL' if on_gpus else 'gloo'}"
            yield Finding("all-reduce", "ok", summary, "", tuple(names.values()))

    def _take_part(self, groups: Sequence[pairing.Group], offers: Mapping[str, TesterOffer], on_gpus: bool) -> Result:
        me = str(self._peers.place)
        for group in groups:
            if me in group:
                address = self._peers.roster.addresses[int(group[0])]
                meeting = pairing.meeting_of({node: offers[node] for node in group}, address, on_gpus)
                return self.carry_out(pairing.order_for(me, meeting, address, on_gpus, self._timeout_s))
        return Result()  # this node sits the round out


def _blame(found: pairing.Findings, names: Mapping[str, str]) -> Iterator[Finding]:
    """Put into words what the trials in pairs have shown, after the trial of all nodes failed."""
    nodes = list(names)
    for node, why in found.guilty.items():
        yield Finding("all-reduce", "fail", f"cannot take part: {why}", _GUILTY_FIX, (names[node],))
    if (unproven := found.unproven(nodes)) or not found.guilty:
        summary = f"the all-reduce failed ({found.problem}), and trials in pairs do not single out one of these nodes"
        yield Finding("all-reduce", "fail", summary, _UNPROVEN_FIX, tuple(names[node] for node in unproven or nodes))
    if found.guilty and found.sound:
        yield Finding("all-reduce", "ok", "works in pairs", "", tuple(names[it] for it in nodes if it in found.sound))
