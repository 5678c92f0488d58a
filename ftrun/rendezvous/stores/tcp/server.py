"""The host's side: it keeps the job's records, and a lease for each agent."""

from __future__ import annotations

import asyncio
import math
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from ftrun.rendezvous.stores.inprocess import MemoryHub
from ftrun.rendezvous.stores.tcp import messages, sockets
from ftrun.rendezvous.stores.tcp.messages import PREAMBLE, Connection
from ftrun.rendezvous.stores.waiting import Changes, cancel

_GREETING_TIMEOUT_S = 30.0
_LINGER_S = 3.0  # for the other agents to hear the verdict
_LONGEST_TICK_S = 0.5
_TORCH_FIRST_BYTE = b"\0"


class _Session:
    """One agent's lease, and its observer in the hub. It outlives a broken connection, as the agent may return."""

    def __init__(self, member_id: str, ttl_s: float, connection: Connection) -> None:
        self.member_id, self.ttl_s, self.connection = member_id, ttl_s, connection
        self.address = _address(connection, "peername")
        self.silent_s = 0.0

    def plan_changed(self, version: int, plan: bytes | None) -> None:
        self.connection.send(messages.PlanChanged(version, plan))

    def lead_changed(self, members: Mapping[str, bytes] | None) -> None:
        self.connection.send(messages.LeadChanged(None if members is None else dict(members)))

    def member_changed(self, member_id: str, member: bytes | None) -> None:
        self.connection.send(messages.MemberChanged(member_id, member))

    def link_changed(self, problem: str | None) -> None:
        pass


class Server:
    """The store's server, which runs inside one of the agents.

    `own_id` is that agent's member. It always leads, and its lease never runs out.
    """

    def __init__(self, job_id: str, own_id: str, ttl_s: float) -> None:
        self._job_id, self._own_id, self._host_id = job_id, own_id, os.urandom(8).hex()
        self._tick_s = min(_LONGEST_TICK_S, ttl_s / 8)
        self._hub = MemoryHub(only_leader=own_id)
        self._sessions: dict[str, _Session] = {}
        self._verdict_left_s: float | None = None
        self._is_closing = False
        self._changes = Changes()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Server | None = None
        self.ranks_port = 0  # of the ranks' store, for a script whose tcp:// URL names our port

    async def start(self, listener: socket.socket) -> Connection:
        """Begin to serve, and return the connection through which the hosting agent itself uses the store."""
        self._listener = await asyncio.start_server(self._accept, sock=listener, backlog=sockets.BACKLOG)
        self._tasks.add(asyncio.create_task(self._count_down()))
        ours, theirs = socket.socketpair()
        self._accept(*await asyncio.open_connection(sock=ours))
        return Connection(*await asyncio.open_connection(sock=theirs))

    async def close(self) -> None:
        self._is_closing = True
        if self._verdict_left_s is not None:
            await self._changes.until(lambda: not self._sessions, _LINGER_S)
        if self._listener:
            self._listener.close()
        await cancel(*self._tasks)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        task = asyncio.create_task(self._serve(connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: connection.close())

    async def _serve(self, connection: Connection) -> None:
        """Serve one connection. If it comes from torch and not from an agent, pass it on to the ranks' store."""
        overdue = asyncio.get_running_loop().call_later(_GREETING_TIMEOUT_S, connection.close)
        with suppress(OSError):
            try:
                first_byte = await connection.read(1)
                session = None if first_byte == _TORCH_FIRST_BYTE else await self._greet(connection, first_byte)
            finally:
                overdue.cancel()
            if first_byte == _TORCH_FIRST_BYTE and self.ranks_port and self._is_from_seated_node(connection):
                await sockets.forward(connection, first_byte, self.ranks_port)
            while session:
                request = await connection.receive(messages.REQUEST)
                if self._sessions.get(session.member_id) is not session:
                    break
                self._answer(session, request)
                await connection.writer.drain()

    def _is_from_seated_node(self, connection: Connection) -> bool:
        """Whether the connection comes from this machine, or from a node that has a seat.

        A node gets a seat only once its earlier ranks are gone. Any other node may still run an older generation's.
        """
        address = _address(connection, "peername")
        seated = (self._sessions.get(member_id) for seats in self._hub.rosters.values() for member_id in seats)
        is_local = address in (_address(connection, "sockname"), "127.0.0.1", "::1")
        return is_local or any(session and session.address == address for session in seated)

    async def _greet(self, connection: Connection, first_byte: bytes) -> _Session | None:
        preamble = first_byte + await connection.read(len(PREAMBLE) - 1)
        if preamble.startswith(messages.PRODUCT):
            connection.writer.write(PREAMBLE)  # also to another version, so that it can say what is wrong
        if preamble != PREAMBLE:
            return None
        hello = await connection.receive(messages.HELLO, messages.MAX_GREETING_BYTES)
        ending = self._is_closing or self._verdict_left_s is not None
        # A newcomer after the verdict belongs to the next job on this port, whatever its id.
        belongs = hello.host_id == self._host_id if hello.host_id else not ending
        # Only the hosting agent may use its id, and it connects only once.
        is_own = hello.member_id == self._own_id
        if hello.job_id != self._job_id or not belongs or (is_own and self._own_id in self._sessions):
            connection.send(messages.TurnedAway(self._job_id, ending))
            return None
        if earlier := self._sessions.get(hello.member_id):
            earlier.connection.close()  # its member stays
        session = _Session(hello.member_id, math.inf if is_own else hello.ttl_s, connection)
        self._sessions[hello.member_id] = self._hub.observers[hello.member_id] = session
        connection.send(messages.HostWelcome(self._host_id, self._hub.version, self._hub.plan))
        return session

    def _answer(self, session: _Session, request: messages.Request) -> None:
        session.silent_s = 0.0
        match request:
            case messages.Beat():
                session.connection.send(request)
            case messages.Publish():
                self._hub.set_member(session.member_id, request.member)
            case messages.Goodbye():
                self._drop(session)
            case messages.ReplacePlan(call, version, plan, roster, seats, expire_s):
                if written := self._hub.replace_plan(version, plan, roster, seats, is_over=expire_s is not None):
                    self._verdict_left_s = expire_s
                session.connection.send(messages.CallResult(call, written=written))
            case messages.ReadSeats(call, roster, only_own):
                found, own = self._hub.rosters.get(roster, {}), session.member_id
                if only_own:
                    found = {own: found[own]} if own in found else {}
                session.connection.send(messages.CallResult(call, seats=found))

    def _drop(self, session: _Session) -> None:
        del self._sessions[session.member_id], self._hub.observers[session.member_id]
        self._hub.set_member(session.member_id, None)
        session.connection.close()
        self._changes.notify()

    async def _count_down(self) -> None:
        """Drop the agents whose leases run out, and the verdict when it expires.

        Time is counted in ticks, so that a host which was suspended does not blame the others for the silence.
        """
        while True:
            await asyncio.sleep(self._tick_s)
            for session in list(self._sessions.values()):
                if session.silent_s >= session.ttl_s:
                    session.connection.send(messages.Expired())
                    self._drop(session)
                session.silent_s += self._tick_s
            if self._verdict_left_s is not None and self._verdict_left_s <= 0:
                self._verdict_left_s = None
                self._hub.set_plan(None)
            elif self._verdict_left_s is not None:
                self._verdict_left_s -= self._tick_s


def _address(connection: Connection, end: str) -> str:
    name = connection.writer.get_extra_info(end)
    return str(name[0]).removeprefix("::ffff:") if name else ""
