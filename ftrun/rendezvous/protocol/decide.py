"""The one pure function that every agent calls whenever anything changes. states.py has the theory.

    plan        any agent (this file)                           the leader alone (leader.py)
    gathering   be ready; run trials, move torn saves if told   choose nodes and checkpoint, write `running`
    running     launch if seated; on a failure write `stopping` watch for silence, hangs, arrivals and success
    stopping    end the ranks, wait for the GPUs, be ready      wait for all, name the cause, charge the budget

A function that returns None has found that its case does not apply, and leaves the decision to the next.
"""

from __future__ import annotations

from msgspec.structs import replace

from ftrun.errors import EXIT_DONE, EXIT_MACHINES_FAILED
from ftrun.rendezvous.protocol import leader, plans, root_cause
from ftrun.rendezvous.protocol.actions import (
    Decision,
    Exit,
    Idle,
    Join,
    Knock,
    Launch,
    NodeAction,
    PersistSnapshots,
    PlanAction,
    Quarantine,
    TakePart,
    Teardown,
    Wait,
    WritePlan,
)
from ftrun.rendezvous.protocol.causes import brief, departure_cause
from ftrun.rendezvous.protocol.inputs import DecisionInput, Observations, Timing, View
from ftrun.rendezvous.protocol.records import Cause, EndRequest, Member, Plan
from ftrun.rendezvous.protocol.timers import Running, Timer, Timers

CULPRIT_WAIT_S = 1.0  # a rank that lost its peer often reports before that peer has said why it died
LEAVER_WAIT_S = 5.0  # longer for one that is seen to be on its way out: Python takes its time to unload torch
OTHER_IMPORTS_S = 5.0
CATCH_UP_S = 2.0  # just after a suspension our plan may be long out of date, and we would not know yet
FAREWELL_S = 3.0
MIN_GROW_WAIT_S, MAX_GROW_WAIT_S = 10.0, 600.0  # for a checkpoint


def decide(view: View, me: Member, observed: Observations, timing: Timing, now: float, timers: Running) -> Decision:
    """Decide what this agent does next, for its own node and for the plan. `timers` come from the last decision."""
    known = DecisionInput(view, me, observed, timing, Timers(now, timers))
    for_node = _exit(known) or _for_node(known)
    for_plan: PlanAction = Idle("this agent is exiting, or cannot trust its view")
    if not (isinstance(for_node, Exit) or view.problem):
        as_leader = leader.lead(known)  # even if a report goes first: a timer that is not asked about starts again
        for_plan = _report(known) or as_leader
    return Decision(for_node, for_plan, known.timers.running, known.timers.wake_at)


def _exit(known: DecisionInput) -> Exit | None:
    """The action that ends this agent, if its time has come."""
    me, view = known.me, known.view
    if (verdict := view.remembered) and verdict.over:
        return Exit(verdict.note, verdict.exit_code, verdict, lost_peer=_was_ended_by_eviction(verdict, me))
    is_free_to_go = not (me.serves_store and me.job)  # otherwise the leader turns its departure into a verdict
    if is_free_to_go and view.plan and (sent_away := view.plan.departure_of(me.id)):
        return Exit(sent_away.reason, sent_away.exit_code)
    if is_free_to_go and me.returns and me.stage == "finished" and me.departure and me.departure.kind == "signal":
        return Exit("this pod's ranks had finished, so the others go on without it", EXIT_DONE)
    if is_free_to_go and me.departure and me.has_no_ranks:
        # The plan should record the departure, but a signal's sender will not wait long, nor will a dead store answer.
        is_hurried = me.departure.kind == "signal" or view.problem
        if not me.job or known.timers.expired(
            Timer.FAREWELL, FAREWELL_S if is_hurried else known.timing.join_timeout_s
        ):
            return Exit(me.departure.reason, me.departure.exit_code)
    # The store holds another job's plan, so the job in which this node had its seat is over.
    if me.seat and view.plan and view.plan.job != me.job:
        return Exit("the job ended while this node was cut off, and its id is in use again", EXIT_MACHINES_FAILED)
    return _exit_without_store(known)


