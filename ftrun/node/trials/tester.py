"""Giving orders to the program that runs this node's trials."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ftrun.node.json_line import JsonConnection
from ftrun.node.trials.messages import Order, Result

SLACK_S = 5.0
Spawn = Callable[[Sequence[str], Mapping[str, str], int], object]  # arguments, environment, a descriptor to pass


class Tester:
    """Starts `program.py`, and gives it orders. Every call blocks. Whoever spawns the program must also end it."""

    def __init__(self, python: str, environ: Mapping[str, str], spawn: Spawn) -> None:
        ours, theirs = socket.socketpair()
        self._line = JsonConnection(ours)
        with theirs:
            argv = [python, "-c", Path(__file__).with_name("program.py").read_text(), str(theirs.fileno())]
            spawn(argv, {**environ, "OMP_NUM_THREADS": "1"}, theirs.fileno())

    @property
    def answers(self) -> bool:
        return self._line.connection.fileno() >= 0

    def await_import(self, deadline: float) -> Result:
        return self._line.receive(Result, deadline) or Result("importing torch crashed, or took too long")

    def carry_out(self, order: Order) -> Result:
        self._line.send(order)
        return self._line.receive(Result, time.monotonic() + order.timeout_s + SLACK_S) or Result(
            "its test never ended"
        )
