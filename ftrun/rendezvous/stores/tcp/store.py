"""The store on torch's TCPStore, for c10d and static command lines.

One agent hosts it, keeps the records and always leads. The job cannot outlive that agent.
"""

from __future__ import annotations

import asyncio
import errno
import itertools
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from ftrun.errors import MachineError, UsageError
from ftrun.rendezvous.addresses import advertised
from ftrun.rendezvous.stores.contract import Endpoint, Observer, Store, StoreUnavailable
from ftrun.rendezvous.stores.tcp import tcp_mail, tcp_ports
from ftrun.rendezvous.stores.tcp.tcp_link import GuestLink, HostLink, TcpLink
from ftrun.rendezvous.stores.tcp.tcp_mail import HANDSHAKE_TIMEOUT_S, Connection, off_loop
from ftrun.rendezvous.stores.tcp.tcp_messages import (
    FORMAT,
    Answer,
    Beat,
    CurrentPlan,
    Expired,
    Goodbye,
    Hello,
    Publish,
    ReadSeats,
    ReplacePlan,
    ToHost,
    ToMember,
    TurnedAway,
)
from ftrun.rendezvous.stores.waiting import Changes, cancel, race

_BEATS_PER_TTL = 4
_KNOCK_INTERVAL_S = (0.05, 0.5)  # at first, and after a long wait: each knock may be a DNS query
_CALL_TIMEOUT_S = 5.0
# How long a port may be open without ftrun answering. Elsewhere, a proxy may accept for a host that is not up yet.
_STRANGER_HERE_S, _STRANGER_ELSEWHERE_S = 4.0, 30.0
_PING_INTERVAL_S = 0.25


class _NotYet(Exception):
    """Why this try at finding the host failed."""


class _Stranger(_NotYet):
    pass


async def _lose_patience(address: Endpoint, patience_s: float) -> None:
    """Returns when a handshake has taken too long. A real TCPStore gets longer, as its DNS may be slow."""
    started = time.monotonic()
    while time.monotonic() < started + patience_s:
        await asyncio.sleep(_PING_INTERVAL_S)
        try:
            if await off_loop(lambda: tcp_ports.pings_like_a_tcp_store(address)):
                patience_s = HANDSHAKE_TIMEOUT_S
                await asyncio.sleep(4 * _PING_INTERVAL_S)
        except ConnectionRefusedError:
            raise _NotYet("the host went away") from None


