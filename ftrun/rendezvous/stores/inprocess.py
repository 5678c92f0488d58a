"""The store of a one-node job: no server, no socket, no set-up."""

from __future__ import annotations

from collections.abc import Mapping

from ftrun.rendezvous.stores.contract import NO_PLAN, Observer, Store


class MemoryHub:
    """One job's records, held in memory. Both MemoryStore and the TCP server keep theirs in one.

    With `only_leader`, no other member ever leads.
    """

    def __init__(self, only_leader: str | None = None) -> None:
        self._only_leader = only_leader
        self.version = NO_PLAN
        self.writes = 0
        self.plan: bytes | None = None
        self.rosters: dict[str, dict[str, bytes]] = {}
        self.members: dict[str, bytes] = {}
        self.observers: dict[str, Observer] = {}
        self.leader: str | None = None

    def set_plan(self, plan: bytes | None) -> None:
        self.writes += 1
        self.version, self.plan = (NO_PLAN if plan is None else self.writes), plan
        for observer in list(self.observers.values()):
            observer.plan_changed(self.version, plan)

    def replace_plan(
        self, version: int, plan: bytes, roster: str, seats: Mapping[str, bytes] | None, is_over: bool
    ) -> bool:
        if version != self.version:
            return False
        if is_over:
            self.rosters = {}
        elif seats is not None:
            self.rosters = {roster: dict(seats)}
        self.set_plan(plan)
        return True

    def set_member(self, member_id: str, member: bytes | None) -> None:
        if member is not None:
            self.members[member_id] = member
        elif self.members.pop(member_id, None) is None:
            return
        if self.leader in self.members:
            self.observers[self.leader].member_changed(member_id, member)
        else:
            candidates = [self._only_leader] if self._only_leader else self.members
            self.leader = next((member_id for member_id in candidates if member_id in self.members), None)
            if self.leader:
                self.observers[self.leader].lead_changed(dict(self.members))


class MemoryStore(Store):
    """The Store that lives in this process."""

    def __init__(self, member_id: str, hub: MemoryHub | None = None) -> None:
        self._id = member_id
        self._hub = hub or MemoryHub()

    async def open(self, observer: Observer) -> str:
        self._hub.observers[self._id] = observer
        observer.plan_changed(self._hub.version, self._hub.plan)
        return "127.0.0.1"

    def publish(self, member: bytes) -> None:
        if self._id in self._hub.observers:
            self._hub.set_member(self._id, member)

    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> bool:
        return self._hub.replace_plan(version, plan, roster, seats, is_over=expire_s is not None)

    async def read_seat(self, roster: str) -> bytes | None:
        return self._hub.rosters.get(roster, {}).get(self._id)

    async def read_roster(self, roster: str) -> dict[str, bytes]:
        return dict(self._hub.rosters.get(roster, {}))

    async def close(self, erase_version: int | None = None) -> None:
        self._hub.observers.pop(self._id, None)
        self._hub.set_member(self._id, None)
        if erase_version == self._hub.version and not self._hub.members:
            self._hub.rosters = {}
            self._hub.set_plan(None)
