"""One job's keys in etcd, and the transactions on them.

PREFIX/JOB/head/plan        watched by every agent; its version is its mod_revision
PREFIX/JOB/head/leader      leased
PREFIX/JOB/members/ID       leased; watched by the leader alone
PREFIX/JOB/roster           the name of the roster that the plan uses
PREFIX/JOB/seats/ROSTER/ID
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote, unquote

from ftrun.rendezvous.stores.contract import NO_PLAN, Credentials, Endpoint, StoreUnavailable
from ftrun.rendezvous.stores.etcd.gateway import Gateway, Request, under

# etcd takes 128 operations and 1.5 MiB in a transaction; the plan shares the last one.
_BATCH_SEATS = 120
_BATCH_BYTES = 512 << 10


def _root_of(prefix: str, job_id: str) -> bytes:
    return prefix.rstrip("/").encode(errors="surrogateescape") + b"/" + _escaped(job_id) + b"/"


def members_prefix(prefix: str, job_id: str) -> bytes:
    return _root_of(prefix, job_id) + b"members/"


class EtcdJob:
    """Reads and writes one job's keys. It keeps no state, so both EtcdStore and ftctl use it."""

    def __init__(self, gateway: Gateway, prefix: str, job_id: str) -> None:
        self._gateway = gateway
        self._root = _root_of(prefix, job_id)
        self.head = under(self._root + b"head/")
        self.members = under(members_prefix(prefix, job_id))
        self.plan_key = self._root + b"head/plan"
        self.leader_key = self._root + b"head/leader"
        self._roster_key = self._root + b"roster"
        self._seats = under(self._root + b"seats/")

    async def read_plan(self) -> tuple[int, bytes | None]:
        """The plan's version, and the plan."""
        found = (await self._gateway.read({"key": self.plan_key})).kvs
        return (found[0].mod_revision, found[0].value) if found else (NO_PLAN, None)

    async def read_members(self) -> dict[str, bytes]:
        return await self._read_by_member(self.members)

    async def read_roster(self, roster: str) -> dict[str, bytes]:
        return await self._read_by_member(self._seats_of(roster))

    async def read_seat(self, roster: str, member_id: str) -> bytes | None:
        found = (await self._gateway.read({"key": self._seats_of(roster)["key"] + _escaped(member_id)})).kvs
        return found[0].value if found else None

    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> int | None:
        """As `Store.replace_plan`, but returns the new version, or None if the plan was no longer at `version`."""
        unchanged = [_last_written(self.plan_key, version)]
        if expire_s is not None:
            lease = await self._gateway.grant(max(1, math.ceil(expire_s)))
            writes = [_put(self.plan_key, plan, lease.id), _delete(self._seats), _delete({"key": self._roster_key})]
        elif seats is None:
            writes = [_put(self.plan_key, plan)]
        else:
            return await self._replace_with_seats(unchanged, plan, roster, seats)
        outcome = await self._gateway.transact(unchanged, writes)
        return outcome.header.revision if outcome.succeeded else None

    async def _replace_with_seats(
        self, unchanged: list[Request], plan: bytes, roster: str, seats: Mapping[str, bytes]
    ) -> int | None:
        """Write a new roster and the plan. Seats that do not fit into the plan's transaction are written before it."""
        ours = self._seats_of(roster)
        *early, last = _batches(ours["key"], seats)
        for batch in early:
            if not (await self._gateway.transact(unchanged, batch)).succeeded:
                break
        else:
            others = [{**self._seats, "range_end": ours["key"]}, {**self._seats, "key": ours["range_end"]}]
            writes = [*last, _put(self._roster_key, ours["key"]), _put(self.plan_key, plan), *map(_delete, others)]
            outcome = await self._gateway.transact(unchanged, writes)
            if outcome.succeeded:
                return outcome.header.revision
        if early:
            # An earlier try of this same write may have won without our hearing of it; then the seats are in use.
            in_use = {"key": self._roster_key, "target": "VALUE", "value": ours["key"]}
            with suppress(StoreUnavailable):  # the next roster drops them anyway
                await self._gateway.transact([in_use], [], [_delete(ours)])
        return None

    async def write_member(self, member_id: str, member: bytes, lease_id: int, revision: int) -> int:
        """Write our member record, and return its new revision.

        The write is conditional on `revision`, so that one which was held up in a frozen etcd cannot undo a later one.
        """
        key = self.members["key"] + _escaped(member_id)
        while True:
            outcome = await self._gateway.transact(
                [_last_written(key, revision)], [_put(key, member, lease_id)], [{"request_range": {"key": key}}]
            )
            if outcome.succeeded:
                return outcome.header.revision
            found = outcome.responses[0].response_range
            revision = found.kvs[0].mod_revision if found and found.kvs else 0

    async def stand_for_leader(self, member_id: str, lease_id: int) -> None:
        vacant = _last_written(self.leader_key, 0)
        await self._gateway.transact([vacant], [_put(self.leader_key, _escaped(member_id), lease_id)])

    async def erase(self, version: int) -> None:
        """Delete all of the job's keys, provided that no member is left and the plan is at `version`."""
        no_members = {**self.members, "target": "CREATE", "create_revision": 0}
        await self._gateway.transact([no_members, _last_written(self.plan_key, version)], [_delete(under(self._root))])

    def _seats_of(self, roster: str) -> Request:
        return under(self._seats["key"] + _escaped(roster) + b"/")

    async def _read_by_member(self, keys: Request) -> dict[str, bytes]:
        return {member_id_of(item.key): item.value for item in (await self._gateway.read(keys)).kvs}


@asynccontextmanager
async def visit(
    endpoints: Sequence[Endpoint], credentials: Credentials, prefix: str, job_id: str, timeout_s: float = 5.0
) -> AsyncIterator[EtcdJob]:
    """The job as an outsider sees it, on the first member that answers. Raises FtrunError if none does."""
    gateway = Gateway(endpoints, credentials, timeout_s)
    job = EtcdJob(gateway, prefix, job_id)
    started = asyncio.get_running_loop().time()
    try:
        for _ in endpoints:
            try:
                await job.read_plan()
                break
            except StoreUnavailable as failure:
                await gateway.move_on(failure)
        else:
            raise gateway.why_unusable(round(asyncio.get_running_loop().time() - started, 1))
        yield job
    finally:
        await gateway.close()


def member_id_of(key: bytes) -> str:
    return unquote(key.rpartition(b"/")[2])


def _escaped(name: str) -> bytes:
    return quote(name, safe="", errors="surrogatepass").encode()


def _batches(prefix: bytes, seats: Mapping[str, bytes]) -> Iterator[list[Request]]:
    batch: list[Request] = []
    size = 0
    for member_id, seat in seats.items():
        key = prefix + _escaped(member_id)
        if batch and (len(batch) == _BATCH_SEATS or size + len(key) + len(seat) > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(_put(key, seat))
        size += len(key) + len(seat)
    yield batch


def _last_written(key: bytes, revision: int) -> Request:
    """The condition that the key was last written at this revision. Revision 0 means that the key is absent."""
    return {"key": key, "target": "MOD", "mod_revision": revision}


def _put(key: bytes, value: bytes, lease_id: int = 0) -> Request:
    return {"request_put": {"key": key, "value": value, "lease": str(lease_id)}}


def _delete(keys: Request) -> Request:
    return {"request_delete_range": keys}
