"""etcd as agents experience it: leases, a leader key, and two watches that lag independently."""


class Store:
    def __init__(self, sim):
        self.sim = sim
        self.up = True
        self.version, self.plan, self.rosters = 0, None, {}
        self.revision = 0
        self.members = {}
        self.leader = None

    def compare_and_swap(self, writer, write):
        if write.version != self.version:
            return
        if write.seats is not None:
            self.rosters = {write.plan.roster: {seat.member: seat for seat in write.seats}}
        self.sim.judge.plan_written(writer, self.plan, write.plan, self.rosters.get(write.plan.roster, {}))
        self.revision += 1
        self.version, self.plan = self.revision, write.plan
        for agent in self.sim.agents:
            agent.deliver("plan", agent.hear_plan, self.version, self.plan)

    def put(self, agent, member):
        if member is None and self.members.pop(agent.id, None) is None:
            return
        if member is not None:
            self.members[agent.id] = member
        if member is None and self.leader is agent:
            self.leader = None
            agent.deliver("members", agent.hear_lead, None)
        if self.leader:
            self.leader.deliver("members", self.leader.hear_member, agent.id, member)
        else:
            self.sim.after(self.sim.latency(), self.elect)

    def elect(self):
        able = [each for each in self.sim.agents if each.id in self.members and each.reaches_store]
        if self.leader is None and able:
            self.leader = self.sim.chance.choice(able)
            self.sim.log(f"{self.leader.id} leads")
            self.leader.deliver("members", self.leader.hear_lead, dict(self.members))

    def drop_leases(self):
        holders = [each for each in self.sim.agents if each.id in self.members]
        for agent in self.sim.chance.sample(holders, len(holders)):
            self.put(agent, None)
            agent.notice_lost_lease()

    def wipe(self):
        self.version, self.plan, self.rosters, self.members, self.leader = 0, None, {}, {}, None
