"""An agent's loop and link, as `launcher.agent` and `rendezvous.link` run them, on simulated time."""

from msgspec.structs import replace

from ftrun.rendezvous.protocol import decide as protocol
from ftrun.rendezvous.protocol.inputs import Clear, Exit, Join, Launch, Observations, Settle, View, WritePlan
from ftrun.rendezvous.protocol.records import Departure, Member
from simulation import wording
from simulation.machine import Machine


class Agent:
    def __init__(self, sim, name):
        self.sim, self.store, self.id = sim, sim.store, name
        self.me = Member(id=name, node=name, address=name, config=sim.config, nproc=sim.chance.randint(1, 2))
        self.machine = Machine(self)
        self.clock_rate, self.clock_offset = sim.chance.uniform(0.97, 1.03), sim.chance.uniform(0, 1e6)
        self.alive, self.paused, self.cut = True, False, False
        self.exit = None
        self.was_unreachable_at = -1.0  # by a fault of its own, for long enough to lose its lease
        self._connected = False
        self._session = 0  # messages of an earlier connection never arrive
        self._stream_ends = {"plan": 0.0, "members": 0.0, "publish": 0.0}
        self._deferred, self._paused_at, self._suspended_s = [], 0.0, 0.0
        self._version, self._plan, self._remembered, self._members, self._gone = 0, None, None, None, {}
        self._roster, self._reading = ("", {}), False
        self._problem, self._steady_since = "not connected", float("-inf")
        self._published, self._writing, self._writes = None, False, 0
        self._since, self._wake_at = {}, float("inf")
        self._saved_before_request = None

    @property
    def reaches_store(self):
        return self.alive and not self.paused and not self.cut and self.store.up

    def now(self):
        return self.clock_offset + (self.sim.now - self._suspended_s) * self.clock_rate

    def later(self, delay_s, work, *args):
        self.sim.after(delay_s, self._run, work, args)

    def _run(self, work, args):
        if self.paused:
            self._deferred.append((work, args))
        elif self.alive:
            work(*args)
            self.step()

    def update(self, **fields):
        self.me = replace(self.me, **fields)

    def depart(self, kind, code):
        if self.me.departure is None:
            self.update(departure=Departure(member=self.id, node=self.id, kind=kind, reason=kind, exit_code=code))

    # The link

    def _in_order(self, stream):
        self._stream_ends[stream] = max(self._stream_ends[stream] + 1e-9, self.sim.now + self.sim.latency())
        return self._stream_ends[stream] - self.sim.now

    def deliver(self, stream, hear, *args):
        if self._connected and not self.cut:
            session = self._session
            self.later(self._in_order(stream), lambda: session == self._session and hear(*args))

    def hear_plan(self, version, plan):
        self._version, self._plan = version, plan
        if plan and plan.job == self.me.job and not (self._remembered and self._remembered.over):
            self._remembered = plan

    def hear_lead(self, members):
        self._members, self._gone = members, {}

    def hear_member(self, name, member):
        if self._members is not None and member:
            self._members[name] = member
        elif self._members is not None and name in self._members:
            self._gone[name] = self._members.pop(name)

    def lose_link(self):
        """The lease runs out on the store's side, and the agent finds out in its own time."""
        self._connected = False
        session = self._session = self._session + 1
        if (self.cut or self.paused) and self.id not in self.store.members:
            self.was_unreachable_at = float("inf")

        def expire():
            if session == self._session and (self.cut or self.paused or not self.alive):
                self.was_unreachable_at = float("inf")
            if session == self._session and self.store.up:
                self.store.put(self, None)

        def notice():
            if session == self._session:
                self._problem, self._members = "no answer", None

        self.sim.after(self.sim.timing.lease_s * self.sim.chance.uniform(0.75, 1.1), expire)
        self.later(self.sim.chance.uniform(0, 2), notice)

    def notice_lost_lease(self):
        if not self.reaches_store:
            self.was_unreachable_at = float("inf")
        self._published = "lost"
        self.later(self.sim.chance.uniform(0, 1.5), self.connect)

    def connect(self):
        """Reads the present state, as after a compaction: whatever happened in between is never seen."""
        if not self.reaches_store:
            return
        first = self._published is None
        self._session += 1
        self._connected, self._problem, self._members = True, None, None
        self.was_unreachable_at = min(self.was_unreachable_at, self.sim.now)
        if not first:
            self.sim.log(f"{self.id} reaches the store again")
            self._steady_since = self.now()
        self.hear_plan(self.store.version, self.store.plan)
        self._published = self.me
        self.store.put(self, self.me)
        if self.store.leader is self:
            self.hear_lead(dict(self.store.members))

    def pause(self):
        if self.alive and not self.paused:
            self.paused, self._paused_at = True, self.sim.now
            self.lose_link()

    def resume(self):
        if not self.paused:
            return
        self.paused = False
        if self.sim.now - self._paused_at > 2.5:
            self._suspended_s += self.sim.now - self._paused_at
            self._steady_since = self.now()
        self._wake_at = float("inf")
        deferred, self._deferred = self._deferred, []
        self._run(lambda: None, ())  # one decision on the stale view
        for work, args in deferred:
            self._run(work, args)
        self.later(self.sim.chance.uniform(0, 1.5), self.connect)

    def die(self):
        self.alive = self.paused = False
        self.machine.end_ranks()
        self.machine.gpu_held = False
        self.lose_link()

    def _publish(self):
        if self._published not in ("lost", None) and self._published is not self.me and self._connected:
            self._published = member = self.me
            session = self._session

            def arrive():
                if session == self._session and self.id in self.store.members:
                    self.store.put(self, member)

            self.sim.after(self._in_order("publish"), arrive)

    def _read_roster(self, name):
        def answer():
            self._reading = False
            if self.reaches_store and name in self.store.rosters:
                self._roster = name, self.store.rosters[name]

        self._reading = True
        self.later(self.sim.latency() + (0 if name in self.store.rosters and self.reaches_store else 1), answer)

    def _write(self, write):
        def done():
            self._writing = False

        self._writing, self._writes = True, self._writes + 1
        delay_s = self.sim.latency()
        if self.sim.now < self.sim.writes_uncertain_until:  # it may land at any time, or never
            self.later(self.sim.chance.uniform(0.1, 3), done)
            delay_s = self.sim.chance.choice([delay_s, self.sim.chance.uniform(0, 7), None])
        else:
            self.later(delay_s + 0.2, done)
        if delay_s is not None and self.reaches_store:
            self.sim.after(delay_s, lambda: self.store.up and self.store.compare_and_swap(self, write))

    def _view(self):
        name = self._plan.roster if self._plan and not self._plan.over else ""
        roster = {} if not name else self._roster[1] if self._roster[0] == name else None
        if roster is None and not self._reading and not self._problem:
            self._read_roster(name)
        return View(
            version=self._version,
            plan=self._plan,
            remembered=self._remembered,
            seat=roster.get(self.id) if roster else None,
            seat_known=roster is not None,
            members=self._members,
            gone=self._gone,
            roster=roster if self._members is not None else None,
            writes=self._writes,
            problem=self._problem,
            steady_since=self._steady_since,
        )

    # The loop

    def step(self):
        before = None
        while self.alive and self.me is not before:
            before = self.me
            self._publish()
            now = self.now()
            decision = protocol.decide(self._view(), self.me, self._senses(), self.sim.timing, now, self._since)
            self._since = decision.since
            for action in decision.actions:
                self._act(action)
            self.sim.judge.decided(self, self._plan)
            if decision.wake_at < self._wake_at:
                self._wake_at = decision.wake_at
                self.later((decision.wake_at - now) / self.clock_rate + 1e-6, self._woken, decision.wake_at)

    def _woken(self, due):
        if due == self._wake_at:
            self._wake_at = float("inf")

    def _senses(self):
        plan = self._remembered
        if not (plan and plan.request):
            self._saved_before_request = None
        elif self._saved_before_request is None:
            self._saved_before_request = self.sim.disk.saves
        saved = self._saved_before_request not in (None, self.sim.disk.saves)
        return Observations(
            world_advancing=bool(plan and plan.silent) and self.machine.advancing, saved_since_request=saved
        )

    def _act(self, action):
        if changes := protocol.member_changes(action):
            self.sim.log(f"{self.id} {wording.of_action(action)}")
            self.update(**changes)
        match action:
            case WritePlan() if not self._writing:
                self._write(action)
            case Join():
                self._remembered = None
                self.hear_plan(self._version, self._plan)
            case Launch(plan, seat):
                self.machine.launch(plan, seat)
            case Clear():
                self.machine.clear()
            case Settle(order):
                self.machine.settle(order)
            case Exit():
                self.exit = action
                self.sim.judge.exited(self, action)
                if self.reaches_store:
                    self.sim.after(self._in_order("publish"), self.store.put, self, None)
                self.alive = False
                self.machine.end_ranks()
                self.machine.gpu_held = False
                if not self.reaches_store:
                    self.sim.after(self.sim.timing.lease_s, self.store.put, self, None)
