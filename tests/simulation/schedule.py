"""One seeded history: a job of random shape, and the faults that befall it."""

import heapq
import itertools
import random

from ftrun.rendezvous.protocol.inputs import Timing
from ftrun.rendezvous.protocol.records import JobConfig
from simulation import wording
from simulation.agent import Agent
from simulation.judge import Judge, Violation
from simulation.machine import Disk
from simulation.store import Store

HORIZON_S = 20_000
STORE_FAULTS = ("outage", "leases_vanish", "suspend_job", "uncertain_writes", "slow_watches", "wipe")
OTHER_FAULTS = (
    *("crash", "crash", "crash", "crash_while_saving", "die", "die", "pause", "cut", "cut_world"),
    *("arrive", "terminate", "break_gpu", "lagging_mount", "lose_mount"),
)


class Simulation:
    def __init__(self, seed, transcript=False):
        self.chance = chance = random.Random(seed)
        self.transcript = [] if transcript else None
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        most = chance.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, chance.randint(5, 14)])
        least = chance.randint(1, most)
        self.config = JobConfig(
            min_nodes=least,
            max_nodes=most,
            node_multiple=2 if most % 2 == 0 and chance.random() < 0.15 else 1,
            checkpoints=chance.random() < 0.8,
        )
        self.timing = Timing(join_timeout_s=120)
        self.epochs = chance.randint(3, 10)
        self.store, self.disk, self.judge = Store(self), Disk(), Judge(self)
        self.agents = []
        self.only_store_faults = chance.random() < 0.2
        self.writes_uncertain_until = self._slow_until = 0.0
        self.crashes = 0
        self.wiped = False
        self.outages_s = 0.0
        self.cut_at, self._fs_changed_at = {}, float("-inf")
        self._faults_left = chance.randint(1, 6)
        self._in_phase = None  # the next fault strikes when the plan is in this phase
        self.log(wording.LEGEND)
        option = "with" if self.config.checkpoints else "without"
        self.log(f"a job of {self.epochs} epochs with --nnodes={least}:{most}, {option} --checkpoint-dir")
        for _ in range(most + chance.choice([0, 0, 1, 2])):
            self.after(chance.uniform(0, 2), self.arrive)
        self.after(chance.uniform(3, 15), self._strike)

    @property
    def machines(self):
        return [each.machine for each in self.agents]

    def run(self):
        try:
            while self._queue and self.now < HORIZON_S and (self.now < 3 or any(each.alive for each in self.agents)):
                self.now, _, work, args = heapq.heappop(self._queue)
                work(*args)
                if self._in_phase and self.store.plan and self.store.plan.phase == self._in_phase:
                    self._in_phase = None
                    self.after(self.chance.choice([0, 0.005, 0.05, 2]) * self.chance.random(), self._strike)
            self.judge.at_the_end()
            self.log("every invariant held")
        except Violation as violation:
            self.log(f"VIOLATION of {violation}")
            raise
        return self

    def after(self, delay_s, work, *args):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), work, args))

    def latency(self):
        return self.chance.uniform(0, 1.0) if self.now < self._slow_until else self.chance.uniform(0.001, 0.01)

    def log(self, text):
        if self.transcript is not None:
            self.transcript.append(f"{self.now:9.3f}  {text}")

    def fs_changed_since(self, moment):
        return self._fs_changed_at >= moment

    def _strike(self):
        living = [each for each in self.agents if each.alive]
        if not living or self.judge.verdicts:
            return
        fault = self.chance.choice(STORE_FAULTS if self.only_store_faults else STORE_FAULTS + OTHER_FAULTS * 2)
        victim, for_s = self.chance.choice(living), self.chance.choice([1, 5, 15, 40])
        self.log(f"FAULT: {wording.FAULTS[fault].format(node=victim.id, for_s=for_s)}")
        getattr(self, fault)(victim, for_s)
        self._faults_left -= 1
        if self._faults_left and not self.only_store_faults and self.chance.random() < 0.5:
            self._in_phase = self.chance.choice(["stopping", "gathering", "running"])
        elif self._faults_left:
            self.after(self.chance.uniform(0, 15) + for_s * self.only_store_faults, self._strike)

    def arrive(self, *_):
        # Somebody new cannot tell an etcd that has lost its data from one that never had the job.
        if len(self.agents) < 16 and not (self.wiped and self.store.plan is None):
            self.agents.append(agent := Agent(self, f"n{len(self.agents)}"))
            agent.later(0, agent.connect)

    def outage(self, _, for_s):
        def back():
            self.store.up = True
            for agent in self.agents:
                agent.lose_link()  # a restart gives every lease its full time again
                agent.later(self.chance.uniform(0, 2), agent.connect)

        if self.store.up:
            self.store.up = False
            self.outages_s += for_s
            for agent in self.agents:
                agent.lose_link()
            self.after(for_s, back)

    def wipe(self, victim, for_s):
        """Survived while the job is at rest; in the middle of a recovery it may end the job."""
        plan = self.store.plan
        settled = plan and plan.phase == "running" and all(each.me.job and each.reaches_store for each in self.agents)
        if settled and self.now > self._slow_until + 3 and all(each._plan is plan for each in self.agents):
            if len(self.judge.worlds[plan.job, plan.generation].machines) == plan.nodes:
                self.wiped = True
                self.outage(victim, for_s)
                self.store.wipe()

    def leases_vanish(self, *_):
        if self.store.up:
            self.store.drop_leases()

    def suspend_job(self, _, for_s):
        if self.only_store_faults and any(each.paused for each in self.agents):
            return  # two suspensions that overlap would wake some nodes long before others
        for agent in self.agents:
            agent.pause()
            self.after(for_s + self.chance.uniform(0, 1), agent.resume)

    def uncertain_writes(self, _, for_s):
        self.writes_uncertain_until = self.now + for_s

    def slow_watches(self, _, for_s):
        self._slow_until = self.now + for_s

    def crash(self, victim, _):
        if victim.machine.world:
            self.crashes += 1
            victim.later(0, victim.machine.fail, victim.machine.world, False)

    def crash_while_saving(self, victim, for_s):
        if (world := victim.machine.world) and world.training and victim.me.stage == "working":
            self.disk.save(world.epoch + 1, self.now, whole=False)
            self.crash(victim, for_s)

    def die(self, victim, _):
        victim.die()

    def pause(self, victim, for_s):
        victim.pause()
        self.after(for_s, victim.resume)

    def cut(self, victim, for_s):
        def heal():
            victim.cut = False
            victim.later(self.chance.uniform(0, 1.5), victim.connect)

        if not victim.cut:
            victim.cut, self.cut_at[victim.id] = True, self.now
            victim.lose_link()
            self.after(for_s, heal)

    def cut_world(self, _, for_s):
        for agent in self.agents:
            if agent.machine.world:
                self.cut(agent, 5 * for_s)

    def terminate(self, victim, _):
        victim.later(0, victim.depart, "signal", 143)

    def break_gpu(self, victim, for_s):
        victim.machine.gpu_broken = True
        self.crash(victim, for_s)

    def lagging_mount(self, victim, for_s):
        victim.machine.lag_s, self._fs_changed_at = for_s, self.now

    def lose_mount(self, victim, _):
        victim.machine.mounted, self._fs_changed_at = False, self.now
