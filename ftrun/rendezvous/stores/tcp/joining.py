"""Finding the agent that hosts the job's store, or becoming it. If the port is taken, the error says by what."""

from __future__ import annotations

import asyncio
import errno
import os
import time
from dataclasses import dataclass

from msgspec.structs import replace

from ftrun.errors import MachineError, UsageError
from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.tcp import messages, sockets
from ftrun.rendezvous.stores.tcp.messages import PREAMBLE, AgentHello, Connection, HostWelcome, TurnedAway
from ftrun.rendezvous.stores.tcp.server import Server

_RETRY_S = (0.05, 0.5)  # at first, and after a long wait: each try may be a DNS query
_LEAST_LOOKUP_S = 5.0
# How long a port may be open without ftrun answering. Elsewhere, a proxy may accept for a host that is not up yet.
_STRANGER_HERE_S, _STRANGER_ELSEWHERE_S = 4.0, 30.0


class NotYet(Exception):
    """This try at finding the host failed, and a later one may work."""


class Stranger(NotYet):
    """The port is open, and no ftrun answers."""


class OtherVersion(Exception):
    """An ftrun answers at the port, but its messages have another format."""


@dataclass(frozen=True)
class Admission:
    """A connection on which the host has welcomed this agent."""

    connection: Connection
    welcome: HostWelcome
    local_address: str
    server: Server | None = None  # if this agent is the host


async def greet(connection: Connection, hello: AgentHello, timeout_s: float | None) -> HostWelcome | TurnedAway:
    """Greet the host, and return its answer. The connection stays open only after a HostWelcome.

    Raises Stranger or OtherVersion.
    """
    overdue = asyncio.get_running_loop().call_later(timeout_s, connection.close) if timeout_s else None
    greeting = None
    try:
        connection.writer.write(PREAMBLE)
        connection.send(hello)
        if (preamble := await connection.read(len(PREAMBLE))) != PREAMBLE:
            raise OtherVersion if preamble.startswith(messages.PRODUCT) else Stranger
        greeting = await connection.receive(messages.GREETING)
        return greeting
    except OSError:
        raise Stranger from None
    finally:
        if overdue:
            overdue.cancel()
        if not isinstance(greeting, HostWelcome):
            connection.close()


@dataclass(frozen=True)
class HostSearch:
    """An agent's first connection to the host. `run` keeps trying until `timeout_s` has passed."""

    endpoint: Endpoint
    option: str  # that gave the endpoint
    is_host: bool | None  # None finds out by trying to bind
    everywhere: bool  # serve even a loopback endpoint on every interface
    timeout_s: float

    async def run(self, job_id: str, member_id: str, ttl_s: float) -> Admission:
        hello, dns = AgentHello(job_id, member_id, ttl_s, None), OffLoop("DNS")
        started = time.monotonic()
        deadline = started + self.timeout_s
        stranger_since: float | None = None
        while True:
            tried_at, patience_s = time.monotonic(), _STRANGER_ELSEWHERE_S
            try:
                addresses = await self._look_up(dns)
                if own_address := sockets.own_among(addresses):
                    patience_s = _STRANGER_HERE_S
                return await self._host_or_join(job_id, hello, addresses, own_address, patience_s)
            except NotYet as reason:
                stranger_since = (stranger_since or tried_at) if isinstance(reason, Stranger) else None
                if stranger_since and time.monotonic() >= min(deadline, stranger_since + patience_s):
                    raise self._taken("something that is not an ftrun agent, or is an older one") from None
                if time.monotonic() >= deadline:
                    raise MachineError(
                        f"no host appeared at {self.endpoint} in {self.timeout_s:g} s ({reason}); "
                        f"check that its node has started, and that {self.option} is the same everywhere"
                    ) from None
            await asyncio.sleep(min(_RETRY_S[1], max(_RETRY_S[0], (tried_at - started) / 50)))

    async def _look_up(self, dns: OffLoop) -> list[str]:
        try:
            return await dns.call(lambda: sockets.resolve(self.endpoint), max(self.timeout_s, _LEAST_LOOKUP_S))
        except NoAnswer:
            raise MachineError(f"looking up {self.endpoint.host} hangs; check DNS, or give its address") from None
        except OSError as error:
            if self.is_host:
                return []  # only the others need to know this name
            raise NotYet(_in_words(error)) from None

    async def _host_or_join(
        self, job_id: str, hello: AgentHello, addresses: list[str], own_address: str | None, patience_s: float
    ) -> Admission:
        should_host = own_address is not None and self.is_host is not False
        if own_address and should_host and (admission := await self._host(job_id, hello, own_address)):
            return admission
        try:
            connection = await sockets.connect(addresses, self.endpoint.port)
        except OSError as error:
            # An address that is not ours may still lead here, through NAT or a Kubernetes service.
            if self.is_host and not should_host and (admission := await self._host(job_id, hello, self.endpoint.host)):
                return admission
            raise (Stranger if should_host or self.is_host else NotYet)(_in_words(error)) from None
        try:
            greeting = await greet(connection, replace(hello, job_id=None) if self.is_host else hello, patience_s)
        except OtherVersion:
            raise UsageError(
                f"the host at {self.endpoint} runs another version of ftrun; install one on all nodes"
            ) from None
        if isinstance(greeting, HostWelcome):
            return Admission(connection, greeting, connection.writer.get_extra_info("sockname")[0])
        if greeting.ending:
            raise NotYet("an earlier job is still ending there")
        if greeting.job_id != job_id:
            raise self._taken(f"another job, with the id {greeting.job_id[:200]!r}")
        raise UsageError(
            f"another agent already hosts at {self.endpoint}; "
            f"give each node its own --node-rank, and each job its own port with {self.option}"
        )

    async def _host(self, job_id: str, hello: AgentHello, local_address: str) -> Admission | None:
        """Start the server in this agent, and join it. Returns None if the port is in use."""
        address = "" if self.everywhere else sockets.listening_address(self.endpoint)
        try:
            listener = sockets.listen(address, self.endpoint.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise UsageError(f"cannot listen on {self.endpoint} ({_in_words(error)}); change {self.option}") from None
        server = Server(job_id, hello.member_id, hello.ttl_s)
        try:
            connection = await server.start(listener)
            welcome = await greet(connection, hello, None)
        except BaseException:
            await server.close()
            raise
        assert isinstance(welcome, HostWelcome)
        return Admission(connection, welcome, local_address, server)

    def _taken(self, by_what: str) -> UsageError:
        return UsageError(f"the port of {self.endpoint} is taken by {by_what}; choose another with {self.option}")


def _in_words(error: OSError) -> str:
    is_from_system = error.errno is not None and error.errno > 0  # the resolver's numbers are negative
    return (os.strerror(error.errno or 0) if is_from_system else error.strerror or str(error)).lower()
