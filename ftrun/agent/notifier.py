"""--on-event: telling the site of failures, recoveries and the verdict."""

from __future__ import annotations

import asyncio
import time

import msgspec

from ftrun.agent.context import AgentContext
from ftrun.agent.rank_specs import public_environment
from ftrun.rendezvous.client import PlanChange
from ftrun.rendezvous.protocol.records import REQUESTED, Cause, Plan

TIMEOUT_S = 60.0
AT_EXIT_S = 5.0
_IN_ORDER_S = 1.0  # an event waits so long for the one before it
_MAX_AT_ONCE = 16


class Notifier:
    """Runs the --on-event command with each event as JSON on its stdin. Only the leader's notifier sends any."""

    def __init__(self, context: AgentContext, command: str) -> None:
        self._command, self._run_id = command, context.settings.rendezvous.job_id
        self._children, self._reporter = context.children, context.reporter
        self._calls: list[asyncio.Task[None]] = []

    def plan_changed(self, change: PlanChange) -> None:
        before, plan = change.before, change.plan
        if before and change.leads and plan.diverged_in != before.diverged_in:
            self._send("nan", plan, plan.divergence)
        if before is None or before.phase == plan.phase or not change.leads:
            return  # every agent hears every plan, and the site wants one message
        if before.phase == "stopping" and plan.cause and plan.cause.kind not in REQUESTED:
            self._send("failure", plan, plan.cause)
        if plan.phase == "running" and before.cause and before.cause.kind not in REQUESTED:
            self._send("recovery", plan, before.cause)
        if plan.over:
            self._send("verdict", plan, plan.cause)

    def _send(self, event: str, plan: Plan, cause: Cause | None) -> None:
        self._calls = [call for call in self._calls if not call.done()]
        if len(self._calls) >= _MAX_AT_ONCE and event != "verdict":
            self._reporter.say_once("--on-event is too slow, and some events are dropped")
            return
        message = {
            "format": 1,
            "event": event,
            "at": time.time(),
            "run_id": self._run_id,
            "generation": plan.generation if plan.generation >= 0 else None,
            "nodes": plan.nodes,
            "world_size": plan.world_size,
            "checkpoint": plan.checkpoint and plan.checkpoint.name,
            "cause": cause
            and {
                "kind": cause.kind,
                "summary": cause.summary,
                "rank": cause.rank,
                "step": cause.step,
                "node": cause.node or None,
            },
            "log_folder": self._reporter.folder and str(self._reporter.folder),
        }
        if event == "verdict":
            message |= {"verdict": plan.phase, "exit_code": plan.exit_code, "reason": plan.note}
        self._calls.append(asyncio.create_task(self._call(msgspec.json.encode(message) + b"\n", self._calls[-1:])))

    async def _call(self, message: bytes, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_IN_ORDER_S)
        if fault := await self._children.run_shell(self._command, TIMEOUT_S, public_environment(), message):
            self._reporter.say_once(f"--on-event {fault}")

    async def close(self) -> None:
        if self._calls and (await asyncio.wait(self._calls, timeout=AT_EXIT_S))[1]:
            self._reporter.say(f"--on-event is still running after {AT_EXIT_S:g} s; ending it")
