"""What the leader decides. It alone sees all the members, and it writes at most one plan for each decision."""

from __future__ import annotations

from msgspec.structs import replace

from ftrun.errors import EXIT_DONE, EXIT_MACHINES_FAILED
from ftrun.rendezvous import admission, agreement, blame, hangs, policy, resuming
from ftrun.rendezvous.causes import brief, departure_cause, first_cause, lost_cause, request_cause
from ftrun.rendezvous.crowd import Crowd, depart, machines_failed, stopping, verdict, waiting
from ftrun.rendezvous.gathering import gather
from ftrun.rendezvous.records import MAX_LISTED, Cause, Departure, Plan, Request, Seat
from ftrun.rendezvous.seating import usable_count
from ftrun.rendezvous.situation import Situation, Wait, WritePlan
from ftrun.words import some_of

PROOF_HOLDS_S = 3.0
EXIT_ON_REQUEST = 143  # as for SIGTERM
_EXIT_KILLED = 137


def lead(s: Situation) -> WritePlan | Wait | None:
    members, plan = s.view.members, s.view.plan
    if members is None or s.me.id not in members:
        return None
    if plan is None or plan.over or not any(each.job == plan.job for each in members.values()):
        return admission.found(s, members)
    if s.view.roster is None:
        return None
    crowd = Crowd(s, plan, members, s.view.roster)
    step = {"gathering": gather, "running": _watch, "stopping": _conclude}[plan.phase]
    outcome = admission.admit(s, plan, members) or _honour_departures(crowd) or _honour_request(crowd) or step(crowd)
    return WritePlan(s.view.version, outcome) if isinstance(outcome, Plan) else outcome


def _honour_departures(crowd: Crowd) -> Plan | None:
    plan = crowd.plan
    leaving = [each for each in crowd.joined if each.departure and not plan.departure_of(each.id)]
    for member in leaving:
        assert member.departure
        if plan.phase == "running" and member.id in crowd.roster:
            return None  # it stops the world itself, and so keeps the cause
        spare_of_a_running_job = plan.phase == "running"
        too_few = not spare_of_a_running_job and not usable_count(len(crowd.staying), plan.shape)
        # SIGKILL for one of several is an accident and not a wish, so the others wait for a replacement.
        accident = member.departure.exit_code == _EXIT_KILLED and bool(crowd.staying)
        if member.departure.kind == "signal" and (member.serves_store or (too_few and not accident)):
            reason = departure_cause(member.departure)
            return verdict(replace(plan, cause=reason), "stopped", member.departure.exit_code, "")
    # A seated node is let go only once the cause has been named, which may need its evidence.
    witnesses = crowd.roster if plan.phase == "stopping" else {}
    done = [each.departure for each in leaving if each.departure and each.stage == "ready" and each.id not in witnesses]
    if not done:
        return None
    if not crowd.staying and len(done) == len(leaving):
        return machines_failed(depart(plan, done), "no node is left that can run the job")
    return depart(plan, done)


def _honour_request(crowd: Crowd) -> Plan | None:
    plan, request = crowd.plan, crowd.plan.request
    if request is None or plan.phase == "stopping" or (request.after_checkpoint and plan.phase == "running"):
        return None
    if request.kind == "stop":
        return verdict(replace(plan, cause=request_cause(request)), "stopped", EXIT_ON_REQUEST, "")
    drained = [each for each in crowd.staying if request.kind == "drain" and request.node in (each.node, each.id)]
    if plan.phase == "running" and (request.kind != "drain" or any(each.id in crowd.roster for each in drained)):
        if request.kind == "grow" and not _can_grow(crowd):
            return replace(plan, request=None)
        return stopping(plan, request_cause(request))
    departures = [
        Departure(member=each.id, node=each.node, kind="drain", reason="drained on request", exit_code=EXIT_ON_REQUEST)
        for each in drained
    ]
    return replace(depart(plan, departures), request=None)


