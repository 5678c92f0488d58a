"""Between a store and the protocol: keeps the View current, and carries out writes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.inputs import View, WritePlan
from ftrun.rendezvous.protocol.records import BadRecord, Member, Plan, Seat, decode, encode
from ftrun.rendezvous.stores.contract import NO_PLAN, Store, StoreUnavailable

VERDICT_KEPT_S = 600.0  # for agents that were cut off when the job ended
_RETRY_S = 0.2


class StoreClient:
    def __init__(
        self,
        store: Store,
        now: Callable[[], float],
        wake: Callable[[], None],
        on_plan: Callable[[Plan], None],
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._now, self._wake, self._on_plan, self._warn = store, now, wake, on_plan, warn
        self._me: Member | None = None
        self._version = NO_PLAN
        self._plan: Plan | None = None
        self._remembered: Plan | None = None
        self._members: dict[str, Member] | None = None
        self._gone: dict[str, Member] = {}
        self._seat: tuple[str, Seat | None] = ("", None)  # each with the name of the roster that it is from
        self._roster: tuple[str, dict[str, Seat]] = ("", {})
        self._store_problem: str | None = None
        self._plan_problem: str | None = None
        self._own_problem: str | None = None
        self._steady_since = float("-inf")
        self._writes = 0
        self._writer: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._plan_moved = asyncio.Event()

    async def open(self) -> str:
        address = await self._store.open(self)
        if self._plan_problem:
            await self._store.close()
            raise UsageError(f"this rendezvous id cannot be used: {self._plan_problem}")
        return address

    async def close(self) -> None:
        for task in (self._writer, self._reader):
            if task:
                task.cancel()
        last = self._remembered
        everyone_knows = last and last.over and last is self._plan and not last.lost_any
        await self._store.close(self._version if everyone_knows else None)

    def publish(self, me: Member) -> None:
        if me is self._me or me == self._me:
            return
        joined = me.job != (self._me.job if self._me else "")
        self._me = me
        self._store.publish(data := encode(me))
        self._own_problem = None
        try:
            decode(data, Member)
        except BadRecord as error:  # the leader will ignore it, and must not be waited for in vain
            self._own_problem = f"no node can read what this one tells of itself: {error}"
        if joined:
            self._remembered = None
            self._remember()

    def view(self) -> View:
        roster = self._plan.roster if self._plan and not self._plan.over else ""
        seat_known = self._seat[0] == roster or not roster
        roster_known = self._members is not None and (self._roster[0] == roster or not roster)
        if not (seat_known and (roster_known or self._members is None)) and (not self._reader or self._reader.done()):
            self._reader = asyncio.create_task(self._read(roster))
        return View(
            version=self._version,
            plan=self._plan,
            remembered=self._remembered,
            seat=self._seat[1] if seat_known and roster else None,
            seat_known=seat_known,
            members=self._members,
            gone=self._gone,
            roster=(self._roster[1] if roster else {}) if roster_known else None,
            writes=self._writes,
            problem=self._store_problem or self._plan_problem or self._own_problem,
            hopeless=not self._store.recoverable,
            steady_since=self._steady_since,
        )

    def leads(self) -> bool:
        return self._members is not None

    def distrust_absences(self) -> None:
        self._steady_since = self._now()

    def write(self, action: WritePlan) -> None:
        """One at a time. A write that is dropped here is decided on again once the one before has ended."""
        if self._writer is None or self._writer.done():
            self._writes += 1
            self._writer = asyncio.create_task(self._write(action))
            self._writer.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._wake()
        if not task.cancelled():
            task.result()

    async def _write(self, action: WritePlan) -> None:
        plan = action.plan
        seats = None if action.seats is None else {seat.member: encode(seat) for seat in action.seats}
        expire_s = VERDICT_KEPT_S if plan.over else None
        self._plan_moved.clear()
        with suppress(StoreUnavailable):
            if await self._store.replace_plan(action.version, encode(plan), plan.roster, seats, expire_s):
                if action.seats is not None:
                    self._adopt_roster(plan.roster, {seat.member: seat for seat in action.seats})
        if self._version == action.version:  # deciding again on the same view would only repeat the write
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._plan_moved.wait(), _RETRY_S)

    async def _read(self, roster: str) -> None:
        try:
            if self._members is not None:
                found = await self._store.read_roster(roster)
                if not found:
                    raise StoreUnavailable  # a newer plan has replaced it, and we are about to hear so
                self._adopt_roster(roster, {name: decode(data, Seat) for name, data in found.items()})
            else:
                data = await self._store.read_seat(roster)
                self._seat = roster, None if data is None else decode(data, Seat)
        except StoreUnavailable:
            await asyncio.sleep(_RETRY_S)
        except BadRecord as error:
            self._plan_problem = str(error)
            self._warn(f"cannot follow the job: {error}")
            await asyncio.sleep(10 * _RETRY_S)
        finally:
            asyncio.get_running_loop().call_soon(self._wake)

    def _adopt_roster(self, name: str, seats: dict[str, Seat]) -> None:
        self._roster = name, seats
        self._seat = name, seats.get(self._me.id) if self._me else None
        self._gone = {member: last for member, last in self._gone.items() if member in seats}

    def _remember(self) -> None:
        ended = self._remembered and self._remembered.over
        if self._plan and self._me and self._plan.job == self._me.job and not ended:
            self._remembered = self._plan
            self._on_plan(self._plan)

    def plan_changed(self, version: int, plan: bytes | None) -> None:
        self._version, self._plan_problem = version, None
        try:
            self._plan = None if plan is None else decode(plan, Plan)
        except BadRecord as error:
            self._plan_problem = str(error)
            if self._me:
                self._warn(f"cannot follow the job: {error}")
        else:
            self._remember()
        self._plan_moved.set()
        self._wake()

    def lead_changed(self, members: Mapping[str, bytes] | None) -> None:
        self._members, self._gone = None if members is None else {}, {}
        for member_id, data in (members or {}).items():
            self.member_changed(member_id, data)
        self._wake()

    def member_changed(self, member_id: str, member: bytes | None) -> None:
        if self._members is None:
            return
        last = self._members.pop(member_id, None)
        try:
            if member is not None and (record := decode(member, Member)).id == member_id:
                self._members[member_id] = record
            elif last and member_id in self._roster[1]:
                self._gone[member_id] = last
        except BadRecord as error:
            self._warn(f"ignoring member {member_id[:80]}: {error}")
        self._wake()

    def link_changed(self, problem: str | None) -> None:
        if problem is None and self._store_problem is not None:
            self.distrust_absences()
        self._store_problem = problem
        self._wake()