def _was_ended_by_eviction(verdict: Plan, me: Member) -> bool:
    """Whether the job stopped only because another pod got SIGTERM or SIGKILL."""
    cause = verdict.cause
    if verdict.phase != "stopped" or cause is None or cause.kind != "signal" or me.departure:
        return False
    return verdict.exit_code in leader.EXITS_OF_EVICTION and me.is_in_another_pod_than(cause.member)


def _exit_without_store(known: DecisionInput) -> Exit | None:
    """Give up on a store that is unreachable or has lost the job. Ranks that can still train are left to do so."""
    me, view = known.me, known.view
    has_lost_the_job = bool(me.job) and known.our_plan is None
    trouble = view.problem or ("the store no longer holds this job" if has_lost_the_job else None)
    has_lost_host_pod = view.hopeless and me.is_in_another_pod_than(me.job)  # a job is named after its host
    # A pod's ranks go with it, so ours would only wait for them.
    have_lost_their_peers = has_lost_host_pod and not known.observed.world_advancing
    # A teardown must finish first, and ranks that are working need no store.
    if not trouble or me.stage == "clearing" or (me.stage == "working" and not have_lost_their_peers):
        return None
    # Peers of a finished node may train on for days, and an outage must not turn their success into failure.
    patience_s = 0 if view.hopeless else known.timing.join_timeout_s * (6 if me.stage == "finished" else 1)
    if known.timers.expired(Timer.STORE, patience_s):
        lost_peer = (has_lost_host_pod if me.returns else view.hopeless) and me.stage != "finished"
        return Exit(f"cannot go on without the rendezvous: {trouble}", EXIT_MACHINES_FAILED, lost_peer=lost_peer)
    return None


def _for_node(known: DecisionInput) -> NodeAction:
    me, plan = known.me, known.our_plan
    if me.stage in ("working", "finished") and (cause := _reason_to_end_ranks(me, plan)):
        patience_s = LEAVER_WAIT_S if known.observed.rank_leaving else CULPRIT_WAIT_S
        if cause.secondary and not known.timers.expired(Timer.CULPRIT, patience_s):
            return Idle("ending the ranks now could silence the one that failed first")
        if _may_fail_everywhere(me, cause) and not known.timers.expired(Timer.OTHER_IMPORTS, OTHER_IMPORTS_S):
            return Idle("if every rank fails to import, a restart is of no use")
        return Teardown(cause.summary, me.generation, cause)
    if plan is None:
        return _join(known)
    if plan.silent and known.observed.world_advancing:
        return Wait(f"the agent on {plan.silent.node} is silent, but its ranks still train; nothing is restarted")
    if not me.has_no_ranks:
        return Idle(f"this node is {me.stage}")
    return _between_generations(known, plan)


def _may_fail_everywhere(me: Member, cause: Cause) -> bool:
    """Whether some ranks here have failed to import at the job's first start, and the others may be about to."""
    is_at_the_start = me.generation == 0 and me.stage == "working" and not me.has_stepped
    return cause.failed_import and is_at_the_start and me.failed_imports < me.nproc and me.config.max_restarts is None


def _reason_to_end_ranks(me: Member, plan: Plan | None) -> Cause | None:
    """Why this node's ranks must be ended, or None if they may go on."""
    if me.departure:
        return departure_cause(me.departure)
    if plan and (plan.generation > me.generation or plan.phase == "gathering"):
        return Cause(kind="node_lost", summary="the job went on while this node was cut off")
    if me.failure and not me.failure.secondary:
        return me.failure
    return plan.cause if plan and plan.phase == "stopping" else me.failure


