"""How the doctors of several nodes talk: each has a line to the first. The lines carry typed JSON, and no commands."""

from __future__ import annotations

import socket
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.errors import MachineError
from ftrun.rendezvous.addresses import advertised
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.tcp import sockets
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm.step import Step
from ftrun.settings import Rendezvous

T = TypeVar("T")
_PORTS = range(19000, 20000)  # below the agents'
_MAX_MESSAGE_BYTES = 4 << 20
_HELLO_S = 2.0


class Line:
    """To another process. A message that is late, or is not what was expected, ends it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._pending = connection, bytearray()

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.connection.settimeout(5)
            self.connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self, kind: type[T], deadline: float) -> T | None:
        with suppress(OSError, *MALFORMED):
            while b"\n" not in self._pending and len(self._pending) < _MAX_MESSAGE_BYTES:
                self.connection.settimeout(max(0.001, deadline - time.monotonic()))
                if not (chunk := self.connection.recv(1 << 16)):
                    break
                self._pending += chunk
            row, _, self._pending = self._pending.partition(b"\n")
            return msgspec.json.decode(row, type=kind)
        self.connection.close()
        return None


@dataclass(frozen=True)
class Peer:
    name: str
    address: str
    line: Line


@dataclass
class Circle:
    name: str  # of this node
    others: list[Peer] = field(default_factory=list)  # on the first node
    first: Peer | None = None  # on the others
    absent: list[str] = field(default_factory=list)


class _Hello(msgspec.Struct):
    meeting: str
    node: str


def meet_in_step(step: Step, timeout_s: float) -> Circle:
    meeting = f"{step.cluster}.{step.job}.{step.requeues}.{step.number}"
    port = _PORTS[zlib.crc32(meeting.encode()) % len(_PORTS)]
    if step.node_index:
        first = Endpoint(control.address_of(step.nodes[0]), port)
        return _join(step.node, meeting, step.nodes[0], first, timeout_s)
    with _listen(port) as listener:
        others = _admit(listener, meeting, len(step.nodes) - 1, timeout_s)
    others.sort(key=lambda each: each.name)
    present = {step.node, *(each.name for each in others)}
    return Circle(step.node, others, absent=[node for node in step.nodes if node not in present])


def meet_on_etcd(rendezvous: Rendezvous, nodes: int, timeout_s: float) -> Circle:
    from ftrun.ctl.doctor import etcd

    name = socket.gethostname()
    with _listen(0) as listener:
        ours = msgspec.json.encode((name, Endpoint(_own_address(rendezvous), listener.getsockname()[1])))
        lease, standing = etcd.claim_first_place(rendezvous, ours, timeout_s)
        try:
            if standing != ours:
                return _join(
                    name, rendezvous.job_id, *msgspec.json.decode(standing, type=tuple[str, Endpoint]), timeout_s
                )
            others = _admit(listener, rendezvous.job_id, nodes - 1, timeout_s)
        finally:
            etcd.release(rendezvous, lease)
    return Circle(name, others, absent=[f"node {number} of {nodes}" for number in range(len(others) + 2, nodes + 1)])


def _own_address(rendezvous: Rendezvous) -> str:
    for endpoint in rendezvous.endpoints:
        with suppress(OSError), socket.create_connection((endpoint.host, endpoint.port), 2) as probe:
            return advertised(endpoint, probe.getsockname()[0])
    return socket.gethostname()


def _listen(port: int) -> socket.socket:
    try:
        return sockets.listen("", port)
    except OSError as error:
        raise MachineError(f"cannot listen on port {port} ({error.strerror}); a new srun picks another") from None


def _admit(listener: socket.socket, meeting: str, count: int, timeout_s: float) -> list[Peer]:
    others, deadline = list[Peer](), time.monotonic() + timeout_s
    while len(others) < count and (left_s := deadline - time.monotonic()) > 0:
        listener.settimeout(left_s)
        with suppress(OSError):
            connection, address = listener.accept()
            line = Line(connection)
            hello = line.receive(_Hello, time.monotonic() + _HELLO_S)
            if hello and hello.meeting == meeting:
                others.append(Peer(hello.node, address[0].removeprefix("::ffff:"), line))
    return others


def _join(name: str, meeting: str, first_name: str, first: Endpoint, timeout_s: float) -> Circle:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            line = Line(socket.create_connection((first.host, first.port), min(timeout_s, 5)))
        except OSError as error:
            if time.monotonic() > deadline:
                raise MachineError(f"{name} cannot reach {first_name} at {first} ({error})") from None
            time.sleep(0.1)
        else:
            line.send(_Hello(meeting, name))
            return Circle(name, first=Peer(first_name, first.host, line))
