"""The agent's loop: gather what is known, call `decide`, act, and wait for the next change."""

from __future__ import annotations

import asyncio
import dataclasses
import signal
import time
from collections.abc import Coroutine, Hashable, Mapping
from typing import Any, Protocol

from ftrun.agent.own_member import OwnMember
from ftrun.agent.reporting.reporter import Reporter
from ftrun.errors import EXIT_SIGNAL_BASE
from ftrun.node.processes.identity import known_dead
from ftrun.rendezvous.client import StoreClient
from ftrun.rendezvous.protocol.decide import decide, member_changes
from ftrun.rendezvous.protocol.inputs import (
    Action,
    Clear,
    Exit,
    Launch,
    Observations,
    Settle,
    Timing,
    View,
    Wait,
    WritePlan,
)
from ftrun.rendezvous.protocol.records import Cause, Member, Plan, Request, Seat, Settlement
from ftrun.rendezvous.stores.contract import Store

TICK_S = 0.5


class Node(Protocol):
    """What the loop needs of the machine that it runs on."""

    def attach(self, me: OwnMember) -> None: ...
    def observe(self, plan: Plan | None) -> Observations: ...
    async def launch(self, plan: Plan, seat: Seat) -> None: ...
    async def clear(self, cause: Cause | None) -> None: ...
    async def settle(self, order: Settlement) -> None: ...
    async def finish(self, verdict: Plan | None) -> None: ...
    def stop(self, number: int, delivered: bool, at_once: bool) -> None: ...


class Agent:
    def __init__(self, member: Member, timing: Timing, store: Store, node: Node, reporter: Reporter) -> None:
        self._changed = asyncio.Event()
        self._me = OwnMember(member, self._changed)
        self._timing, self._store, self._node, self._reporter = timing, store, node, reporter
        self._client = StoreClient(store, self._me.now, self._changed.set, self._hear_plan, reporter.say_once)
        self._request: Request | None = None
        self.ticked_at = time.monotonic()
        reporter.leads = self._client.leads
        self._work: asyncio.Task[None] | None = None
        self._connected = False
        node.attach(self._me)

    async def connect(self, local_addr: str | None) -> None:
        say = self._reporter.say_of_all
        patience = asyncio.get_running_loop().call_later(5, say, "waiting for the rendezvous to answer")
        try:
            address = await self._client.open()
        finally:
            patience.cancel()
        self._connected = True
        self._reporter.connected()
        self._me.update(address=local_addr or address, serves_store=self._store.serves)

    async def run(self) -> int:
        since: Mapping[Hashable, float] = {}
        self._me.now()
        self._me.on_resume = self._client.distrust_absences
        while True:
            now, self.ticked_at = self._me.now(), time.monotonic()
            self._changed.clear()
            if self._work and self._work.done():
                self._work.result()
                self._work = None
            view = self._client.view()
            observations = self._sense(view)
            self._client.publish(self._me.member)
            if self._me.member.departure is None:  # scancel ends the job's own etcd too
                self._reporter.store_changed(view.problem)
            decision = decide(view, self._me.member, observations, self._timing, now, since)
            since = decision.since
            self._reporter.waiting(next((action.reason for action in decision.actions if isinstance(action, Wait)), ""))
            for action in decision.actions:
                if isinstance(action, Exit):
                    return await self._exit(action)
                self._act(action)
            await self._sleep(min(decision.wake_at - self._me.now(), TICK_S))

    async def close(self) -> None:
        if self._connected:
            await self._client.close()

    def stop(self, number: int, delivered: bool) -> None:
        again = self._me.member.departure is not None and number == signal.SIGINT
        self._node.stop(number, delivered, at_once=again or number == signal.SIGKILL)
        name = signal.Signals(number).name
        reason = "its ftrun was killed" if number == signal.SIGKILL else f"it got {name}"
        self._me.depart("signal", reason, EXIT_SIGNAL_BASE + number)

    @property
    def member(self) -> Member:
        return self._me.member

    def submit(self, request: Request) -> None:
        self._request = request
        self._changed.set()

    def _hear_plan(self, plan: Plan) -> None:
        if plan.request and self._request and plan.request.id == self._request.id:
            self._request = None
        self._reporter.plan_changed(plan)

    def _sense(self, view: View) -> Observations:
        observations = self._node.observe(view.remembered)
        if self._request:
            observations = dataclasses.replace(observations, request=self._request)
        if view.roster and view.members is not None and view.members.keys().isdisjoint(view.roster):
            return dataclasses.replace(observations, known_dead=frozenset(filter(known_dead, view.roster)))
        return observations

    def _act(self, action: Action) -> None:
        self._me.update(**member_changes(action))
        match action:
            case WritePlan():
                self._client.write(action)
            case Launch(plan, seat):
                self._start(self._node.launch(plan, seat))
            case Clear(_, cause):
                self._start(self._node.clear(cause))
            case Settle(order) if self._work is None:
                self._start(self._node.settle(order))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """The node does one thing at a time, in the order decided."""

        async def in_turn(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await work

        self._work = asyncio.create_task(in_turn(self._work))
        self._work.add_done_callback(lambda _: self._changed.set())

    async def _sleep(self, timeout_s: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout_s, self._changed.set)
        await asyncio.sleep(0)  # even when something has changed already, the tasks get their turn
        await self._changed.wait()
        timer.cancel()

    async def _exit(self, action: Exit) -> int:
        if action.verdict and action.verdict.phase == "stopped":
            self._reporter.stopping(action.verdict)
        self._start(self._node.finish(action.verdict))
        assert self._work
        await self._work
        if action.verdict:
            return self._reporter.ended(action.verdict)
        return self._reporter.left(action.code, f"this node leaves: {action.reason}")
