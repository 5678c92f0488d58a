"""The store on etcd v3, where any node and any minority of etcd's members may die.

A session with one etcd member follows the head (plan and leader), renews the lease, writes our member and, in the
leader, follows the members. Any failure ends the whole session, and the next one starts on the next member.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress

from ftrun.rendezvous.addresses import advertised
from ftrun.rendezvous.stores.contract import NO_PLAN, Credentials, Endpoint, Observer, Store, StoreUnavailable
from ftrun.rendezvous.stores.etcd.errors import FutureRevision, HistoryLost, LeaseLost, Refused
from ftrun.rendezvous.stores.etcd.gateway import Event, Gateway, KeyValue, Lease, Range
from ftrun.rendezvous.stores.etcd.job import EtcdJob, member_id_of
from ftrun.rendezvous.stores.waiting import Changes, cancel, race

_RENEWALS_PER_TTL = 4
_CALL_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 3.0
_SETTLE_S = 0.5  # for the watch to bring what a reply has already told us, or for a last publish
_RETRY_S = (0.05, 1.0)  # the pause after every member has failed: the first, and the longest


class EtcdStore(Store):
    """The Store on etcd. A background task keeps a session going, and tells the observer what it sees."""

    _observer: Observer

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        credentials: Credentials,
        prefix: str,
        job_id: str,
        member_id: str,
        lease_ttl_s: float,
        connect_timeout_s: float,
    ) -> None:
        self._gateway = Gateway(endpoints, credentials, max(_CALL_TIMEOUT_S, lease_ttl_s / 2))
        self._job = EtcdJob(self._gateway, prefix, job_id)
        self._member_id = member_id
        self._lease_ttl_s = lease_ttl_s
        self._connect_timeout_s = connect_timeout_s
        # A renewal is also the probe of the member that we watch. Two frozen members in a row fit into a lease.
        self._probe_timeout_s = max(0.75, lease_ttl_s / _RENEWALS_PER_TTL)
        if len(endpoints) > 1:
            self._probe_timeout_s = min(self._probe_timeout_s, _CALL_TIMEOUT_S)
        else:  # there is nowhere to fail over to, and reconnecting only adds to the load of a slow member
            self._probe_timeout_s *= _RENEWALS_PER_TTL - 1

        self._changes = Changes()
        self._sessions: asyncio.Task[None] | None = None
        self._address: str | None = None  # set by the first session that works
        self._problem: StoreUnavailable | None = None
        self._failures_in_a_row = 0

        self._lease = Lease()
        self._lease_good_until = 0.0
        self._member: bytes | None = None
        self._written: bytes | None = None  # under this lease
        self._member_revision = 0

        self._revision = 0  # the head is known up to here
        self._plan_revision = 0  # of the last change to the plan that the observer heard of; may be ahead
        self._version = NO_PLAN
        self._plan: bytes | None = None
        self._leader: KeyValue | None = None

    async def open(self, observer: Observer) -> str:
        self._observer = observer
        self._sessions = asyncio.create_task(self._run_sessions())
        try:
            await self._changes.until(lambda: self._address or self._gateway.is_refused(), self._connect_timeout_s)
        finally:
            if self._address is None:
                await cancel(self._sessions)
                await self._gateway.close()
        if self._address is None:
            raise self._gateway.why_unusable(self._connect_timeout_s)
        return self._address

    def publish(self, member: bytes) -> None:
        self._member = member
        self._changes.notify()

    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> bool:
        written = await self._job.replace_plan(version, plan, roster, seats, expire_s)
        if written is None:
            # A caller that tries again at once should do so on the plan that won.
            await self._changes.until(lambda: self._version != version, _SETTLE_S)
            return False
        if self._version == version and self._problem is None:
            self._show_plan(written, plan)
        return True

    async def read_seat(self, roster: str) -> bytes | None:
        return await self._job.read_seat(roster, self._member_id)

    async def read_roster(self, roster: str) -> dict[str, bytes]:
        return await self._job.read_roster(roster)

    async def close(self, erase_version: int | None = None) -> None:
        sessions, self._sessions = self._sessions, None
        if sessions is None or self._address is None:
            return
        await self._changes.until(lambda: self._problem or self._written == self._member, _SETTLE_S)
        await cancel(sessions)
        await race(self._withdraw(erase_version), timeout_s=_CLOSE_TIMEOUT_S)
        await self._gateway.close()

    async def _withdraw(self, erase_version: int | None) -> None:
        for _ in self._gateway.endpoints:
            try:
                if self._lease.id:
                    await self._gateway.revoke(self._lease.id, _CLOSE_TIMEOUT_S / min(2, len(self._gateway.endpoints)))
                if erase_version is not None:
                    await self._job.erase(erase_version)
                return
            except StoreUnavailable as failure:
                await self._gateway.move_on(failure)

    async def _run_sessions(self) -> None:
        """Run one session after another, pausing whenever all of etcd's members have failed in turn."""
        while True:
            try:
                await self._session()
            except StoreUnavailable as failure:
                self._report(failure)
                if isinstance(failure, LeaseLost):
                    self._lease, self._member_revision = Lease(), 0
                elif not isinstance(failure, HistoryLost):
                    await self._gateway.move_on(failure)
            except Exception as error:  # a link that died in silence would look like a healthy job
                self._report(StoreUnavailable(f"the link to etcd failed on {error!r}"))
            self._changes.notify()
            self._failures_in_a_row += 1
            rounds, tried = divmod(self._failures_in_a_row, max(2, len(self._gateway.endpoints)))
            if tried == 0:
                longest_s = min(_RETRY_S[1], self._probe_timeout_s)
                await asyncio.sleep(min(longest_s, _RETRY_S[0] * 2 ** min(rounds, 10)) * random.uniform(0.5, 1))

    async def _session(self) -> None:
        self._written = None
        await self._renew_lease()
        await race(self._keep_lease(), self._follow_job())

    async def _follow_job(self) -> None:
        head = await self._gateway.read(self._job.head)
        await self._resume_from(head)
        async with self._gateway.watch(self._job.head, self._revision) as events:
            self._address = self._address or advertised(self._gateway.endpoint.host, self._gateway.local_address)
            self._changes.notify()
            await race(self._follow_head(events), self._keep_member(), self._take_part(head))

    def _report(self, problem: StoreUnavailable | None) -> None:
        """Tell the observer that the link is down, or, with None, that it is up again.

        Of one outage it hears only the first cause, and the first refusal, since a refusal names a fix.
        """
        first_refusal = isinstance(problem, Refused) and not isinstance(self._problem, Refused)
        if self._address is not None and (first_refusal or (problem is None) != (self._problem is None)):
            self._problem = problem
            self._observer.link_changed(None if problem is None else str(problem))

    async def _renew_lease(self) -> None:
        asked_at = time.monotonic()
        if self._lease.id:
            await self._gateway.renew(self._lease.id, self._probe_timeout_s)
        else:
            self._lease = await self._gateway.grant(math.ceil(self._lease_ttl_s), self._probe_timeout_s)
        self._lease_good_until = asked_at + self._lease.ttl_s

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._lease.ttl_s / _RENEWALS_PER_TTL)
            await self._renew_lease()
            self._failures_in_a_row = 0

    async def _keep_member(self) -> None:
        while True:
            await self._changes.until(lambda: self._written != self._member)
            member = self._member
            assert member is not None
            self._member_revision = await self._job.write_member(
                self._member_id, member, self._lease.id, self._member_revision
            )
            self._written = member
            self._changes.notify()

    async def _resume_from(self, head: Range) -> None:
        """Set `_revision` to where the new session's watch must start.

        If etcd still has our history, the watch replays what we missed. Otherwise we jump to `head`.
        """
        if self._address is None:
            plan = _find(head, self._job.plan_key)
            self._version, self._plan = (plan.mod_revision, plan.value) if plan else (NO_PLAN, None)
            self._observer.plan_changed(self._version, self._plan)
        else:
            with suppress(HistoryLost):
                if await self._shares_our_history():
                    return
                self._plan_revision = 0
                self._show_plan(1, None)
            if plan := _find(head, self._job.plan_key):
                self._plan_revision = 0
                self._show_plan(plan.mod_revision, plan.value)
            else:
                self._show_plan(head.header.revision, None)
        self._revision = self._plan_revision = head.header.revision
        self._leader = _find(head, self._job.leader_key)

    async def _shares_our_history(self) -> bool:
        """Whether etcd has the plan that we know at the revision that we know. If so, go on from that revision.

        An etcd that came back empty does not, even if other clients have since pushed its revision past ours.
        """
        known = (self._version, self._plan)
        revision = max(self._revision, self._plan_revision)
        try:
            past = await self._gateway.read(self._job.head, revision)
        except FutureRevision:
            return False
        plan = _find(past, self._job.plan_key)
        if known != ((plan.mod_revision, plan.value) if plan else (NO_PLAN, None)):
            return False
        self._revision, self._leader = revision, _find(past, self._job.leader_key)
        return True

    def _show_plan(self, revision: int, plan: bytes | None) -> None:
        """Pass the plan on to the observer, unless it has already heard of this revision or a later one."""
        if revision <= self._plan_revision:
            return
        self._plan_revision = revision
        version = NO_PLAN if plan is None else revision
        if (version, plan) != (self._version, self._plan):
            self._version, self._plan = version, plan
            self._observer.plan_changed(version, plan)
            self._changes.notify()

    async def _follow_head(self, batches: AsyncIterator[list[Event]]) -> None:
        async for events in batches:
            for event in events:
                if event.kv.key == self._job.plan_key:
                    self._show_plan(event.kv.mod_revision, event.value)
                elif event.kv.key == self._job.leader_key:
                    self._leader = None if event.value is None else event.kv
                self._revision = event.kv.mod_revision
            self._changes.notify()

    async def _take_part(self, head: Range) -> None:
        """Report the link as up once the view is current.

        Then stand for leader whenever there is none, and lead if chosen.
        """
        await self._changes.until(
            lambda: self._has_caught_up(head) and (self._written is not None or self._member is None)
        )
        self._report(None)
        await self._changes.until(lambda: self._written is not None)
        while True:
            await self._changes.until(lambda: self._leader is None or self._leads())
            if self._leads():
                await race(self._lead(), self._changes.until(lambda: not self._leads()))
                await self._renew_lease()  # the lead is lost only with the lease, unless someone deleted the key
            else:
                await self._stand_for_leader()

    def _has_caught_up(self, head: Range) -> bool:
        plan = _find(head, self._job.plan_key)
        return self._plan_revision >= head.header.revision or self._version == (plan.mod_revision if plan else NO_PLAN)

    async def _stand_for_leader(self) -> None:
        revision = self._revision
        await self._job.stand_for_leader(self._member_id, self._lease.id)
        await self._changes.until(lambda: self._revision != revision)

    def _leads(self) -> bool:
        return self._leader is not None and self._leader.lease == self._lease.id

    async def _lead(self) -> None:
        """Pass every change of the members on to the observer, until this is cancelled."""
        members = await self._gateway.read(self._job.members)
        async with self._gateway.watch(self._job.members, members.header.revision) as batches:
            self._observer.lead_changed({member_id_of(item.key): item.value for item in members.kvs})
            try:
                async for events in batches:
                    await self._distrust_losses(events)
                    for event in events:
                        self._observer.member_changed(member_id_of(event.kv.key), event.value)
            finally:
                if self._sessions is not None:
                    self._observer.lead_changed(None)

    async def _distrust_losses(self, events: list[Event]) -> None:
        """Make sure that our own lease is alive before the observer hears that other members are gone.

        If our own lease ran out too, or we were suspended, their absence says nothing about them. This then raises.
        """
        lost = {member_id_of(event.kv.key) for event in events if event.value is None}
        # The renewal raises LeaseLost if our lease is gone too.
        if self._member_id in lost or (lost and time.monotonic() > self._lease_good_until):
            await self._renew_lease()
        if self._member_id in lost:
            raise StoreUnavailable("this node's member was deleted from etcd")


def _find(keys: Range, key: bytes) -> KeyValue | None:
    return next((item for item in keys.kvs if item.key == key), None)
