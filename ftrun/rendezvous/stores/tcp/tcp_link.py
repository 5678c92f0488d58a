"""The two ends of the way between a member and the host: inside the host's own agent, and from any other."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Protocol

from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.tcp import tcp_messages
from ftrun.rendezvous.stores.tcp.tcp_host import Host
from ftrun.rendezvous.stores.tcp.tcp_mail import Connection, Server, off_loop
from ftrun.rendezvous.stores.tcp.tcp_messages import FORMAT, HOST_BOX, ToHost, ToMember, encode
from ftrun.rendezvous.stores.waiting import Changes, cancel

_LINGER_S = 3.0
_THREAD_END_S = 1.0
_LONGEST_TICK_S = 0.5


class TcpLink(Protocol):
    box: str
    broken: bool

    def send(self, message: ToHost) -> None: ...

    async def close(self) -> None: ...


class GuestLink:
    def __init__(
        self, connection: Connection, on_message: Callable[[ToMember], None], on_break: Callable[[], None]
    ) -> None:
        self.box = os.urandom(8).hex()
        self.broken = False
        self._connection = connection

        def on_line(line: bytes) -> None:
            if message := tcp_messages.decode_to_member(line):
                on_message(message)

        def broke() -> None:
            self.broken = True
            on_break()

        connection.start(self.box, on_line, broke)

    def send(self, message: ToHost) -> None:
        self._connection.send(HOST_BOX, encode(message))

    async def close(self) -> None:
        self._connection.close()
        await self._connection.wait_closed(_THREAD_END_S)


class HostLink:
    """Serves the TCPStore. The host's own messages skip it."""

    box = "own"

    def __init__(
        self,
        job_id: str,
        ttl_s: float,
        on_message: Callable[[ToMember], None],
        on_member: Callable[[str, bytes | None], None],
    ) -> None:
        self.broken = False
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._tick_s = min(_LONGEST_TICK_S, ttl_s / 8)
        self._changes = Changes()
        self.host = Host(job_id, self._post, lambda box: self._connection.discard(box), on_member)

    async def serve(self, listener: socket.socket, address: Endpoint) -> None:
        label = FORMAT + b" " + os.urandom(8).hex().encode()  # tells this host from a later one on the same port
        self._server = await off_loop(lambda: Server(listener, address, label))
        self._connection = await off_loop(lambda: Connection(address))
        self._connection.start(HOST_BOX, self._on_line, lambda: setattr(self, "broken", True))
        self._ticking = asyncio.create_task(self._tick())

    def send(self, message: ToHost) -> None:
        self._loop.call_soon(self._receive, message)

    async def close(self) -> None:
        self.host.closing = True
        await asyncio.sleep(0)  # for our own last messages
        if self.host.job_is_over:
            await self._changes.until(lambda: not self.host.guests, _LINGER_S)
        await cancel(self._ticking)
        self._connection.close()
        await self._connection.wait_closed(_THREAD_END_S)
        await asyncio.wait([off_loop(self._server.stop)], timeout=_THREAD_END_S)

    def _post(self, box: str, message: ToMember) -> None:
        if box == self.box:
            self._on_message(message)
        else:
            self._connection.send(box, encode(message))

    def _on_line(self, line: bytes) -> None:
        message = tcp_messages.decode_to_host(line)
        if message and message.box not in (self.box, HOST_BOX):
            self._receive(message)

    def _receive(self, message: ToHost) -> None:
        self.host.receive(message)
        self._changes.notify()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._tick_s)
            self.host.tick(self._tick_s)