def _watch(crowd: Crowd) -> Plan | Wait | None:
    s, plan = crowd.s, crowd.plan
    if news := resuming.watch(crowd):
        return news
    finished = {
        each.id for each in crowd.last_records if (each.stage, each.generation) == ("finished", plan.generation)
    }
    if finished >= crowd.roster.keys():
        return verdict(replace(plan, cause=None), "succeeded", EXIT_DONE, "")
    if not crowd.seated:
        return _unheard_of(crowd) or stopping(plan, lost_cause(list(crowd.roster.values())))
    lost = [seat for seat in crowd.lost() if seat.member not in finished]
    silent = lost_cause(lost) if lost else None
    if silent != plan.silent:
        return replace(plan, silent=silent)
    stalls = [each for each in crowd.seated if each.generation == plan.generation]
    if len(stalls) == len(crowd.roster):
        finding = hangs.judge(stalls)
        if isinstance(finding, Cause):
            # Proof is pieced together from several nodes' reports, and one of them may be a moment out of date.
            if finding.rank is None or s.clock.held(("proof", finding.rank), PROOF_HOLDS_S):
                return stopping(plan, finding)
        elif finding and finding != plan.note:
            return replace(plan, note=finding)
        if not plan.named_slow_rank and (slow := hangs.slow_ranks(stalls)):
            return replace(plan, note=slow, named_slow_rank=True)
    if plan.request is None and _can_grow(crowd):
        arrivals = frozenset(each.id for each in crowd.staying if each.id not in crowd.roster)
        full = len(crowd.staying) >= plan.shape.max_nodes
        if s.clock.held(
            ("arrivals", arrivals), policy.growth_delay_s(plan.budget, 0 if full else s.timing.last_call_s)
        ):
            saves = plan.follows_saves or any(member.ledger for member in crowd.seated)
            return replace(plan, request=Request(kind="grow", after_checkpoint=saves))
    return None


def _can_grow(crowd: Crowd) -> bool:
    plan = crowd.plan
    if plan.nodes >= plan.shape.max_nodes or any(each.stage == "finished" for each in crowd.seated):
        return False
    fit = [
        each
        for each in crowd.staying
        if each.id in crowd.roster
        or (each.stage == "ready" and not crowd.is_benched(each) and policy.sees_checkpoints(each, plan.budget))
    ]
    return usable_count(len(fit), plan.shape) > plan.nodes


def _conclude(crowd: Crowd) -> Plan | Wait | None:
    """Once the old world is gone everywhere: name the cause, and ask the policy whether to go on."""
    s, plan = crowd.s, crowd.plan
    assert plan.cause
    # Even the node that wrote `stopping` may have been cut off before it heard so, and still train.
    if len(crowd.absent) == plan.nodes and (unheard := _unheard_of(crowd)):
        return unheard
    lost = crowd.lost()
    busy = [each for each in crowd.seated if (each.stage, each.generation) != ("ready", plan.generation)]
    # A live agent's own deadlines bound its teardown. One that outlasts them all is stuck, and cannot be vouched for.
    if busy and s.clock.held(("stuck", plan.generation), s.timing.stuck_s):
        reason = f"{some_of(each.node for each in busy)} never finished ending generation {plan.generation}"
        return verdict(plan, "failed", EXIT_MACHINES_FAILED, reason)
    if busy:
        nodes, its = some_of(each.node for each in busy), "its" if len(busy) == 1 else "their"
        return waiting(crowd, f"waiting for {nodes} to end {its} ranks and free {its} GPUs")
    if len(lost) < len(crowd.absent):
        return waiting(crowd, f"waiting for word from {some_of(seat.node for seat in crowd.absent)}")
    return _charge(crowd, lost)


def _charge(crowd: Crowd, lost: list[Seat]) -> Plan:
    plan = crowd.plan
    assert plan.cause
    cause = hangs.explain(
        first_cause(plan.cause, [each for each in crowd.last_records if each.generation == plan.generation], lost),
        crowd.seated,
    )
    plan = replace(resuming.judge(plan, crowd.last_records), ledger=agreement.newest_ledger(plan, crowd.last_records))
    plan = replace(plan, rehearsed=plan.generation + 1) if cause.rehearsal else plan
    progress = policy.progress_of(plan, crowd.seated)
    ruling = policy.charge(plan, cause, progress, crowd.seated)
    lost_nodes = (*plan.lost, *(seat.node for seat in lost))[-MAX_LISTED:]
    plan = replace(
        plan, cause=cause, budget=ruling.budget, lost=lost_nodes, lost_any=plan.lost_any or bool(lost), waiting=""
    )
    if ruling.give_up:
        return verdict(plan, "failed", ruling.exit_code, ruling.give_up)
    usable = [each for each in crowd.staying if not crowd.is_benched(each)]
    blamed, news = blame.assign(plan, cause, progress != "none", usable)
    return replace(plan, phase="gathering", cause=brief(cause), blame=blamed, note=news)


def _unheard_of(crowd: Crowd) -> Wait | None:
    return admission.await_old_world(crowd.s, crowd.plan, crowd.roster)
