"""Ranks, GPUs and a shared file system that each node sees late."""

from ftrun.rendezvous.protocol.records import Cause, Checkpoint, Listing

EPOCH_S = 4.0


class Disk:
    def __init__(self):
        self.files = {}  # epoch: (whole, written at)
        self.saves = 0

    def save(self, epoch, now, whole=True):
        self.files[epoch] = whole, now
        self.saves += whole


class World:
    """One generation's ranks. They train only while all of them run."""

    def __init__(self, sim, plan, seats):
        self.sim, self.plan, self.seats = sim, plan, seats
        self.machines = {}
        self.epoch = plan.checkpoint.order[0] if plan.checkpoint else 0
        self.broken = False
        self.finished = set()

    @property
    def training(self):
        complete = len(self.machines) == len(self.seats) and not self.broken
        return complete and not any(each.agent.paused for each in self.machines.values())

    def join(self, machine):
        self.machines[machine.agent.id] = machine
        if len(self.machines) == len(self.seats):
            self.sim.after(EPOCH_S, self._train)

    def _train(self):
        if self.training and self.epoch < self.sim.epochs:
            self.sim.judge.trained(self)
            self.epoch += 1
            self.sim.disk.save(self.epoch, self.sim.now)
            self.sim.log(f"generation {self.plan.generation} saves e{self.epoch}")
        if self.epoch >= self.sim.epochs and self.training:
            for machine in self.machines.values():
                machine.agent.later(self.sim.chance.expovariate(1), machine.finish, self)
        elif not self.broken:
            self.sim.after(EPOCH_S, self._train)
        for machine in self.machines.values():
            if machine.agent.me.stage == "working" and self.sim.store.plan and self.sim.store.plan.request:
                machine.agent.later(0, lambda: None)

    def break_(self):
        if not self.broken and self.epoch < self.sim.epochs:
            self.broken = True
            for machine in self.machines.values():
                # Under NCCL a peer may notice nothing until its timeout.
                delay_s = self.sim.chance.choice([self.sim.latency(), 1800])
                machine.agent.later(delay_s, machine.fail, self, True)
                machine.agent.later(self.sim.timing.node_timeout_s / 2, lambda: None)


class Machine:
    def __init__(self, agent):
        self.agent, self.sim = agent, agent.sim
        self.world = None  # while its ranks live
        self.gpu_held = False
        self.gpu_broken = False
        self.lag_s, self.mounted = 0.0, True
        self._settled, self._settling, self._failed_at, self._clears = 0, False, float("inf"), 0

    @property
    def advancing(self):
        return bool(self.world and self.world.training and self.world.epoch < self.sim.epochs)

    def launch(self, plan, seat):
        world = self.sim.judge.launched(self, plan, seat)
        self.world, self.gpu_held = world, True
        world.join(self)
        if world.broken:
            self.agent.later(1800, self.fail, world, True)

    def finish(self, world):
        if self.world is world and self.agent.me.stage == "working" and not self.agent.me.failure:
            world.finished.add(self.agent.id)
            self.agent.update(stage="finished")

    def fail(self, world, secondary):
        me = self.agent.me
        if self.world is world and me.stage == "working" and me.failure is None:
            who = {"member": me.id, "node": me.node, "rank": me.seat.first_rank, "at": self.agent.now()}
            self.agent.update(failure=Cause(kind="crash", summary=f"crash on {me.id}", secondary=secondary, **who))
            world.break_()

    def end_ranks(self):
        world, self.world = self.world, None
        if world:
            world.break_()

    def clear(self):
        chance = self.sim.chance
        self._clears += 1
        if self.world:
            self._failed_at = self.sim.now
        self.agent.later(chance.choice([0.02, 0.02, 3, 25]) if self.world else 0, self._ranks_gone)

    def _ranks_gone(self):
        self.end_ranks()
        self.agent.later(self.sim.chance.choice([0, 0, 0, 12]) if self.gpu_held else 0, self._gpus_free)

    def _gpus_free(self):
        self.gpu_held, self._settled = False, 0
        if self.gpu_broken:
            self.agent.depart("node_unfit", 75)
        self.agent.update(stage="ready", port=self._clears, listing=self.look())
        self.agent.later(0.5, self._relist, self._clears)

    def _relist(self, clears):
        if clears == self._clears and self.agent.me.stage == "ready":
            if (listing := self.look()) != self.agent.me.listing:
                self.agent.update(listing=listing)
            plan = self.sim.store.plan
            self.agent.later(1 if plan and plan.phase == "gathering" and plan.nodes else 5, self._relist, clears)

    def visible(self):
        files = self.sim.disk.files if self.mounted else {}
        return {epoch: file for epoch, file in files.items() if file[1] + self.lag_s <= self.sim.now}

    def look(self):
        if not self.sim.config.checkpoints:
            return None
        files = self.visible()
        whole = sorted((epoch for epoch, (is_whole, _) in files.items() if is_whole), reverse=True)
        return Listing(
            whole=tuple(Checkpoint(name=f"e{epoch}", order=(epoch,)) for epoch in whole[:3]),
            late=sum(files[epoch][1] > self._failed_at for epoch in whole),
            ours=len(whole[:3]),
            torn="torn" if len(whole) < len(files) else "",
            settled=self._settled,
        )

    def settle(self, order):
        def move():
            keep, files = int(order.keep[1:]) if order.keep else 0, self.visible()
            top = max((epoch for epoch, (whole, _) in files.items() if whole), default=None)
            if (keep in files or not keep) and (top is None or f"e{top}" in (order.keep, order.newest)):
                for epoch in [epoch for epoch, (whole, _) in files.items() if epoch > keep or not whole]:
                    self.sim.judge.set_aside(self.agent, epoch)
                    del self.sim.disk.files[epoch]
            self._settled, self._settling = order.number, False
            self.agent.update(listing=self.look())

        if not self._settling:
            self._settling = True
            self.agent.later(self.sim.latency(), move)
