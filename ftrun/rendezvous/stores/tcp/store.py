"""An agent's link to the host, for the c10d and static command lines.

One agent hosts, keeps the records and always leads. The job cannot outlive that agent.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping
from contextlib import suppress

from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.addresses import advertised
from ftrun.rendezvous.stores.contract import Endpoint, Observer, Store, StoreUnavailable
from ftrun.rendezvous.stores.tcp import messages, sockets
from ftrun.rendezvous.stores.tcp.joining import HostSearch, OtherVersion, Stranger, greet
from ftrun.rendezvous.stores.tcp.messages import Connection
from ftrun.rendezvous.stores.tcp.server import Server
from ftrun.rendezvous.stores.waiting import Changes, cancel, race

_BEATS_PER_TTL = 4
_CALL_TIMEOUT_S = 5.0
_GOODBYE_S = 1.0


class TcpStore(Store):
    """The Store that one of the agents serves. Every agent is its client, and the host also runs the Server."""

    _observer: Observer

    def __init__(
        self,
        endpoint: Endpoint,
        endpoint_option: str,
        is_host: bool | None,
        job_id: str,
        member_id: str,
        lease_ttl_s: float,
        connect_timeout_s: float,
        everywhere: bool = False,
    ) -> None:
        """With `everywhere`, even a loopback endpoint is served on every interface."""
        self._search = HostSearch(endpoint, endpoint_option, is_host, everywhere, connect_timeout_s)
        self._endpoint, self._job_id, self._member_id, self._ttl_s = endpoint, job_id, member_id, lease_ttl_s
        self._changes, self._dns = Changes(), OffLoop("DNS")
        self._server: Server | None = None
        self._connection: Connection | None = None  # while the host has us as a member
        self._keeper: asyncio.Task[None] | None = None
        self._problem = ""  # what ended the last connection
        self._unanswered_beats = 0
        self._version: int | None = None
        self._member: bytes | None = None
        self._calls = itertools.count()
        self._answers: dict[int, messages.CallResult | None] = {}

    async def open(self, observer: Observer) -> str:
        self._observer = observer
        admission = await self._search.run(self._job_id, self._member_id, self._ttl_s)
        self._server, self.serves = admission.server, admission.server is not None
        self._adopt(admission.connection, admission.welcome)
        self._keeper = asyncio.create_task(self._keep_link(admission.connection, admission.welcome.host_id))
        return advertised(self._endpoint.host, admission.local_address)

    def publish(self, member: bytes) -> None:
        self._member = member
        if self._connection:
            self._connection.send(messages.Publish(member))

    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> bool:
        copy = None if seats is None else dict(seats)
        return (await self._ask(messages.ReplacePlan(next(self._calls), version, plan, roster, copy, expire_s))).written

    async def read_seat(self, roster: str) -> bytes | None:
        return (await self._ask(messages.ReadSeats(next(self._calls), roster, True))).seats.get(self._member_id)

    async def read_roster(self, roster: str) -> dict[str, bytes]:
        return (await self._ask(messages.ReadSeats(next(self._calls), roster, False))).seats

    def share_port(self, ranks_port: int) -> None:
        if self._server:
            self._server.ranks_port = ranks_port

    async def close(self, erase_version: int | None = None) -> None:
        """Say goodbye to the host, and stop the server if it runs here.

        The records end with it, so none need erasing.
        """
        keeper, self._keeper = self._keeper, None
        if keeper:
            await cancel(keeper)
        connection, self._connection = self._connection, None
        self._changes.notify()
        if connection:
            connection.send(messages.Goodbye())
            with suppress(OSError):  # closing with news unread would reset the connection, and may lose the goodbye
                await race(connection.reader.read(), timeout_s=_GOODBYE_S)
            connection.close()
        server, self._server = self._server, None
        if server:
            await server.close()

    def _adopt(self, connection: Connection, welcome: messages.HostWelcome) -> None:
        self._connection, self._unanswered_beats = connection, 0
        self._hear_plan(welcome.version, welcome.plan)
        if self._member is not None:
            self.publish(self._member)

    async def _keep_link(self, connection: Connection, host_id: str) -> None:
        """Follow the host's news, and reconnect whenever the connection breaks, until the host is gone for good."""
        host = connection.writer.get_extra_info("peername")
        while True:
            await race(self._listen(connection), *([] if self.serves else [self._beat(connection)]))
            connection.close()
            self._connection = None
            self._changes.notify()
            self._observer.link_changed(self._problem)
            if self.serves or not (renewed := await self._reconnect(Endpoint(*host[:2]), host_id)):
                break
            connection = renewed
            self._observer.link_changed(None)
        self.recoverable = False
        self._observer.link_changed(f"the agent that hosted the rendezvous at {self._endpoint} is gone")

    async def _listen(self, connection: Connection) -> None:
        try:
            while not isinstance(news := await connection.receive(messages.NEWS), messages.Expired):
                self._hear(news)
            self._problem = f"the host at {self._endpoint} let this node's lease run out"
        except OSError:
            self._problem = f"the connection to the host at {self._endpoint} broke"

    async def _beat(self, connection: Connection) -> None:
        """Send beats, and return once the host has left too many unanswered.

        Silence is counted in beats and not in seconds, so that a suspension of this agent is not taken for an outage.
        """
        while self._unanswered_beats < _BEATS_PER_TTL:
            connection.send(messages.Beat())
            self._unanswered_beats += 1
            await asyncio.sleep(self._ttl_s / _BEATS_PER_TTL)
        self._problem = f"the host at {self._endpoint} does not answer"

    async def _reconnect(self, host: Endpoint, host_id: str) -> Connection | None:
        """Connect to the same host again. Returns None once it is certain that the host is gone.

        There is no time limit here, because the agent decides when to give up.
        """
        hello = messages.AgentHello(self._job_id, self._member_id, self._ttl_s, host_id)
        addresses = [host.host]
        lookups = asyncio.create_task(self._follow_name(host.host, addresses))  # apart, since DNS may hang
        try:
            while True:
                try:
                    connection = await sockets.connect(tuple(addresses), host.port)
                    greeting = await greet(connection, hello, max(self._ttl_s, _CALL_TIMEOUT_S))
                except (ConnectionRefusedError, OtherVersion):
                    return None
                except (OSError, Stranger):
                    await asyncio.sleep(self._ttl_s / 20)
                    continue
                if isinstance(greeting, messages.TurnedAway):
                    return None
                self._adopt(connection, greeting)
                return connection
        finally:
            lookups.cancel()

    async def _follow_name(self, old: str, addresses: list[str]) -> None:
        """Keeps `addresses` up to date: the name may lead to a successor by now, who will turn us away.

        The old address stays last, because only its refusal proves that the host is gone.
        """
        while True:
            await asyncio.sleep(self._ttl_s / _BEATS_PER_TTL)
            with suppress(OSError):
                found = await self._dns.call(lambda: sockets.resolve(self._endpoint), _CALL_TIMEOUT_S)
                addresses[:] = [old] if old in found else [*found, old]

    async def _ask(self, request: messages.ReplacePlan | messages.ReadSeats) -> messages.CallResult:
        connection, call, answer = self._connection, request.call, None
        if connection:
            self._answers[call] = None
            connection.send(request)
            try:
                await self._changes.until(
                    lambda: self._answers[call] or self._connection is not connection, _CALL_TIMEOUT_S
                )
            finally:
                answer = self._answers.pop(call)
        if answer is None:
            raise StoreUnavailable(f"the host at {self._endpoint} does not answer")
        return answer

    def _hear(self, news: messages.News) -> None:
        self._unanswered_beats = 0
        match news:
            case messages.PlanChanged():
                self._hear_plan(news.version, news.plan)
            case messages.LeadChanged():
                self._observer.lead_changed(news.members)
            case messages.MemberChanged():
                self._observer.member_changed(news.member_id, news.member)
            case messages.CallResult() if news.call in self._answers:
                self._answers[news.call] = news
                self._changes.notify()

    def _hear_plan(self, version: int, plan: bytes | None) -> None:
        if version != self._version:
            self._version = version
            self._observer.plan_changed(version, plan)
