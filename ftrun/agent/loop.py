"""The agent's loop: gather what is known, call `decide`, act, and wait for the next change."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ftrun.agent.clock import Clock
from ftrun.agent.own_member import OwnMember
from ftrun.rendezvous.client import PlanChange, StoreClient
from ftrun.rendezvous.protocol import actions, events
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import Cause, EndRequest, Plan, Seat, Settlement
from ftrun.rendezvous.protocol.timers import Running


class Node(Protocol):
    """What the loop needs of the machine that it runs on. What comes of each call is reported as events."""

    def observe(self, view: View) -> Observations:
        """Return what this node knows and does not publish. This changes nothing."""

    def tend(self, plan: Plan) -> None:
        """Start whatever background work this plan calls for. Called before each decision."""

    def await_answer(self, plan: Plan) -> None:
        """Called while this node asks to join that job. The wait can be long if it replaces the job's dead leader."""

    async def launch(self, plan: Plan, seat: Seat) -> None: ...
    async def tear_down(self, cause: Cause | None) -> None: ...
    async def quarantine(self, order: Settlement) -> None: ...
    async def persist_snapshots(self, order: Settlement) -> None: ...
    async def take_part(self, action: actions.TakePart) -> None: ...
    async def finish(self, verdict: Plan | None) -> None: ...


class Agent:
    """The loop itself. Whoever changes the member or the view sets `wakeup`, and the loop then decides again."""

    def __init__(
        self,
        me: OwnMember,
        client: StoreClient,
        node: Node,
        timing: Timing,
        clock: Clock,
        wakeup: asyncio.Event,
        on_decision: Callable[[View, actions.Decision], None],
    ) -> None:
        self._me, self._client, self._node, self._timing = me, client, node, timing
        self._clock, self._wakeup, self._on_decision = clock, wakeup, on_decision
        self._request: EndRequest | None = None  # from ftctl, until the plan has it
        self._work: asyncio.Task[None] | None = None
        client.subscribe(self._forget_delivered_request)

    async def connect(self, local_addr: str | None) -> None:
        address = await self._client.open()
        self._me.report(events.Connected(local_addr or address, self._client.serves))

    async def run(self) -> actions.Exit:
        timers: Running = {}
        while True:
            now = self._clock.now()  # first, since it may find that we were suspended
            self._wakeup.clear()
            self._collect_work()
            if plan := self._client.plan:
                self._node.tend(plan)
            self._client.publish(self._me.member)
            view = self._client.view(self._clock.resumed_at)
            decision = decide(view, self._me.member, self._observe(view), self._timing, now, timers)
            timers = decision.timers
            self._on_decision(view, decision)
            if isinstance(decision.for_node, actions.Knock) and view.plan:
                self._node.await_answer(view.plan)
            if isinstance(decision.for_node, actions.Exit):
                await self._start(self._node.finish(decision.for_node.verdict))
                return decision.for_node
            self._act(decision.for_node)
            if isinstance(decision.for_plan, actions.WritePlan):
                self._client.write(decision.for_plan)
            await self._sleep(min(decision.wake_at - self._clock.now(), self._timing.tick_s))

    def submit(self, request: EndRequest) -> None:
        self._request = request
        self._wakeup.set()

    def _forget_delivered_request(self, change: PlanChange) -> None:
        if self._request and change.plan.request and change.plan.request.id == self._request.id:
            self._request = None

    def _observe(self, view: View) -> Observations:
        observed = self._node.observe(view)
        return dataclasses.replace(observed, request=self._request) if self._request else observed

    def _act(self, action: actions.NodeAction) -> None:
        """Start an action. The member changes at once, so that the next decision does not repeat the action."""
        match action:
            case actions.Knock() | actions.Join():
                self._me.report(action)
            case actions.Launch():
                self._me.report(action)
                self._start(self._node.launch(action.plan, action.seat))
            case actions.Teardown():
                self._me.report(action)
                self._start(self._node.tear_down(action.cause))
            # These are decided on again and again until the member shows them done.
            case actions.Quarantine() if self._work is None:
                self._start(self._node.quarantine(action.order))
            case actions.PersistSnapshots() if self._work is None:
                self._start(self._node.persist_snapshots(action.order))
            case actions.TakePart() if self._work is None:
                self._start(self._node.take_part(action))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Queue work for the node, which does one thing at a time, in the order decided."""

        async def in_turn(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await work

        self._work = asyncio.create_task(in_turn(self._work))
        self._work.add_done_callback(lambda _: self._wakeup.set())
        return self._work

    def _collect_work(self) -> None:
        if self._work and self._work.done():
            self._work.result()  # a bug there ends the agent, and the guard then ends the ranks
            self._work = None

    async def _sleep(self, timeout_s: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout_s, self._wakeup.set)
        if self._wakeup.is_set():
            await asyncio.sleep(0)  # the other tasks must get their turn
        await self._wakeup.wait()
        timer.cancel()
