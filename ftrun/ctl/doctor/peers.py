"""How the doctor's ranks talk: each has a line to rank 0. The lines carry typed JSON, and no commands."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from ftrun.node.json_line import JsonConnection
from ftrun.rendezvous.stores.tcp import sockets

_HELLO_S = 2.0


@dataclass(frozen=True)
class DoctorPeer:
    """Another node's doctor, and the line to it."""

    name: str
    address: str
    line: JsonConnection


@dataclass
class PeerGroup:
    """This node's lines to the other doctors. The first node has one to each, and the others one to the first."""

    name: str  # of this node
    others: list[DoctorPeer] = field(default_factory=list)  # on the first node
    first: DoctorPeer | None = None  # on the others


class _Hello(msgspec.Struct):
    job_id: str
    node: str


def connect_ranks(name: str, environ: Mapping[str, str], timeout_s: float) -> PeerGroup:
    """Connect each rank to rank 0. Raises OSError if rank 0 cannot be reached."""
    hello, port = _Hello(environ["TORCHELASTIC_RUN_ID"], name), int(environ["MASTER_PORT"])
    deadline = time.monotonic() + timeout_s
    if environ["RANK"] != "0":
        return PeerGroup(name, first=_join(hello, environ["MASTER_ADDR"], port, deadline))
    others, count = list[DoctorPeer](), int(environ["WORLD_SIZE"]) - 1
    with sockets.listen("", port) as listener:
        while len(others) < count and (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with suppress(OSError):
                connection, address = listener.accept()
                line = JsonConnection(connection)
                theirs = line.receive(_Hello, time.monotonic() + _HELLO_S)
                if theirs and theirs.job_id == hello.job_id:
                    line.send(hello)
                    others.append(DoctorPeer(theirs.node, address[0].removeprefix("::ffff:"), line))
    return PeerGroup(name, sorted(others, key=lambda peer: peer.name))


def _join(hello: _Hello, host: str, port: int, deadline: float) -> DoctorPeer:
    while time.monotonic() < deadline:
        with suppress(OSError):
            line = JsonConnection(socket.create_connection((host, port), 5))
            line.send(hello)
            if theirs := line.receive(_Hello, deadline):
                return DoctorPeer(theirs.node, host, line)
        time.sleep(0.1)
    raise OSError(f"{hello.node} cannot reach port {port} of the first node, {host}")
