"""The agent's loop: gather what is known, call `decide`, act, and wait for the next change."""

from __future__ import annotations

import asyncio
import dataclasses
import signal
import time
from collections.abc import Coroutine, Hashable, Mapping
from typing import Any, Protocol

from ftrun.errors import EXIT_SIGNAL_BASE
from ftrun.launcher.narrator import Narrator
from ftrun.launcher.own_member import OwnMember
from ftrun.node.identity import known_dead
from ftrun.rendezvous.link import Link
from ftrun.rendezvous.protocol import decide, member_changes
from ftrun.rendezvous.records import Cause, Member, Plan, Request, Seat, Settlement
from ftrun.rendezvous.situation import (
    Action,
    Clear,
    Exit,
    Launch,
    Senses,
    Settle,
    Timing,
    View,
    Wait,
    WritePlan,
)
from ftrun.rendezvous.store import Store

TICK_S = 0.5


class Node(Protocol):
    """What the loop needs of the machine that it runs on."""

    def attach(self, me: OwnMember) -> None: ...
    def sense(self, plan: Plan | None) -> Senses: ...
    async def launch(self, plan: Plan, seat: Seat) -> None: ...
    async def clear(self, cause: Cause | None) -> None: ...
    async def settle(self, order: Settlement) -> None: ...
    async def finish(self, verdict: Plan | None) -> None: ...
    def stop(self, number: int, delivered: bool, at_once: bool) -> None: ...


class Agent:
    def __init__(self, member: Member, timing: Timing, store: Store, node: Node, narrator: Narrator) -> None:
        self._changed = asyncio.Event()
        self._me = OwnMember(member, self._changed)
        self._timing, self._store, self._node, self._narrator = timing, store, node, narrator
        self._link = Link(store, self._me.now, self._changed.set, self._hear_plan, narrator.say_once)
        self._request: Request | None = None
        self.ticked_at = time.monotonic()
        narrator.leads = self._link.leads
        self._work: asyncio.Task[None] | None = None
        self._connected = False
        node.attach(self._me)

    async def connect(self, local_addr: str | None) -> None:
        say = self._narrator.say_of_all
        patience = asyncio.get_running_loop().call_later(5, say, "waiting for the rendezvous to answer")
        try:
            address = await self._link.open()
        finally:
            patience.cancel()
        self._connected = True
        self._narrator.connected()
        self._me.update(address=local_addr or address, serves_store=self._store.serves)

    async def run(self) -> int:
        since: Mapping[Hashable, float] = {}
        self._me.now()
        self._me.on_resume = self._link.distrust_absences
        while True:
            now, self.ticked_at = self._me.now(), time.monotonic()
            self._changed.clear()
            if self._work and self._work.done():
                self._work.result()
                self._work = None
            view = self._link.view()
            senses = self._sense(view)
            self._link.publish(self._me.member)
            if self._me.member.departure is None:  # scancel ends the job's own etcd too
                self._narrator.store_changed(view.problem)
            decision = decide(view, self._me.member, senses, self._timing, now, since)
            since = decision.since
            self._narrator.waiting(next((each.reason for each in decision.actions if isinstance(each, Wait)), ""))
            for action in decision.actions:
                if isinstance(action, Exit):
                    return await self._exit(action)
                self._act(action)
            await self._sleep(min(decision.wake_at - self._me.now(), TICK_S))

    async def close(self) -> None:
        if self._connected:
            await self._link.close()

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
        self._narrator.plan_changed(plan)

    def _sense(self, view: View) -> Senses:
        senses = self._node.sense(view.remembered)
        if self._request:
            senses = dataclasses.replace(senses, request=self._request)
        if view.roster and view.members is not None and view.members.keys().isdisjoint(view.roster):
            return dataclasses.replace(senses, known_dead=frozenset(filter(known_dead, view.roster)))
        return senses

    def _act(self, action: Action) -> None:
        self._me.update(**member_changes(action))
        match action:
            case WritePlan():
                self._link.write(action)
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
            self._narrator.stopping(action.verdict)
        self._start(self._node.finish(action.verdict))
        assert self._work
        await self._work
        if action.verdict:
            return self._narrator.ended(action.verdict)
        return self._narrator.left(action.code, f"this node leaves: {action.reason}")
