"""Between a store and the protocol: holds the current plan, keeps the View up to date, and carries out writes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.inputs import View
from ftrun.rendezvous.protocol.records import NO_PLAN, BadRecord, Member, Plan, Seat, decode, encode
from ftrun.rendezvous.stores.contract import Store, StoreUnavailable

VERDICT_KEPT_S = 600.0  # for agents that were cut off when the job ended
_RETRY_S = 0.2


@dataclass(frozen=True)
class PlanChange:
    """What subscribers are told whenever this job's plan is written. `leads` is true if this agent is the leader."""

    before: Plan | None  # the last one that this agent saw of its job; there may have been others in between
    plan: Plan
    leads: bool


@dataclass(frozen=True)
class _Seats:
    """The seats that this agent has read. They are stored apart from the plan, which only names their roster."""

    roster: str = ""  # its name
    own: Seat | None = None
    by_member: Mapping[str, Seat] | None = None  # only a leader reads them all


class StoreClient:
    """An agent's typed view of the store.

    The store deals in bytes, and calls this object as its Observer. The client decodes the records, fetches the seats
    that a plan names, and calls `wake` so that the agent's loop decides again.
    """

    def __init__(
        self, store: Store, now: Callable[[], float], wake: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        self._store, self._now, self._wake, self._warn = store, now, wake, warn
        self._subscribers: list[Callable[[PlanChange], None]] = []
        self._is_open = False
        self._me: Member | None = None
        self._version = NO_PLAN
        self._stored: Plan | None = None  # the plan in the store, which may be another job's
        # Our job's last plan; kept if the store loses it, and final once it is a verdict.
        self._ours: Plan | None = None
        self._members: dict[str, Member] | None = None
        self._gone: dict[str, Member] = {}
        self._seats = _Seats()
        self._store_problem: str | None = None
        self._plan_problem: str | None = None
        self._own_problem: str | None = None
        self._reconnected_at = float("-inf")
        self._writes = 0
        self._writer: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._plan_moved = asyncio.Event()

    @property
    def plan(self) -> Plan | None:
        """The latest plan of the job that this agent has joined."""
        return self._ours

    @property
    def leads(self) -> bool:
        return self._members is not None

    @property
    def serves(self) -> bool:
        return self._store.serves

    def subscribe(self, subscriber: Callable[[PlanChange], None]) -> None:
        self._subscribers.append(subscriber)

    async def open(self) -> str:
        """Connect to the store, and return the address at which other nodes can reach this one."""
        address = await self._store.open(self)
        if self._plan_problem:
            await self._store.close()
            raise UsageError(f"this rendezvous id cannot be used: {self._plan_problem}")
        self._is_open = True
        self._fetch_seats()
        return address

    async def close(self) -> None:
        """Leave the store. The job's keys are erased only if no lost agent could still come for the verdict."""
        for task in (self._writer, self._reader):
            if task:
                task.cancel()
        if self._is_open:
            self._is_open, last = False, self._ours
            everyone_knows = last and last.over and last is self._stored and not last.lost_any
            await self._store.close(self._version if everyone_knows else None)

    def publish(self, me: Member) -> None:
        """Write this agent's member record to the store, if it has changed."""
        if me is self._me or me == self._me:
            return
        has_joined = me.job != (self._me.job if self._me else "")
        self._me = me
        self._store.publish(data := encode(me))
        self._own_problem = None
        try:
            decode(data, Member)
        except BadRecord as error:  # the leader will ignore it, and must not be waited for in vain
            self._own_problem = f"no node can read what this one tells of itself: {error}"
        if has_joined:
            self._ours = None
            self._adopt_plan()

    def view(self, resumed_at: float) -> View:
        """Return what the store shows now, for one decision.

        `resumed_at` is when this process last woke from a suspension. Just after that, as after an outage, a member
        that is missing may well be alive.
        """
        seats = self._current_seats()
        return View(
            version=self._version,
            plan=self._stored,
            remembered=self._ours,
            seat=seats.own if seats else None,
            seat_known=seats is not None,
            members=self._members,
            gone=self._gone,
            roster=seats.by_member if seats and self.leads else None,
            writes=self._writes,
            problem=self._store_problem or self._plan_problem or self._own_problem,
            hopeless=not self._store.recoverable,
            steady_since=max(self._reconnected_at, resumed_at),
        )

    def write(self, action: WritePlan) -> None:
        """Start writing the plan.

        If an earlier write is still under way, this one is dropped. The agent decides again when that write has ended.
        """
        if self._writer is None or self._writer.done():
            self._writes += 1
            self._writer = asyncio.create_task(self._write(action))
            self._writer.add_done_callback(self._task_ended)

    async def _write(self, action: WritePlan) -> None:
        plan = action.plan
        seats = None if action.seats is None else {seat.member: encode(seat) for seat in action.seats}
        expire_s = VERDICT_KEPT_S if plan.over else None
        self._plan_moved.clear()
        with suppress(StoreUnavailable):
            is_written = await self._store.replace_plan(action.version, encode(plan), plan.roster, seats, expire_s)
            if is_written and action.seats is not None:
                self._adopt_roster(plan.roster, {seat.member: seat for seat in action.seats})
        if self._version == action.version:  # deciding again on the same view would only repeat the write
            timer = asyncio.get_running_loop().call_later(_RETRY_S, self._plan_moved.set)
            await self._plan_moved.wait()
            timer.cancel()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._wake()
        if not task.cancelled():
            task.result()

    def _roster_name(self) -> str:
        return self._stored.roster if self._stored and not self._stored.over else ""

    def _current_seats(self) -> _Seats | None:
        """The seats of the plan in the store, or None if they have not been read yet."""
        if not (name := self._roster_name()):
            return _Seats(by_member={})
        return self._seats if self._seats.roster == name else None

    def _lacks_seats(self) -> bool:
        seats = self._current_seats()
        return seats is None or (self.leads and seats.by_member is None)

    def _fetch_seats(self) -> None:
        if self._is_open and self._lacks_seats() and (self._reader is None or self._reader.done()):
            self._reader = asyncio.create_task(self._read_seats())
            self._reader.add_done_callback(self._task_ended)

    async def _read_seats(self) -> None:
        while self._lacks_seats() and not self._store_problem:
            name = self._roster_name()
            try:
                if not self.leads:
                    data = await self._store.read_seat(name)
                    self._seats = _Seats(name, None if data is None else decode(data, Seat))
                elif found := await self._store.read_roster(name):
                    self._adopt_roster(name, {member: decode(data, Seat) for member, data in found.items()})
                else:
                    await asyncio.sleep(_RETRY_S)  # a newer plan has replaced it, and we are about to hear so
            except StoreUnavailable:
                await asyncio.sleep(_RETRY_S)
            except BadRecord as error:
                self._plan_problem = str(error)
                self._warn(f"cannot follow the job: {error}")
                await asyncio.sleep(10 * _RETRY_S)
            self._wake()

    def _adopt_roster(self, name: str, seats: dict[str, Seat]) -> None:
        self._seats = _Seats(name, seats.get(self._me.id) if self._me else None, seats)
        self._gone = {member: last for member, last in self._gone.items() if member in seats}
        self._fetch_seats()  # the plan may have moved on to another roster meanwhile

    def _adopt_plan(self) -> None:
        """If the plan in the store is our job's, remember it and tell the subscribers."""
        before, plan = self._ours, self._stored
        if plan and self._me and plan.job == self._me.job and not (before and before.over):
            self._ours = plan
            for subscriber in self._subscribers:
                subscriber(PlanChange(before, plan, self.leads))

    # The rest is the store's Observer.

    def plan_changed(self, version: int, plan: bytes | None) -> None:
        self._version, self._plan_problem = version, None
        try:
            self._stored = None if plan is None else decode(plan, Plan)
        except BadRecord as error:
            self._plan_problem = str(error)
            if self._me:
                self._warn(f"cannot follow the job: {error}")
        else:
            self._adopt_plan()
        self._fetch_seats()
        self._plan_moved.set()
        self._wake()

    def lead_changed(self, members: Mapping[str, bytes] | None) -> None:
        self._members, self._gone = None if members is None else {}, {}
        for member_id, data in (members or {}).items():
            self.member_changed(member_id, data)
        self._fetch_seats()
        self._wake()

    def member_changed(self, member_id: str, member: bytes | None) -> None:
        if self._members is None:
            return
        last = self._members.pop(member_id, None)
        try:
            if member is not None and (record := decode(member, Member)).id == member_id:
                self._members[member_id] = record
            elif last and member_id in (self._seats.by_member or ()):
                self._gone[member_id] = last
        except BadRecord as error:
            self._warn(f"ignoring member {member_id[:80]}: {error}")
        self._wake()

    def link_changed(self, problem: str | None) -> None:
        if problem is None and self._store_problem is not None:
            self._reconnected_at = self._now()
        self._store_problem = problem
        self._fetch_seats()
        self._wake()
