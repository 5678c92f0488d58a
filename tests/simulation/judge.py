"""What must always hold, checked against the truth that no agent can see. Numbers as in docs/architecture.md."""

from ftrun.rendezvous.protocol.actions import Exit, Teardown
from simulation import wording
from simulation.training import World


class Violation(AssertionError):
    pass


def require(holds, invariant, what):
    if not holds:
        raise Violation(f"invariant {invariant}: {what}")


class Judge:
    def __init__(self, sim):
        self.sim = sim
        self.worlds = {}  # by job and generation
        self.verdicts = {}
        self._began_at = {}  # by world

    def plan_written(self, writer, before, plan, seats, size_bytes):
        sim, key = self.sim, (plan.job, plan.generation)
        if sim.transcript is not None:
            sim.log(f"{writer.id} {wording.of_write(before, plan, seats, writer.reason_for_write)}")
        require(size_bytes < 8000, 7, "a plan must be small")
        if plan.job in self.verdicts:
            require(sim.was_wiped, 4, "a plan was written after the verdict")
        if plan.phase == "running" and key not in self.worlds:
            self._check_start(plan, seats)
            world = self.worlds[key] = World(sim, plan, seats)
            self._began_at[world] = sim.now
        if plan.phase == "succeeded":
            require(self.worlds[key].finished == self.worlds[key].seats.keys(), 4, "success before every rank's exit 0")
        if plan.over:
            self.verdicts.setdefault(plan.job, plan)
        require(plan.budget.restarts <= sim.script_faults, 5, "the script was charged for a machine or a request")
        for host in (host for host in sim.hosts for it in plan.suspects if it.failed_check and it.member == host.id):
            is_innocent = host.machine.has_data_path and host.is_alive and not sim.has_frozen_any
            require(not is_innocent, 11, f"the node check named {host.id}, which is sound")
        if sim.only_store_faults and plan.phase not in ("gathering", "running", "succeeded"):
            require(plan.cause and plan.cause.kind == "grow", 5, "trouble with the store stopped healthy ranks")
        if plan.cause and before and before.phase == "running" != plan.phase:
            self._check_reason_to_stop(before, plan.cause, self.worlds[key])

    def _check_reason_to_stop(self, before, cause, world):
        if cause.kind == "hang":
            require(world.is_hung, 9, "a healthy world was taken for hung")
            require(cause.rank == world.held_up_by, 9, f"rank {cause.rank} was blamed for another's hang")
        if cause.kind in ("restart", "drain", "stop"):
            require(before.request and before.request.id in self.sim.requests, 9, f"nobody asked for a {cause.kind}")
            request, saves_then = self.sim.requests[before.request.id]
            is_safe = self.sim.disk.saves > saves_then or self.sim.takes_snapshots
            require(is_safe or not request.after_checkpoint, 9, "a request did not wait for its checkpoint")

    def _check_start(self, plan, seats):
        ranks = sorted(r for seat in seats.values() for r in range(seat.first_rank, seat.first_rank + seat.nproc))
        require(ranks == list(range(plan.world_size)), 2, "the seats do not make one world")
        config = plan.config
        fits = config.min_nodes <= len(seats) <= config.max_nodes and len(seats) % config.node_multiple == 0
        require(fits, 2, "the world has a size that the job does not allow")
        require(not any(map(plan.departure_of, seats)), 2, "a node that was sent away has a seat")
        if last := self.worlds.get((plan.job, plan.generation - 1)):
            self._check_nothing_is_left_in_memory(plan, last)
        for (job, generation), world in self.worlds.items():
            if job == plan.job:
                address = world.plan.master_addr, world.plan.master_port
                require(address != (plan.master_addr, plan.master_port), 2, "the ranks' store is not a fresh one")
            for name, machine in world.machines.items():
                if machine.world is world or (machine.holds_gpu and machine.host.me.generation == generation):
                    is_lost = machine.host.was_unreachable_at >= self._began_at[world] and name not in seats
                    require(is_lost, 1, f"{name} still has generation {generation}")

    def _check_nothing_is_left_in_memory(self, plan, last):
        """A snapshot that the ready nodes hold between them, with their copies, is never passed over."""
        sim, parts = self.sim, {}
        for name, machine in last.machines.items() if plan.roster != last.plan.roster else ():
            was_there_throughout = machine.host.was_unreachable_at < 0 and name not in sim.cut_at
            if machine.host.is_alive and was_there_throughout and not machine.host.me.departure:
                peer = last.seats[name].copies_from
                for owner, snapshots in ((name, machine.snapshots), (peer and peer.member, machine.copies)):
                    for epoch in (epoch for epoch, taker in snapshots.items() if taker is last):
                        parts.setdefault(epoch, set()).add(owner)
        can_write = all(machine.is_mounted for machine in last.machines.values())
        whole = [epoch for epoch, owners in parts.items() if owners == last.seats.keys() and can_write]
        require(max(whole, default=0) <= max(sim.disk.files, default=0), 10, f"{whole} was left in memory")

    def launched(self, machine, plan, seat):
        sim, name, world = self.sim, machine.host.id, self.worlds[plan.job, plan.generation]
        require(machine.world is None and not machine.holds_gpu, 5, f"{name} launched beside its old ranks")
        same = ("world_size", "checkpoint", "snapshot", "master_addr", "master_port")
        agrees = all(getattr(plan, field) == getattr(world.plan, field) for field in same)
        require(agrees and world.seats.get(name) == seat and name not in world.machines, 2, f"{name} differs")
        if plan.snapshot is not None:
            taker = machine.snapshots.get(plan.snapshot)
            require(taker and taker.seats == world.seats, 3, f"{name} has no e{plan.snapshot} in memory for this seat")
        # A node that launches a generation long after it was given up cannot know, and never gets to train.
        if plan.config.checkpoints and sim.store.plan == plan and sim.mounts_changed_at < self._began_at[world] - 8:
            self._check_checkpoint(machine, world)
        return world

    def _check_checkpoint(self, machine, world):
        files, epoch, name = machine.visible(), world.disk_epoch, machine.host.id
        require(not epoch or files.get(epoch, (False,))[0], 3, f"{name} does not see e{epoch} whole")
        if all(host.is_alive and host.was_unreachable_at < 0 for host in self.sim.hosts):
            require(max(files, default=0) == epoch, 3, f"a script on {name} would pick e{max(files, default=0)}")

    def decided(self, host, plan, action):
        world = host.machine.world
        if world and plan and plan.job == world.plan.job and plan.generation > world.plan.generation:
            is_ending = isinstance(action, Teardown | Exit) or host.me.stage == "clearing"
            awaits_culprit = host.me.failure and host.me.failure.secondary
            require(is_ending or awaits_culprit, 5, f"{host.id} keeps its old ranks under a newer plan")

    def warned(self, text):
        require(False, 7, text)

    def set_aside(self, host, epoch):
        self.sim.log(f"{host.id} sets e{epoch} aside")
        whole = [number for number, (is_whole, _) in self.sim.disk.files.items() if is_whole]
        require(epoch not in whole or len(whole) > 1, 3, "the only whole checkpoint was set aside")
        if epoch in whole:
            alive = (other.machine.world for other in self.sim.hosts if other.machine.world)
            require(not any(world.is_training for world in alive), 3, "a checkpoint moved under a world")

    def trained(self, world):
        sim = self.sim
        for other in self.worlds.values():
            if other is not world and other.is_advancing:
                older = min(world, other, key=self._began_at.get)
                cut_since = max(sim.cut_at.get(name, sim.now) for name in older.seats)
                require(sim.now - cut_since >= sim.timing.join_timeout_s * 0.95, 5, "two worlds train at once")

    def exited(self, host, action):
        self.sim.log(f"{host.id} exits with {action.code}{'' if action.verdict else f': {action.reason}'}")
        verdict = self.verdicts.get(host.me.job)
        if action.verdict or action.code in (0, 1):
            require(verdict and verdict.exit_code == action.code, 4, f"{host.id} exits with another verdict")

    def at_the_end(self):
        sim = self.sim
        waiting = [host.id for host in sim.hosts if host.is_alive]
        require(not waiting, 6, f"{', '.join(waiting)} never came to an end")
        if sim.only_store_faults:
            # Invariant 6 ends a spare's wait for the store at the join timeout.
            hosts = [host for host in sim.hosts if host.me.seat or sim.outages_s < sim.timing.join_timeout_s]
            require(all(host.exit.code == 0 for host in hosts), 5, "trouble with the store failed the job")
