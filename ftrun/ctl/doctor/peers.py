"""How the doctors on several nodes tell each other what they have found.

They have one way to talk, `PeerGroup.everyones`, in which each gives a value and gets those of all. No doctor gives
another an order: each works out the next step from the same values. torch's collectives would not do, since torch may
be what is broken.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, field

from ftrun.node.json_line import JsonConnection
from ftrun.rendezvous.stores.tcp import sockets

T = TypeVar("T")
SLACK_S = 10.0
_HELLO_S = 2.0


class LostTouch(Exception):
    """The first node's doctor no longer answers."""


class _Hello(Struct):
    job_id: str
    node: str


class Roster(Struct):
    """The nodes that have come, with the first node first. The token is random, and tells this run from any other."""

    names: list[str]
    addresses: list[str]
    token: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")] = field(default_factory=lambda: os.urandom(8).hex())


@dataclass(frozen=True)
class PeerGroup:
    """This node among the doctors. The first node has a line to each of the others, which have one line to it."""

    roster: Roster
    place: int = 0  # this node's index in the roster
    lines: Sequence[JsonConnection] = ()

    def everyones(self, kind: type[T], work: Callable[[], T], within_s: float) -> list[T | None]:
        """Do the work, and return what it gave on each node, or None for a node that was not done in time.

        All nodes must call this together. It raises LostTouch if the first node, which passes the values on, is gone.
        """
        deadline, own = time.monotonic() + within_s, work()
        if self.place == 0:
            values = [own, *(line.receive(kind, deadline) for line in self.lines)]
            for line in self.lines:
                line.send(values)
            return values
        self.lines[0].send(own)
        one: Any = kind
        if passed_on := self.lines[0].receive(list[one | None], deadline + within_s):
            return passed_on
        raise LostTouch


def connect_ranks(name: str, environ: Mapping[str, str], timeout_s: float) -> PeerGroup:
    """Connect each rank to rank 0. Raises OSError if rank 0 cannot be reached."""
    hello, port = _Hello(environ["TORCHELASTIC_RUN_ID"], name), int(environ["MASTER_PORT"])
    if environ["RANK"] != "0":
        return _join(hello, environ["MASTER_ADDR"], port, timeout_s)
    deadline, others = time.monotonic() + timeout_s, list[tuple[str, str, JsonConnection]]()
    with sockets.listen("", port) as listener:
        while len(others) + 1 < int(environ["WORLD_SIZE"]) and (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with suppress(OSError):
                connection, address = listener.accept()
                line = JsonConnection(connection)
                theirs = line.receive(_Hello, time.monotonic() + _HELLO_S)
                if theirs and theirs.job_id == hello.job_id:
                    others.append((theirs.node, address[0].removeprefix("::ffff:"), line))
    others.sort(key=lambda other: other[0])
    roster = Roster([name, *(it[0] for it in others)], ["127.0.0.1", *(it[1] for it in others)])
    lines = [line for _, _, line in others]
    for place, line in enumerate(lines, start=1):
        line.send((roster, place))
    return PeerGroup(roster, 0, lines)


def _join(hello: _Hello, host: str, port: int, timeout_s: float) -> PeerGroup:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(OSError):
            line = JsonConnection(socket.create_connection((host, port), 5))
            line.send(hello)
            # The first node answers once all have come, or once its own wait for them is over.
            if welcome := line.receive(tuple[Roster, int], time.monotonic() + timeout_s + SLACK_S):
                roster, place = welcome
                roster.addresses[0] = host  # the first node does not know by which address we reach it
                return PeerGroup(roster, place, [line])
        time.sleep(0.1)
    raise OSError(f"{hello.node} cannot reach port {port} of the first node, {host}")
