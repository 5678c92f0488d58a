"""Simulated time, the hosts of one job, and the judge who watches them."""

import heapq
import itertools

from ftrun.rendezvous.protocol.inputs import Timing
from simulation.host import Host
from simulation.judge import Judge, Violation
from simulation.store import Etcd
from simulation.training import Disk

HORIZON_S = 20_000
MAX_HOSTS = 16


class Simulation:
    def __init__(self, chance, config, epochs, takes_snapshots=False, only_store_faults=False, transcript=False):
        self.chance, self.config, self.epochs = chance, config, epochs
        self.takes_snapshots, self.only_store_faults = takes_snapshots, only_store_faults
        self.transcript = [] if transcript else None
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        self.timing = Timing(join_timeout_s=120, tick_s=float("inf"))
        self.store, self.disk, self.judge = Etcd(self), Disk(), Judge(self)
        self.hosts = []
        self.on_phase = {}  # what to do once, when the plan next enters that phase

        # What the faults have done so far
        self.writes_uncertain_until = self.slow_until = self.outages_s = 0.0
        self.script_faults = 0
        self.was_wiped = self.has_frozen_any = False
        self.cut_at, self.mounts_changed_at = {}, float("-inf")
        self.requests = {}  # by id, each with how many saves there had been

    def run(self):
        try:
            while self._queue and self.now < HORIZON_S and (self.now < 3 or any(it.is_alive for it in self.hosts)):
                self.now, _, work, arguments = heapq.heappop(self._queue)
                work(*arguments)
                if self.on_phase and self.store.plan and self.store.plan.phase in self.on_phase:
                    self.on_phase.pop(self.store.plan.phase)()
            self.judge.at_the_end()
        except Violation as violation:
            self.log(f"VIOLATION of {violation}")
            raise
        return self

    def add_host(self):
        # Somebody new cannot tell an etcd that has lost its data from one that never had the job.
        if len(self.hosts) < MAX_HOSTS and not (self.was_wiped and self.store.plan is None):
            self.hosts.append(Host(self, f"n{len(self.hosts)}"))

    def after(self, delay_s, work, *arguments):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), work, arguments))

    def latency(self):
        return self.chance.uniform(0, 1.0) if self.now < self.slow_until else self.chance.uniform(0.001, 0.01)

    def log(self, text):
        if self.transcript is not None:
            self.transcript.append(f"{self.now:7.2f}  {text}")
