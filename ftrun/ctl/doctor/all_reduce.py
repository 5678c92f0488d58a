"""A real all-reduce among the nodes and, if it fails, smaller ones that tell which node is at fault."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ftrun.agent.rank_specs import public_environment
from ftrun.ctl.doctor.findings import Finding
from ftrun.ctl.doctor.peers import Line
from ftrun.node.ports import PortReservation
from ftrun.words import plural

FIX = "check its firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or leave it out (sbatch --exclude)"
_PAIR_ROUNDS = 4
Trial = Callable[[Sequence[Sequence[int]]], Mapping[int, str]]  # runs groups of nodes at once; gives each one's error


class Order(Struct, tag=True):
    host: str
    port: int
    first_rank: int
    size: int
    on_gpus: bool
    timeout_s: float


class Outcome(Struct):
    error: str = ""
    gpus: int = 0
    port: int = 0  # free on that node


class Reducer:
    """This node's part, in a process of its own."""

    def __init__(self, python: str) -> None:
        ours, theirs = socket.socketpair()
        self._line = Line(ours)
        with theirs:
            self._process = subprocess.Popen(
                [python, "-c", Path(__file__).with_name("reducer.py").read_text(), str(theirs.fileno())],
                env=public_environment() | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ready(self, deadline: float, timeout_s: float) -> Outcome:
        """Has torch been imported by the deadline, and does an all-reduce work on this node alone?"""
        outcome = self._line.receive(Outcome, deadline) or Outcome("importing torch crashed, or took too long")
        reservation = PortReservation("")
        reservation.release()
        alone = Order("127.0.0.1", reservation.port, 0, outcome.gpus or 1, bool(outcome.gpus), timeout_s)
        return Outcome(outcome.error or self.carry_out(alone).error, outcome.gpus, reservation.port)

    def carry_out(self, order: Order) -> Outcome:
        self._line.send(order)
        return self._line.receive(Outcome, time.monotonic() + order.timeout_s + 5) or Outcome("its ranks do not end")

    def close(self) -> None:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(5)


def examine(names: Sequence[str], ready: Mapping[int, Outcome], trial: Trial, on_gpus: bool) -> Iterator[Finding]:
    """Nodes go by their index in `names`."""
    able = [node for node, outcome in ready.items() if not outcome.error]
    for node in ready.keys() - able:
        fix = "mend torch, the GPUs or the network settings there, or leave it out (sbatch --exclude)"
        yield Finding("all-reduce", "fail", f"cannot take part: {ready[node].error}", fix, (names[node],))
    errors = trial([able]) if len(able) > 1 else {}
    if any(errors.values()):
        yield from _blame(names, able, errors, trial)
    elif able:
        ranks = sum(ready[node].gpus for node in able) if on_gpus else len(able)
        summary = f"{plural(ranks, 'rank')} got the right sum over {'NCCL' if on_gpus else 'gloo'}"
        yield Finding("all-reduce", "ok", summary, "", tuple(names[node] for node in able))


def _blame(names: Sequence[str], nodes: list[int], errors: Mapping[int, str], trial: Trial) -> Iterator[Finding]:
    """A node is at fault if it fails with a partner that has worked with another."""
    sound, guilty = list[int](), dict[int, str]()
    for turn in range(_PAIR_ROUNDS if len(nodes) > 2 else 0):
        unknown = [node for node in nodes if node not in sound and node not in guilty]
        if not unknown:
            break
        ring = unknown[turn % len(unknown) :] + unknown[: turn % len(unknown)]
        pairs = list(zip(sound, unknown, strict=False) if sound else zip(ring[::2], ring[1::2], strict=False))
        outcome = trial(pairs)
        for partner, node in pairs:
            if not (error := outcome[node] or outcome[partner]):
                sound += [proven for proven in (partner, node) if proven not in sound]
            elif partner in sound:
                guilty[node] = f"cannot take part: it fails with {names[partner]}, which works with others ({error})"
    for node, summary in guilty.items():
        yield Finding("all-reduce", "fail", summary, FIX, (names[node],))
    unknown = [node for node in nodes if node not in sound and node not in guilty]
    if unknown or not guilty:
        error = next(filter(None, errors.values()))
        summary = f"the all-reduce failed ({error}), and trials in pairs do not single out one of these nodes"
        fix = "check the firewall between them, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or raise --timeout"
        yield Finding("all-reduce", "fail", summary, fix, tuple(names[node] for node in unknown or nodes))
    if guilty:
        yield Finding("all-reduce", "ok", "works in pairs", "", tuple(names[node] for node in sorted(sound)))
