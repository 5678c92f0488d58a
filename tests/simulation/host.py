"""One simulated node: the real agent loop and store client, between a simulated machine and a simulated etcd."""

import asyncio

from ftrun.agent.loop import Agent
from ftrun.agent.own_member import OwnMember
from ftrun.rendezvous.client import StoreClient
from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.events import CopiesOffered
from ftrun.rendezvous.protocol.records import Member, Peer
from simulation import wording
from simulation.eventloop import EventLoop
from simulation.machine import Machine
from simulation.store import Connection


class Host:
    def __init__(self, sim, name):
        self.sim, self.id = sim, name
        self.loop, wakeup = EventLoop(sim), asyncio.Event()
        self.wake = wakeup.set
        member = Member(id=name, node=name, address="", config=sim.config, nproc=sim.chance.randint(1, 2))
        self._own = OwnMember(member, self.wake)
        self.report = self._own.report
        self.machine, self.connection = Machine(self), Connection(self)
        self.client = StoreClient(self.connection, self.loop.now, self.wake, sim.judge.warned)
        self.agent = Agent(self._own, self.client, self.machine, sim.timing, self.loop, wakeup, self._decided)
        self.is_cut_off = False
        self.exit = None
        self.reason_for_write = ""
        self.was_unreachable_at = -1.0  # by a fault of its own, for long enough to lose its lease
        self.later(0, self._start)

    @property
    def me(self):
        return self._own.member

    @property
    def is_alive(self):
        return not self.loop.is_dead

    @property
    def is_frozen(self):
        return self.loop.is_frozen

    @property
    def reaches_store(self):
        return self.is_alive and not self.is_frozen and not self.is_cut_off and self.sim.store.is_up

    def later(self, delay_s, work, *arguments):
        self.sim.after(delay_s, self.loop.run, work, *arguments)

    def freeze(self):
        if self.is_alive and not self.is_frozen:
            self.sim.has_frozen_any = True
            self.loop.freeze()
            self.connection.lose()

    def thaw(self):
        if self.is_alive and self.is_frozen:
            self.loop.thaw(self.wake)  # one decision on the stale view
            self.later(self.sim.chance.uniform(0, 1.5), self.connection.reconnect)

    def die(self):
        self.loop.is_dead = True
        self.machine.power_off()
        self.connection.lose()

    def _start(self):
        self._task = self.loop.create_task(self._live())
        self._task.add_done_callback(self._ended)

    async def _live(self):
        await self.agent.connect(None)
        if self.sim.takes_snapshots:
            self.report(CopiesOffered(Peer(member=self.id, address=self.id, port=1, key="0" * 64)))
        self.exit = await self.agent.run()
        self.sim.judge.exited(self, self.exit)
        await self.client.close()

    def _ended(self, task):
        task.result()
        self.loop.is_dead = True

    def _decided(self, view, decision):
        if self.sim.transcript is not None:
            if isinstance(decision.for_plan, WritePlan):
                self.reason_for_write = decision.for_plan.reason
            if words := wording.of_action(decision.for_node):
                self.sim.log(f"{self.id} {words}")
        self.sim.judge.decided(self, view.plan, decision.for_node)