class TcpStore(Store):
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
        self._everywhere = everywhere
        self._endpoint = endpoint
        self._option = endpoint_option
        self._is_host = is_host
        self._job_id = job_id
        self._member_id = member_id
        self._ttl_s = lease_ttl_s
        self._connect_timeout_s = connect_timeout_s

        self._changes = Changes()
        self._link: TcpLink | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._host_address = endpoint
        self._host_label: bytes | None = None
        self._greeting: CurrentPlan | TurnedAway | Expired | None = None  # where we stand with the host on this link
        self._unanswered_beats = 0
        self._plan: CurrentPlan | None = None
        self._member: bytes | None = None
        self._leads = False
        self._calls = itertools.count()
        self._answers: dict[int, Answer | None] = {}

    async def open(self, observer: Observer) -> str:
        self._observer = observer
        # Before binding, so that a port which is open and silent is never ours.
        await off_loop(tcp_mail.load_torch)
        try:
            address = await self._find_host()
        except BaseException:
            await self._drop_link()
            raise
        self._keeper = asyncio.create_task(self._keep_link())
        return advertised(self._endpoint, address)

    def publish(self, member: bytes) -> None:
        self._member = member
        if self._link is not None and self._is_admitted():
            self._link.send(Publish(self._link.box, member))

    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> bool:
        copy = None if seats is None else dict(seats)
        return (
            await self._ask(lambda box, call: ReplacePlan(box, call, version, plan, roster, copy, expire_s))
        ).written

    async def read_seat(self, roster: str) -> bytes | None:
        return (await self._ask(lambda box, call: ReadSeats(box, call, roster, True))).seats.get(self._member_id)

    async def read_roster(self, roster: str) -> dict[str, bytes]:
        return (await self._ask(lambda box, call: ReadSeats(box, call, roster, False))).seats

    async def close(self, erase_version: int | None = None) -> None:
        """There is nothing to erase: the records end with the host."""
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            await cancel(keeper)
        await self._drop_link(goodbye=True)

    async def _find_host(self) -> str:
        started = time.monotonic()
        deadline = started + self._connect_timeout_s
        stranger_since: float | None = None
        while True:
            tried_at = time.monotonic()
            own_address = await self._bounded(off_loop(lambda: tcp_ports.own_address(self._endpoint)))
            patience_s = _STRANGER_HERE_S if own_address else _STRANGER_ELSEWHERE_S
            try:
                return await self._host_or_join(own_address, patience_s)
            except _NotYet as reason:
                await self._drop_link()
                stranger_since = (stranger_since or tried_at) if isinstance(reason, _Stranger) else None
                if stranger_since and time.monotonic() >= min(deadline, stranger_since + patience_s):
                    raise self._taken("something that is not an ftrun agent") from None
                if time.monotonic() >= deadline:
                    raise MachineError(
                        f"no host appeared at {self._endpoint} in {self._connect_timeout_s:g} s ({reason}); "
                        f"check that its node has started, and that {self._option} is the same everywhere"
                    ) from None
            await asyncio.sleep(min(_KNOCK_INTERVAL_S[1], max(_KNOCK_INTERVAL_S[0], (tried_at - started) / 50)))

    async def _bounded(self, lookup: asyncio.Future[str | None]) -> str | None:
        done, _ = await asyncio.wait([lookup], timeout=max(self._connect_timeout_s, _CALL_TIMEOUT_S))
        if not done:
            raise MachineError(f"looking up {self._endpoint.host} hangs; check DNS, or give its address instead")
        return lookup.result()

    async def _host_or_join(self, own_address: str | None, patience_s: float) -> str:
        should_host = own_address is not None and self._is_host is not False
        if own_address and should_host and await self._host():
            return own_address
        try:
            route = await off_loop(lambda: tcp_ports.knock(self._endpoint))
        except OSError as error:
            # An address that is not ours may still lead here, through NAT or a Kubernetes service.
            if self._is_host and not should_host and await self._host():
                return self._endpoint.host
            kind = _Stranger if should_host or self._is_host else _NotYet
            raise kind((error.strerror or str(error)).lower()) from None
        await race(self._join(route.remote), _lose_patience(route.remote, patience_s))
        if not self._is_admitted():
            raise _Stranger
        return route.local_address

    async def _host(self) -> bool:
        try:
            listener, address = tcp_ports.listen(self._endpoint, self._everywhere)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            why = os.strerror(error.errno or 0).lower()
            raise UsageError(f"cannot listen on {self._endpoint} ({why}); change {self._option}") from None
        link = HostLink(self._job_id, self._ttl_s, self._on_message, self._on_member)
        try:
            await link.serve(listener, address)
        except RuntimeError as error:
            raise MachineError(f"torch cannot serve on {self._endpoint}: {str(error).splitlines()[0]}") from None
        await self._greet(link, self._job_id)
        self.serves = True
        return True

    async def _join(self, address: Endpoint) -> None:
        try:
            connection = await off_loop(lambda: Connection(address))
        except RuntimeError:
            raise _Stranger from None
        if connection.label is None:
            raise _Stranger
        if connection.label.split(b" ")[0] != FORMAT:
            raise UsageError(f"the host at {self._endpoint} runs another version of ftrun; install one on all nodes")
        self._host_address, self._host_label = address, connection.label
        # One who was told to host only asks whose port this is, with an id that no job has.
        job_id = "\0" if self._is_host else self._job_id
        await self._greet(GuestLink(connection, self._on_message, self._changes.notify), job_id)
        if not isinstance(self._greeting, TurnedAway):
            if not self._is_admitted():
                raise _NotYet("the host went away")
        elif self._greeting.ending:
            raise _NotYet("an earlier job is still ending there")
        elif self._greeting.job_id != self._job_id:
            raise self._taken(f"another job, with the id {self._greeting.job_id[:200]!r}")
        else:
            raise UsageError(
                f"another agent already hosts at {self._endpoint}; "
                f"give each node its own --node-rank, and each job its own port with {self._option}"
            )

    def _taken(self, by_what: str) -> UsageError:
        return UsageError(f"the port of {self._endpoint} is taken by {by_what}; choose another with {self._option}")

    async def _greet(self, link: TcpLink, job_id: str) -> None:
        self._link, self._greeting, self._unanswered_beats = link, None, 0
        link.send(Hello(link.box, job_id, self._member_id, self._ttl_s, returning=self._plan is not None))
        await self._changes.until(lambda: self._greeting is not None or link.broken)
        if self._member is not None:
            self.publish(self._member)

    def _is_admitted(self) -> bool:
        return self._link is not None and not self._link.broken and isinstance(self._greeting, CurrentPlan)

    async def _drop_link(self, goodbye: bool = False) -> None:
        link, self._link, self._leads = self._link, None, False
        self._changes.notify()
        if link is not None:
            if goodbye:
                link.send(Goodbye(link.box))
            await link.close()

    async def _keep_link(self) -> None:
        while True:
            await self._beat()
            if not isinstance(self._link, GuestLink):
                break
            if self._link.broken:
                problem = f"the connection to the host at {self._endpoint} broke"
            elif isinstance(self._greeting, Expired):
                problem = f"the host at {self._endpoint} let this node's lease run out"
            else:
                problem = f"the host at {self._endpoint} does not answer"
            self._observer.link_changed(problem)
            await self._drop_link()
            if not await self._reconnect():
                break
            self._observer.link_changed(None)
        self.recoverable = False
        self._observer.link_changed(f"the agent that hosted the rendezvous at {self._endpoint} is gone")

    async def _beat(self) -> None:
        """Returns when the link is no good. Silence is counted in beats, so being suspended is no outage."""
        while self._link is not None and self._is_admitted() and self._unanswered_beats < _BEATS_PER_TTL:
            self._link.send(Beat(self._link.box))
            self._unanswered_beats += 1
            await self._changes.until(lambda: not self._is_admitted(), self._ttl_s / _BEATS_PER_TTL)

    async def _reconnect(self) -> bool:
        """Tries for as long as the host may come back; the agent decides when to give up."""
        timeout_s = 1.0  # short at first: torch keeps trying for that long if the host dies just after our knock
        while True:
            with suppress(RuntimeError, OSError):
                try:
                    await off_loop(lambda: tcp_ports.knock(self._host_address))
                except ConnectionRefusedError:
                    return False
                timeout_s = min(2 * timeout_s, HANDSHAKE_TIMEOUT_S)
                connection = await off_loop(partial(Connection, self._host_address, timeout_s))
                if connection.label != self._host_label:
                    return False
                link = GuestLink(connection, self._on_message, self._changes.notify)
                await race(self._greet(link, self._job_id), timeout_s=max(self._ttl_s, _CALL_TIMEOUT_S))
                if self._is_admitted():
                    return True
                await self._drop_link()
            await asyncio.sleep(self._ttl_s / 20)

    async def _ask(self, request: Callable[[str, int], ToHost]) -> Answer:
        link, call = self._link, next(self._calls)
        answer = None
        if link is not None and self._is_admitted():
            self._answers[call] = None
            link.send(request(link.box, call))
            try:
                await self._changes.until(lambda: self._answers[call] or self._link is not link, _CALL_TIMEOUT_S)
            finally:
                answer = self._answers.pop(call)
        if answer is None:
            raise StoreUnavailable(f"the host at {self._endpoint} does not answer")
        return answer

    def _on_message(self, message: ToMember) -> None:
        if self._link is None:
            return
        self._unanswered_beats = 0
        if isinstance(message, CurrentPlan | TurnedAway | Expired):
            self._greeting = message
        if isinstance(message, CurrentPlan) and message != self._plan:
            self._plan = message
            self._observer.plan_changed(message.version, message.plan)
        elif isinstance(message, Answer) and message.call in self._answers:
            self._answers[message.call] = message
        self._changes.notify()

    def _on_member(self, member_id: str, member: bytes | None) -> None:
        if self._leads:
            self._observer.member_changed(member_id, member)
        elif member_id == self._member_id and isinstance(self._link, HostLink):
            self._leads = True
            self._observer.lead_changed(dict(self._link.host.members))
