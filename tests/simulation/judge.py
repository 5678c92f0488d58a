"""What must always hold, checked against the truth that no agent can see. Numbers as in docs/architecture.md."""

from ftrun.rendezvous.protocol.records import Plan, decode, encode
from simulation import wording
from simulation.machine import World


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
        self.began_at = {}

    def plan_written(self, writer, before, plan, seats):
        sim, key = self.sim, (plan.job, plan.generation)
        if sim.transcript is not None:
            sim.log(f"{writer.id} {wording.of_write(before, plan, seats)}")
        data = encode(plan)
        require(decode(data, Plan) == plan and len(data) < 8000, 7, "a plan must be small, plain data")
        if plan.job in self.verdicts:
            require(sim.wiped, 4, "a plan was written after the verdict")
        if plan.phase == "running" and key not in self.worlds:
            self._check_start(plan, seats)
            self.worlds[key], self.began_at[key] = World(sim, plan, seats), sim.now
        if plan.phase == "succeeded":
            require(self.worlds[key].finished == self.worlds[key].seats.keys(), 4, "success before every rank's exit 0")
        if plan.over:
            self.verdicts.setdefault(plan.job, plan)
        require(plan.budget.restarts <= sim.crashes, 5, "the script was charged for a machine")
        if sim.only_store_faults and plan.phase not in ("gathering", "running", "succeeded"):
            require(plan.cause and plan.cause.kind == "grow", 5, "trouble with the store stopped healthy ranks")

    def _check_start(self, plan, seats):
        ranks = sorted(r for seat in seats.values() for r in range(seat.first_rank, seat.first_rank + seat.nproc))
        require(ranks == list(range(plan.world_size)), 2, "the seats do not make one world")
        fits = (
            plan.config.min_nodes <= len(seats) <= plan.config.max_nodes and len(seats) % plan.config.node_multiple == 0
        )
        require(fits, 2, "the world has a size that the job does not allow")
        for (job, generation), world in self.worlds.items():
            if job == plan.job:
                address = world.plan.master_addr, world.plan.master_port
                require(address != (plan.master_addr, plan.master_port), 2, "the ranks' store is not a fresh one")
            for name, machine in world.machines.items():
                if machine.world is world or (machine.gpu_held and machine.agent.me.generation == generation):
                    lost = machine.agent.was_unreachable_at >= self.began_at[job, generation] and name not in seats
                    require(lost, 1, f"{name} still has generation {generation}")

    def launched(self, machine, plan, seat):
        name, world = machine.agent.id, self.worlds[plan.job, plan.generation]
        require(machine.world is None and not machine.gpu_held, 5, f"{name} launched beside its old ranks")
        same = ("world_size", "checkpoint", "master_addr", "master_port")
        agrees = all(getattr(plan, field) == getattr(world.plan, field) for field in same)
        require(agrees and world.seats.get(name) == seat and name not in world.machines, 2, f"{name} differs")
        # A node that launches a generation long after it was given up cannot know, and never gets to train.
        if (
            plan.config.checkpoints
            and self.sim.store.plan is plan
            and not self.sim.fs_changed_since(self.began_at[plan.job, plan.generation] - 8)
        ):
            self._check_checkpoint(machine, world)
        return world

    def _check_checkpoint(self, machine, world):
        files, epoch = machine.visible(), world.epoch
        require(not epoch or files.get(epoch, (False,))[0], 3, f"{machine.agent.id} does not see e{epoch} whole")
        if not any(each.agent.was_unreachable_at >= 0 or not each.agent.alive for each in self.sim.machines):
            require(
                max(files, default=0) == epoch, 3, f"a script on {machine.agent.id} would pick e{max(files, default=0)}"
            )

    def decided(self, agent, plan):
        world = agent.machine.world
        if world and plan and plan.job == world.plan.job and plan.generation > world.plan.generation:
            ending = agent.me.stage == "clearing" or (agent.me.failure and agent.me.failure.secondary)
            require(ending, 5, f"{agent.id} keeps its old ranks under a newer plan")

    def set_aside(self, agent, epoch):
        self.sim.log(f"{agent.id} sets e{epoch} aside")
        whole = [number for number, (is_whole, _) in self.sim.disk.files.items() if is_whole]
        require(epoch not in whole or len(whole) > 1, 3, "the only whole checkpoint was set aside")
        if epoch in whole:
            alive = (machine.world for machine in self.sim.machines if machine.world)
            require(not any(each.training for each in alive), 3, "a checkpoint moved under a world")

    def trained(self, world):
        for other in self.worlds.values():
            if other is not world and other.training and other.epoch < self.sim.epochs:
                cut_since = max(
                    self.sim.cut_at.get(name, self.sim.now) for name in min(world, other, key=self._age).seats
                )
                waited = self.sim.now - cut_since >= self.sim.timing.join_timeout_s * 0.95
                require(waited, 5, "two worlds train at once")

    def _age(self, world):
        return self.began_at[world.plan.job, world.plan.generation]

    def exited(self, agent, action):
        self.sim.log(f"{agent.id} exits with {action.code}{'' if action.verdict else f': {action.reason}'}")
        verdict = self.verdicts.get(agent.me.job)
        if action.verdict or action.code in (0, 1):
            require(verdict and verdict.exit_code == action.code, 4, f"{agent.id} exits with another verdict")

    def at_the_end(self):
        waiting = [each.id for each in self.sim.agents if each.alive]
        require(not waiting, 6, f"{', '.join(waiting)} never came to an end")
        if self.sim.only_store_faults:
            # Invariant 6 ends a spare's wait for the store at the join timeout.
            outlasted = self.sim.outages_s >= self.sim.timing.join_timeout_s
            agents = [each for each in self.sim.agents if each.me.seat or not outlasted]
            require(all(each.exit.code == 0 for each in agents), 5, "trouble with the store failed the job")
