"""The truth about a job's training: its worlds, and the shared disk."""

EPOCH_S = 4.0
SNAPSHOTS_PER_SAVE = 3


class Disk:
    def __init__(self):
        self.files = {}  # epoch: (whole, written at)
        self.saves = 0
        self._shards = {}  # of snapshots that are being written out: by world and epoch, who has done its part

    def save(self, epoch, now, whole=True):
        self.files[epoch] = whole, now
        self.saves += whole

    def add_shard(self, world, epoch, name, now):
        written = self._shards.setdefault((world, epoch), set())
        written.add(name)
        if written == world.seats.keys() and not self.files.get(epoch, (False,))[0]:
            self.save(epoch, now)


class World:
    """One generation's ranks. They train only while all of them run."""

    def __init__(self, sim, plan, seats):
        self.sim, self.plan, self.seats = sim, plan, seats
        self.machines = {}
        self.disk_epoch = plan.checkpoint.order[0] if plan.checkpoint else 0
        self.epoch = self.disk_epoch if plan.snapshot is None else plan.snapshot
        self.is_broken = False
        self.held_up_by = None  # the rank that all the others wait for
        self.is_hung = False  # for good
        self.finished = set()

    @property
    def is_training(self):
        is_complete = len(self.machines) == len(self.seats) and not self.is_broken and self.held_up_by is None
        return is_complete and not any(machine.host.is_frozen for machine in self.machines.values())

    @property
    def is_advancing(self):
        return self.is_training and self.epoch < self.sim.epochs

    def join(self, machine):
        self.machines[machine.host.id] = machine
        if len(self.machines) == len(self.seats):
            self.sim.after(EPOCH_S, self._train)

    def _train(self):
        sim = self.sim
        if self.is_advancing:
            sim.judge.trained(self)
            self.epoch += 1
            self._save()
        if self.is_training and self.epoch >= sim.epochs:
            for machine in self.machines.values():
                machine.host.later(sim.chance.uniform(0, 2), machine.exit_ranks, self)
        elif not self.is_broken:
            sim.after(EPOCH_S, self._train)
        if sim.store.plan and (sim.store.plan.request or sim.store.plan.silent):
            self._tick(0)

    def _save(self):
        sim, epoch = self.sim, self.epoch
        for machine in self.machines.values() if sim.takes_snapshots else ():
            machine.take_snapshot(self, epoch)
        if not sim.takes_snapshots or epoch % SNAPSHOTS_PER_SAVE == 0 or epoch == sim.epochs:
            self.write(epoch)
            sim.log(f"generation {self.plan.generation} saves e{epoch}")
        else:
            sim.log(f"generation {self.plan.generation} keeps e{epoch} in memory")

    def write(self, epoch, whole=True):
        self.sim.disk.save(epoch, self.sim.now, whole)
        first = min(self.seats.values(), key=lambda seat: seat.group_rank)
        self.machines[first.member].committed.add((epoch, (whole, self.sim.now)))

    def hold_up(self, rank, for_s):
        """For good, by a rank that is stopped, if `for_s` is None. Otherwise by a healthy one that is busy."""
        self.held_up_by, self.is_hung = rank, for_s is None
        for machine in self.machines.values():
            machine.host.later(60 + self.sim.chance.uniform(0, 1), machine.report_stall, self)
        self._tick(self.sim.timing.node_timeout_s / 2)
        if for_s is not None:
            self.sim.after(for_s, self._go_on)

    def _go_on(self):
        self.held_up_by = None
        for machine in self.machines.values():
            machine.host.later(self.sim.chance.uniform(0, 0.5), machine.report_stall, self)

    def break_(self):
        if not self.is_broken and self.epoch < self.sim.epochs:
            self.is_broken = True
            for machine in self.machines.values():
                # Under NCCL a peer may notice nothing until its timeout.
                machine.host.later(self.sim.chance.choice([self.sim.latency(), 1800]), machine.fail, self, True)
            self._tick(self.sim.timing.node_timeout_s / 2)

    def _tick(self, delay_s):
        """A real agent looks twice a second. These look only when there is something to see."""
        for machine in self.machines.values():
            machine.host.later(delay_s, machine.host.wake)
