"""A host's ranks, GPUs and memory, and its late view of the shared disk: the agent's Node."""

import asyncio

from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.inputs import Observations
from ftrun.rendezvous.protocol.records import Cause, Checkpoint, Listing, Position, RankState, Stall, TesterOffer, Trial

_NOTHING = Observations()
COPY_S = 1.0


class Machine:
    def __init__(self, host):
        self.host, self.sim = host, host.sim
        self.world = None  # while its ranks live
        self.holds_gpu = self.has_broken_gpu = False
        self.lag_s, self.is_mounted, self.has_data_path = 0.0, True, True
        self.snapshots = {}  # by epoch, the world that took it
        self.copies = {}  # of its peer's: by epoch, the world that took it
        self._copies_of = self._roster = ""
        self._settled = self._teardowns = 0
        self._failed_at = float("inf")
        self._request, self._saves_at_request = None, 0
        self.committed = set()  # a mount that lags still shows what this node wrote itself

    # What the agent calls

    def observe(self, view):
        plan = view.remembered
        if not (plan and (plan.silent or plan.request)):
            return _NOTHING
        has_saved = bool(self.snapshots) or (
            plan.request == self._request and self._saves_at_request != self.sim.disk.saves
        )
        is_advancing = bool(plan.silent and self.world and self.world.is_advancing)
        return Observations(world_advancing=is_advancing, saved_since_request=has_saved)

    def tend(self, plan):
        if plan.request != self._request:
            self._request, self._saves_at_request = plan.request, self.sim.disk.saves
        me = self.host.me
        is_outdated = me.snapshots and me.snapshots_roster not in ("", plan.roster)
        if is_outdated or (me.copies_of and plan.roster != self._roster):
            self.snapshots, self.copies = {}, {}
            self.host.report(events.CopiesHeld(""))
            self.host.report(events.SnapshotsHeld((), me.snapshots_roster))

    def await_answer(self, plan):
        pass

    async def launch(self, plan, seat):
        world = self.sim.judge.launched(self, plan, seat)
        self.snapshots = {epoch: taker for epoch, taker in self.snapshots.items() if epoch == plan.snapshot}
        self.copies = {epoch: taker for epoch, taker in self.copies.items() if epoch == plan.snapshot}
        self._copies_of, self._roster = seat.copies_from and seat.copies_from.member, plan.roster
        self.host.report(events.SnapshotsHeld((), plan.roster))
        self.host.report(events.CopiesHeld(""))
        self.world, self.holds_gpu = world, True
        world.join(self)
        if world.is_broken:
            self.host.later(1800, self.fail, world, True)

    async def tear_down(self, cause):
        host, chance = self.host, self.sim.chance
        self._teardowns += 1
        if self.world:
            self._failed_at = self.sim.now
            await asyncio.sleep(chance.choice([0.02, 0.02, 3, 25]))
            self._end_ranks()
        if self.holds_gpu:
            await asyncio.sleep(chance.choice([0, 0, 0, 12]))
        self.holds_gpu, self._settled = False, 0
        if self.has_broken_gpu:
            host.report(events.Leaving("node_unfit", "its GPU is broken", 75))
        host.report(events.SnapshotsHeld(tuple(sorted(self.snapshots, reverse=True)), host.me.snapshots_roster))
        host.report(events.CopiesHeld(self._copies_of if self.copies else ""))
        if host.me.departure or (cause and cause.kind in ("signal", "node_unfit", "drain", "grow")):
            self._write_snapshots()
        host.report(events.FolderListed(self._look()))
        if self.sim.config.node_check:
            host.report(events.TesterChanged(TesterOffer(gpus=0, port=1)))
            host.report(events.Examined("" if self.is_mounted else "its mount has gone", ""))
        host.report(events.Ready(port=self._teardowns))
        if self.sim.config.checkpoints:
            host.later(0.5, self._look_again, self._teardowns)

    async def quarantine(self, order):
        await asyncio.sleep(self.sim.latency())
        keep, files = int(order.keep[1:]) if order.keep else 0, self.visible()
        top = max((epoch for epoch, (is_whole, _) in files.items() if is_whole), default=None)
        if (keep in files or not keep) and (top is None or f"e{top}" in (order.keep, order.newest)):
            for epoch in [epoch for epoch, (is_whole, _) in files.items() if epoch > keep or not is_whole]:
                self.sim.judge.set_aside(self.host, epoch)
                del self.sim.disk.files[epoch]
        self._settled = order.number
        self.host.report(events.FolderListed(self._look()))

    async def persist_snapshots(self, order):
        await asyncio.sleep(self.sim.latency())
        self._write_snapshots()
        if self._copies_of in order.absent:
            self._write(self.copies, self._copies_of, f"its copy of {self._copies_of}'s part")
            self.copies = {}
            self.host.report(events.CopiesHeld(""))
        self._settled = order.number
        self.host.report(events.FolderListed(self._look()))

    async def take_part(self, action):
        """A trial works if the partners are there to hear, and no data path is cut."""
        group = [host for host in self.sim.hosts if host.id in action.group.members]
        await asyncio.sleep(1)
        works = all(host.is_alive and not host.is_frozen and host.machine.has_data_path for host in group)
        await asyncio.sleep(0 if works else action.round.timeout_s)
        error = "" if works else "no result"
        trial = Trial(generation=action.generation, round=action.round.number, group=action.group.members, error=error)
        self.host.report(events.Tried(trial))

    async def finish(self, verdict):
        self.power_off()

    # What befalls it

    def power_off(self):
        self._end_ranks()
        self.holds_gpu, self.snapshots, self.copies = False, {}, {}

    def exit_ranks(self, world):
        if self._runs(world) and not self.host.me.failure:
            world.finished.add(self.host.id)
            self.host.report(events.RanksFinished())

    def fail(self, world, secondary):
        me = self.host.me
        if self._runs(world) and me.failure is None:
            who = {"member": me.id, "node": me.node, "rank": me.seat.first_rank, "at": self.host.loop.now()}
            what = "lost its connection" if secondary else "crashed"
            self.host.report(
                events.RankFailed(Cause(kind="crash", summary=f"a rank on {me.id} {what}", secondary=secondary, **who))
            )
            world.break_()

    def take_snapshot(self, world, epoch):
        self.snapshots = {old: taker for old, taker in self.snapshots.items() if old == epoch - 1} | {epoch: world}
        if peer := world.seats[self.host.id].copies_to:
            self.host.later(0, self._send_copy, world.machines[peer.member], world, epoch)

    def _send_copy(self, holder, world, epoch):
        """It takes the place of the older copy as it arrives, so one that is cut short leaves only the newer."""

        def arrive():
            if self.world is world and holder.world is world:
                holder.copies[epoch] = world

        holder.copies = {old: taker for old, taker in holder.copies.items() if old == epoch - 1}
        self.host.later(COPY_S, arrive)

    def report_stall(self, world):
        if self._runs(world):
            seat = self.host.me.seat
            ranks = tuple(_state(rank, world) for rank in range(seat.first_rank, seat.first_rank + seat.nproc))
            stall = Stall(ranks=ranks, long=True, quiet_s=60, stacks=("train.py",))
            self.host.report(events.StallChanged(None if world.held_up_by is None else stall))

    def visible(self):
        files = self.sim.disk.files if self.is_mounted else {}
        return {
            epoch: file
            for epoch, file in files.items()
            if file[1] + self.lag_s <= self.sim.now or (epoch, file) in self.committed
        }

    def _runs(self, world):
        return self.world is world and self.host.me.stage == "working"

    def _end_ranks(self):
        world, self.world = self.world, None
        if world:
            world.break_()

    def _write_snapshots(self):
        self._write(self.snapshots, self.host.id, "its part")
        self.snapshots = {}
        self.host.report(events.SnapshotsHeld(self.host.me.snapshots, ""))

    def _write(self, snapshots, owner, what):
        if snapshots:
            self.sim.log(f"{self.host.id} writes {what} of e{max(snapshots)} to the disk")
        for epoch, world in snapshots.items() if self.is_mounted else ():
            self.sim.disk.add_shard(world, epoch, owner, self.sim.now)
            if self.sim.disk.files.get(epoch) == (True, self.sim.now):
                self.committed.add((epoch, (True, self.sim.now)))

    def _look(self):
        if not self.sim.config.checkpoints:
            return None
        files = self.visible()
        whole = sorted((epoch for epoch, (is_whole, _) in files.items() if is_whole), reverse=True)
        return Listing(
            whole=tuple(Checkpoint(name=f"e{epoch}", order=(epoch,)) for epoch in whole[:3]),
            late=sum(files[epoch][1] > self._failed_at for epoch in whole),
            ours=len(whole[:3]),
            torn="a torn save" if len(whole) < len(files) else "",
            settled=self._settled,
        )

    def _look_again(self, teardowns):
        if teardowns == self._teardowns and self.host.me.stage == "ready":
            self.host.report(events.FolderListed(self._look()))
            plan = self.sim.store.plan
            self.host.later(1 if plan and plan.phase == "gathering" and plan.nodes else 5, self._look_again, teardowns)


def _state(rank, world):
    group = {"group": "0", "size": world.plan.world_size}
    if rank != world.held_up_by:
        return RankState(rank=rank, positions=(Position(**group, entered=8, waiting_in="all_reduce", sequence=8),))
    condition = "stopped" if world.is_hung else "running"
    return RankState(
        rank=rank, condition=condition, stopped_long=world.is_hung, positions=(Position(**group, entered=7),)
    )
