"""The protocol, as one pure function that every agent calls whenever anything changes.

    gathering ──> running ──> stopping ──> gathering ...        any of them ──> succeeded | failed | stopped

    plan        any agent (this file)                           the leader alone (leader.py)
    gathering   be ready; set torn checkpoints aside if told    choose nodes and checkpoint, write `running`
    running     launch if seated; on a failure write `stopping` watch for silence, hangs, arrivals and success
    stopping    end the ranks, wait for the GPUs, be ready      wait for all, name the cause, charge the budget

Every write is a compare-and-swap on the version that the decision saw, so two leaders at once, a stale view or a
write whose outcome is unknown cost a retry and nothing else.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.rendezvous.protocol import leader
from ftrun.rendezvous.protocol.causes import brief, departure_cause
from ftrun.rendezvous.protocol.cluster import stopping
from ftrun.rendezvous.protocol.inputs import (
    Action,
    Clear,
    Decision,
    DecisionInput,
    Exit,
    Join,
    Knock,
    Launch,
    Observations,
    Settle,
    Timers,
    Timing,
    View,
    Wait,
    WritePlan,
)
from ftrun.rendezvous.protocol.records import Cause, Member, Plan

CULPRIT_WAIT_S = 1.0  # a rank that lost its peer often reports before that peer has said why it died
LEAVER_WAIT_S = 5.0  # longer for one that is seen to be on its way out: Python takes its time to unload torch
CATCH_UP_S = 2.0  # just after a suspension our plan may be long out of date, and we would not know yet
FAREWELL_S = 3.0
GROW_WAIT_S = (10.0, 600.0)  # the least and the most that growing waits for a checkpoint


def decide(
    view: View, me: Member, observations: Observations, timing: Timing, now: float, since: Mapping[Hashable, float]
) -> Decision:
    s = DecisionInput(view, me, observations, timing, Timers(now, since))
    own = _exit(s) or _own_step(s)
    write: WritePlan | Wait | None = None
    if not (isinstance(own, Exit) or view.problem):
        led = leader.lead(s)  # even if a report goes first: a timer that is not looked at starts again
        write = _report(s) or led
    return Decision(tuple(action for action in (own, write) if action), s.clock.since, s.clock.wake_at)


def member_changes(action: Action) -> dict[str, Any]:
    """What taking an action does to the agent's own record at once. The node reports the rest as it happens."""
    fresh = {"failure": None, "loads": None, "stall": None, "waiting_percent": (), "ran_s": 0.0}
    match action:
        case Knock(version):
            return {"knock": version}
        case Join(job):
            return {"job": job, "knock": None, "stage": "new", "generation": -1}
        case Launch(plan, seat):
            return {"stage": "working", "generation": plan.generation, "seat": seat, **fresh}
        case Clear(generation, cause):
            return {"stage": "clearing", "generation": generation, **({} if cause else fresh)}
    return {}


def _our_plan(s: DecisionInput) -> Plan | None:
    plan = s.view.plan
    return plan if plan and plan.job == s.me.job else None


def _exit(s: DecisionInput) -> Exit | None:
    me, plan, last = s.me, s.view.plan, s.view.remembered
    if last and last.over:
        return Exit(last.exit_code, last.note, last)
    if plan and (sent_away := plan.departure_of(me.id)) and not (me.serves_store and me.job):
        return Exit(sent_away.exit_code, sent_away.reason)
    if me.departure and me.stage in ("new", "ready") and not (me.serves_store and me.job):
        # The plan should record the departure, but a signal's sender will not wait long, nor will a dead store answer.
        hurried = me.departure.kind == "signal" or s.view.problem
        if not me.job or s.clock.held("farewell", FAREWELL_S if hurried else s.timing.join_timeout_s):
            return Exit(me.departure.exit_code, me.departure.reason)
    if me.seat and plan and plan.job != me.job:
        return Exit(EXIT_MACHINES_FAILED, "the job ended while this node was cut off, and its id is in use again")
    trouble = s.view.problem or (None if _our_plan(s) or not me.job else "the store no longer holds this job")
    if trouble and me.stage in ("new", "ready", "finished"):
        # Peers of a finished node may train on for days, and an outage must not turn their success into failure.
        patience_s = 0 if s.view.hopeless else s.timing.join_timeout_s * (6 if me.stage == "finished" else 1)
        if s.clock.held("no store", patience_s):
            return Exit(EXIT_MACHINES_FAILED, f"cannot go on without the rendezvous: {trouble}")
    return None