def _between_generations(known: DecisionInput, plan: Plan) -> NodeAction:
    """The next action of a node that belongs to the job and has no ranks."""
    me, view = known.me, known.view
    if view.problem:
        return Idle("the view cannot be trusted")
    if plan.phase == "running" and me.generation == plan.generation:
        return Idle("our ranks have failed, and the plan is about to say so")
    last_ended = plan.generation - 1 if plan.phase == "running" else plan.generation
    if me.stage == "new" or me.generation < last_ended:
        return Teardown(f"to be ready for generation {last_ended + 1}", last_ended, None)
    if me.departure:
        return Idle("this node is leaving")
    if not known.timers.passed(view.steady_since + CATCH_UP_S):
        return Idle("the plan may be out of date after an outage or a suspension")
    if plan.phase == "running" and view.seat_known:
        return Launch("this node has a seat", plan, view.seat) if view.seat else Wait(_why_spare(plan, me))
    if (trials := plan.trials) and not me.has_tried(plan.generation, trials.number):
        for group in (group for group in trials.groups if me.id in group.members):
            return TakePart(f"round {trials.number} of the node check", plan.generation, trials, group)
    order, listing = plan.settlement if plan.phase == "gathering" else None, me.listing
    if order and listing and listing.settled < order.number:
        if order.persist:
            return PersistSnapshots("the next generation has other seats", order)
        if not listing.error:
            return Quarantine(f"the agreed checkpoint is {order.keep or 'none'}", order)
    return Wait(plan.waiting, is_from_plan=True) if plan.waiting else Idle("this node is ready")


def _why_spare(plan: Plan, me: Member) -> str:
    if any(benched.member == me.id for benched in plan.blame.benched):
        return "this node is left out, and waits in case the fault turns out to be the script's"
    if me.id in plan.left_out:
        return "this node is left out, and waits in case the job cannot do without it"
    return f"this node is a spare: the job runs on {plan.nodes} of at most {plan.config.max_nodes} nodes"


def _join(known: DecisionInput) -> NodeAction:
    """The next step in joining the job in the store.

    The store may still hold the plan of a job that was killed. Only a live job's plan ever changes, so the agent
    knocks, and joins once the plan has changed.
    """
    me, view, plan = known.me, known.view, known.view.plan
    if plan is None or plan.over or view.problem:
        return Idle("there is no job to join")
    if me.seat or me.stage == "clearing":
        return Idle("this node still belongs to its last job")
    is_answered = me.knock is not None and me.knock != view.version
    if plan.has_let_in(me) and (plan.generation < 0 or is_answered):
        return Join("a leader has answered" if is_answered else "the job has not started yet", plan.job)
    if me.knock is None:
        return Knock("to see whether the job is alive and will have us", view.version)
    return Wait(plan.waiting) if plan.waiting and is_answered else Idle("waiting for an answer to our knock")


def _report(known: DecisionInput) -> WritePlan | None:
    """What any agent may write: that the world must stop, a better cause, or a request."""
    plan, request = known.our_plan, known.observed.request
    if plan is None or plan.over:
        return None
    if known.view.seat and (write := _report_from_seat(known, plan)):
        return write
    if request and request != plan.request and not known.me.departure:
        return known.write(replace(plan, request=request), f"ftctl asks for a {request.kind}")
    return None


def _report_from_seat(known: DecisionInput, plan: Plan) -> WritePlan | None:
    """What a seated agent must write to the plan, because of what it has seen on its own node."""
    me = known.me
    is_current = me.generation == plan.generation
    cause = departure_cause(me.departure) if me.departure else me.failure if is_current else None
    if plan.phase == "stopping" and plan.cause and cause and root_cause.outranks(cause, plan.cause):
        return known.write(replace(plan, cause=brief(cause)), "the plan's cause is only a lost connection")
    if plan.phase != "running":
        return None
    if cause:
        return known.write(plans.stopping(plan, cause), "this node cannot go on")
    # The leader has marked a node as silent, and our own collectives have stopped too, so that node is really gone.
    if plan.silent and is_current and not known.observed.world_advancing:
        return known.write(plans.stopping(plan, plan.silent), "a node is silent, and our ranks stand still")
    if plan.request and plan.request.after_checkpoint and _is_due(known, plan.request):
        request = replace(plan.request, after_checkpoint=False)
        return known.write(replace(plan, request=request), "the request need wait for a checkpoint no longer")
    return None


def _is_due(known: DecisionInput, request: EndRequest) -> bool:
    """Whether a request that waits for the next checkpoint should be acted on now."""
    if request.kind == "grow" and known.observed.cannot_write:
        return False
    if known.observed.saved_since_request:
        return True
    # Waiting longer than the work at stake would cost more than it can save.
    patience_s = min(max(known.observed.unsaved_work_s, MIN_GROW_WAIT_S), MAX_GROW_WAIT_S)
    return request.kind == "grow" and known.timers.expired(Timer.CHECKPOINT_BEFORE_GROWING, patience_s)
