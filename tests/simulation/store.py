"""etcd as agents experience it: leases, a leader key, and two watches that lag independently."""

import asyncio

from ftrun.rendezvous.protocol.records import NO_PLAN, Plan, Seat, decode
from ftrun.rendezvous.stores.contract import Store, StoreUnavailable


class Etcd:
    def __init__(self, sim):
        self.sim = sim
        self.is_up = True
        self._revision = 0
        self.wipe()

    def wipe(self):
        self.version, self.data, self.rosters, self.members, self.leader = NO_PLAN, None, {}, {}, None
        self.plan = None  # decoded, for the judge

    def compare_and_swap(self, writer, version, data, roster, seats):
        if version != self.version:
            return False
        if seats is not None:
            self.rosters = {roster: seats}
        plan = decode(data, Plan)
        seated = {name: decode(seat, Seat) for name, seat in self.rosters.get(roster, {}).items()}
        self.sim.judge.plan_written(writer, self.plan, plan, seated, len(data))
        self._revision += 1
        self.version, self.data, self.plan = self._revision, data, plan
        for host in self.sim.hosts:
            host.connection.deliver("plan", "plan_changed", self.version, data)
        return True

    def put(self, host, member):
        """None takes the member away, and the leader key with it."""
        if member is None and self.members.pop(host.id, None) is None:
            return
        if member is not None:
            self.members[host.id] = member
        if member is None and self.leader is host:
            self.leader = None
            host.connection.deliver("members", "lead_changed", None)
        if self.leader:
            self.leader.connection.deliver("members", "member_changed", host.id, member)
        else:
            self.sim.after(self.sim.latency(), self._elect)

    def _elect(self):
        able = [host for host in self.sim.hosts if host.id in self.members and host.reaches_store]
        if self.leader is None and able:
            self.leader = self.sim.chance.choice(able)
            self.sim.log(f"{self.leader.id} leads")
            self.leader.connection.deliver("members", "lead_changed", dict(self.members))

    def drop_leases(self):
        holders = [host for host in self.sim.hosts if host.id in self.members]
        for host in self.sim.chance.sample(holders, len(holders)):
            self.put(host, None)
            host.connection.lose_lease()


class Connection(Store):
    def __init__(self, host):
        self._host, self._sim, self._etcd = host, host.sim, host.sim.store
        self._observer = self._member = None
        self._is_connected = self._has_lease = False
        self._session = 0  # messages of an earlier one never arrive
        self._stream_ends = {"plan": 0.0, "members": 0.0, "publish": 0.0}

    async def open(self, observer):
        while not self._host.reaches_store:
            await asyncio.sleep(1)
        self._observer, self._is_connected, self._has_lease = observer, True, True
        self._session += 1
        self._host.was_unreachable_at = min(self._host.was_unreachable_at, self._sim.now)
        observer.plan_changed(self._etcd.version, self._etcd.data)
        return self._host.id

    def publish(self, member):
        is_first, self._member, session = self._member is None, member, self._session

        def arrive():
            if session == self._session and self._host.id in self._etcd.members:
                self._etcd.put(self._host, member)

        if is_first:
            self._etcd.put(self._host, member)
        elif self._is_connected and self._has_lease:
            self._sim.after(self._in_order("publish"), arrive)

    async def replace_plan(self, version, plan, roster, seats=None, expire_s=None):
        sim, outcome, delay_s = self._sim, [], self._sim.latency()
        is_uncertain = sim.now < sim.writes_uncertain_until  # it may land at any time, or never
        if is_uncertain:
            delay_s = sim.chance.choice([delay_s, sim.chance.uniform(0, 7), None])

        def land():
            if self._etcd.is_up:
                outcome.append(self._etcd.compare_and_swap(self._host, version, plan, roster, seats))

        if delay_s is not None and self._host.reaches_store:
            sim.after(delay_s, land)
        await asyncio.sleep(sim.chance.uniform(0.1, 3) if is_uncertain else 1.1 * delay_s + sim.latency())
        if is_uncertain or not outcome:
            raise StoreUnavailable
        return outcome[0]

    async def read_seat(self, roster):
        return (await self.read_roster(roster)).get(self._host.id)

    async def read_roster(self, roster):
        await asyncio.sleep(self._sim.latency())
        if not self._host.reaches_store:
            raise StoreUnavailable
        return dict(self._etcd.rosters.get(roster, {}))

    async def close(self, erase_version=None):
        delay_s = self._in_order("publish") if self._host.reaches_store else self._sim.timing.lease_s
        self._sim.after(delay_s, self._etcd.put, self._host, None)

    def deliver(self, stream, news, *arguments):
        if self._is_connected and not self._host.is_cut_off and self._host.is_alive:
            self._host.later(self._in_order(stream), self._hear, self._session, news, arguments)

    def _hear(self, session, news, arguments):
        if session == self._session:
            getattr(self._observer, news)(*arguments)

    def _in_order(self, stream):
        self._stream_ends[stream] = max(self._stream_ends[stream] + 1e-9, self._sim.now + self._sim.latency())
        return self._stream_ends[stream] - self._sim.now

    def lose(self):
        """The lease runs out on etcd's side, and the agent finds out in its own time."""
        host, self._is_connected = self._host, False
        session = self._session = self._session + 1
        if (host.is_cut_off or host.is_frozen) and host.id not in self._etcd.members:
            host.was_unreachable_at = float("inf")

        def expire():
            if session == self._session and (host.is_cut_off or host.is_frozen or not host.is_alive):
                host.was_unreachable_at = float("inf")
            if session == self._session and self._etcd.is_up:
                self._etcd.put(host, None)

        def notice():
            if session == self._session and self._observer:
                self._observer.lead_changed(None)
                self._observer.link_changed("no answer")

        self._sim.after(self._sim.timing.lease_s * self._sim.chance.uniform(0.75, 1.1), expire)
        host.later(self._sim.chance.uniform(0, 2), notice)

    def lose_lease(self):
        if not self._host.reaches_store:
            self._host.was_unreachable_at = float("inf")
        self._has_lease = False
        self._host.later(self._sim.chance.uniform(0, 1.5), self.reconnect)

    def reconnect(self):
        """Reads the present state, as after a compaction: whatever happened in between is never seen."""
        host, observer = self._host, self._observer
        if not host.reaches_store or observer is None or host.exit:
            return
        self._session += 1
        self._is_connected = self._has_lease = True
        host.was_unreachable_at = min(host.was_unreachable_at, self._sim.now)
        self._sim.log(f"{host.id} reaches the store again")
        observer.link_changed("the lease may have run out")
        observer.plan_changed(self._etcd.version, self._etcd.data)
        self._etcd.put(host, self._member)
        observer.lead_changed(dict(self._etcd.members) if self._etcd.leader is host else None)
        observer.link_changed(None)