def _own_step(s: DecisionInput) -> Action | None:
    me, plan = s.me, _our_plan(s)
    if me.stage in ("working", "finished") and (cause := _reason_to_clear(s, plan)):
        patience_s = LEAVER_WAIT_S if s.observations.rank_leaving else CULPRIT_WAIT_S
        if cause.secondary and not s.clock.held("culprit", patience_s):
            return None
        return Clear(me.generation, cause)
    if plan is None:
        return _join(s)
    if plan.silent and s.observations.world_advancing:
        return Wait(f"the agent on {plan.silent.node} is silent, but its ranks still train; nothing is restarted")
    if me.stage not in ("new", "ready") or s.view.problem:
        return None
    if plan.phase == "running" and me.generation == plan.generation:
        return None  # our ranks have failed, and the plan is about to say so
    ready_for = plan.generation - 1 if plan.phase == "running" else plan.generation
    if me.stage == "new" or me.generation < ready_for:
        return Clear(ready_for, None)
    if me.departure or not s.clock.passed(s.view.steady_since + CATCH_UP_S):
        return None
    if plan.phase == "running" and s.view.seat_known:
        return Launch(plan, s.view.seat) if s.view.seat else Wait(_spare_reason(plan, me))
    order, listing = plan.settlement if plan.phase == "gathering" else None, me.listing
    if order and listing and listing.settled < order.number and (order.persist or not listing.error):
        return Settle(order)
    return Wait(plan.waiting) if plan.waiting else None


def _reason_to_clear(s: DecisionInput, plan: Plan | None) -> Cause | None:
    me = s.me
    if me.departure:
        return departure_cause(me.departure)
    if plan and (plan.generation > me.generation or plan.phase == "gathering"):
        return Cause(kind="node_lost", summary="the job went on while this node was cut off")
    if me.failure and not me.failure.secondary:
        return me.failure
    return plan.cause if plan and plan.phase == "stopping" else me.failure


def _join(s: DecisionInput) -> Action | None:
    """Only a job that is alive may be joined, and only a live job's plan ever changes."""
    me, plan = s.me, s.view.plan
    if plan is None or plan.over or me.seat or me.stage == "clearing" or s.view.problem:
        return None
    answered = me.knock is not None and me.knock != s.view.version
    if plan.config == me.config and (plan.generation < 0 or answered):
        return Join(plan.job)
    if me.knock is None:
        return Knock(s.view.version)
    return Wait(plan.waiting) if plan.waiting and answered else None


def _spare_reason(plan: Plan, me: Member) -> str:
    if any(benched.member == me.id for benched in plan.blame.benched):
        return "this node is left out, and waits in case the fault turns out to be the script's"
    return f"this node is a spare: the job runs on {plan.nodes} of at most {plan.config.max_nodes} nodes"


def _report(s: DecisionInput) -> WritePlan | None:
    """What any agent may write: that the world must stop, a better cause, or a request."""
    me, plan = s.me, _our_plan(s)
    if plan is None or plan.over:
        return None
    if changed := (_as_seated(s, plan) if s.view.seat else None):
        return WritePlan(s.view.version, changed)
    if s.observations.request and s.observations.request != plan.request and not me.departure:
        return WritePlan(s.view.version, replace(plan, request=s.observations.request))
    return None


def _as_seated(s: DecisionInput, plan: Plan) -> Plan | None:
    me = s.me
    failure = me.failure if me.generation == plan.generation else None
    cause = departure_cause(me.departure) if me.departure else failure
    if plan.phase == "stopping" and plan.cause and plan.cause.secondary and cause and not cause.secondary:
        return replace(plan, cause=brief(cause))
    if plan.phase != "running":
        return None
    if cause is None and me.generation == plan.generation and not s.observations.world_advancing:
        cause = plan.silent
    if cause:
        return stopping(plan, cause)
    if plan.request and plan.request.after_checkpoint:
        # Waiting longer than the work at stake would cost more than it can save.
        bound_s = min(max(s.observations.unsaved_work_s, GROW_WAIT_S[0]), GROW_WAIT_S[1])
        if s.observations.saved_since_request or (plan.request.kind == "grow" and s.clock.held("grow", bound_s)):
            return replace(plan, request=replace(plan.request, after_checkpoint=False))
    return None
