"""What the leader decides. It alone sees all the members, and it writes at most one plan for each decision."""

from __future__ import annotations

from msgspec.structs import replace

from ftrun.errors import EXIT_DONE, EXIT_MACHINES_FAILED
from ftrun.rendezvous.protocol import admission, agreement, blame, hangs, policy, resuming
from ftrun.rendezvous.protocol.causes import brief, departure_cause, first_cause, lost_cause, request_cause
from ftrun.rendezvous.protocol.cluster import ClusterView, depart, machines_failed, stopping, verdict, waiting
from ftrun.rendezvous.protocol.gathering import gather
from ftrun.rendezvous.protocol.inputs import DecisionInput, Wait, WritePlan
from ftrun.rendezvous.protocol.records import MAX_LISTED, Cause, Departure, Plan, Request, Seat
from ftrun.rendezvous.protocol.seating import usable_count
from ftrun.words import some_of

PROOF_HOLDS_S = 3.0
EXIT_ON_REQUEST = 143  # as for SIGTERM
_EXIT_KILLED = 137


def lead(s: DecisionInput) -> WritePlan | Wait | None:
    members, plan = s.view.members, s.view.plan
    if members is None or s.me.id not in members:
        return None
    if plan is None or plan.over or not any(member.job == plan.job for member in members.values()):
        return admission.found(s, members)
    if s.view.roster is None:
        return None
    cluster = ClusterView(s, plan, members, s.view.roster)
    step = {"gathering": gather, "running": _watch, "stopping": _conclude}[plan.phase]
    outcome = (
        admission.admit(s, plan, members) or _honour_departures(cluster) or _honour_request(cluster) or step(cluster)
    )
    return WritePlan(s.view.version, outcome) if isinstance(outcome, Plan) else outcome


def _honour_departures(cluster: ClusterView) -> Plan | None:
    plan = cluster.plan
    leaving = [member for member in cluster.joined if member.departure and not plan.departure_of(member.id)]
    for member in leaving:
        assert member.departure
        if plan.phase == "running" and member.id in cluster.roster:
            return None  # it stops the world itself, and so keeps the cause
        spare_of_a_running_job = plan.phase == "running"
        too_few = not spare_of_a_running_job and not usable_count(len(cluster.staying), plan.config)
        # SIGKILL for one of several is an accident and not a wish, so the others wait for a replacement.
        accident = member.departure.exit_code == _EXIT_KILLED and bool(cluster.staying)
        if member.departure.kind == "signal" and (member.serves_store or (too_few and not accident)):
            reason = departure_cause(member.departure)
            return verdict(replace(plan, cause=reason), "stopped", member.departure.exit_code, "")
    # A seated node is let go only once the cause has been named, which may need its evidence.
    witnesses = cluster.roster if plan.phase == "stopping" else {}
    done = [
        member.departure
        for member in leaving
        if member.departure and member.stage == "ready" and member.id not in witnesses
    ]
    if not done:
        return None
    if not cluster.staying and len(done) == len(leaving):
        return machines_failed(depart(plan, done), "no node is left that can run the job")
    return depart(plan, done)


def _honour_request(cluster: ClusterView) -> Plan | None:
    plan, request = cluster.plan, cluster.plan.request
    if request is None or plan.phase == "stopping" or (request.after_checkpoint and plan.phase == "running"):
        return None
    if request.kind == "stop":
        return verdict(replace(plan, cause=request_cause(request)), "stopped", EXIT_ON_REQUEST, "")
    drained = [
        member for member in cluster.staying if request.kind == "drain" and request.node in (member.node, member.id)
    ]
    if plan.phase == "running" and (request.kind != "drain" or any(member.id in cluster.roster for member in drained)):
        if request.kind == "grow" and not _can_grow(cluster):
            return replace(plan, request=None)
        return stopping(plan, request_cause(request))
    departures = [
        Departure(
            member=member.id, node=member.node, kind="drain", reason="drained on request", exit_code=EXIT_ON_REQUEST
        )
        for member in drained
    ]
    return replace(depart(plan, departures), request=None)


def _watch(cluster: ClusterView) -> Plan | Wait | None:
    s, plan = cluster.s, cluster.plan
    if news := resuming.watch(cluster):
        return news
    finished = {
        member.id
        for member in cluster.last_records
        if (member.stage, member.generation) == ("finished", plan.generation)
    }
    if finished >= cluster.roster.keys():
        return verdict(replace(plan, cause=None), "succeeded", EXIT_DONE, "")
    if not cluster.seated:
        return _unheard_of(cluster) or stopping(plan, lost_cause(list(cluster.roster.values())))
    lost = [seat for seat in cluster.lost() if seat.member not in finished]
    silent = lost_cause(lost) if lost else None
    if silent != plan.silent:
        return replace(plan, silent=silent)
    stalls = [member for member in cluster.seated if member.generation == plan.generation]
    if len(stalls) == len(cluster.roster):
        finding = hangs.judge(stalls)
        if isinstance(finding, Cause):
            # Proof is pieced together from several nodes' reports, and one of them may be a moment out of date.
            if finding.rank is None or s.clock.held(("proof", finding.rank), PROOF_HOLDS_S):
                return stopping(plan, finding)
        elif finding and finding != plan.note:
            return replace(plan, note=finding)
        if not plan.named_slow_rank and (slow := hangs.slow_ranks(stalls)):
            return replace(plan, note=slow, named_slow_rank=True)
    if plan.request is None and _can_grow(cluster):
        arrivals = frozenset(member.id for member in cluster.staying if member.id not in cluster.roster)
        full = len(cluster.staying) >= plan.config.max_nodes
        if s.clock.held(
            ("arrivals", arrivals), policy.growth_delay_s(plan.budget, 0 if full else s.timing.last_call_s)
        ):
            saves = plan.follows_saves or any(member.ledger for member in cluster.seated)
            return replace(plan, request=Request(kind="grow", after_checkpoint=saves))
    return None


def _can_grow(cluster: ClusterView) -> bool:
    plan = cluster.plan
    if plan.nodes >= plan.config.max_nodes or any(member.stage == "finished" for member in cluster.seated):
        return False
    fit = [
        member
        for member in cluster.staying
        if member.id in cluster.roster
        or (member.stage == "ready" and not cluster.is_benched(member) and policy.sees_checkpoints(member, plan.budget))
    ]
    return usable_count(len(fit), plan.config) > plan.nodes


def _conclude(cluster: ClusterView) -> Plan | Wait | None:
    """Once the old world is gone everywhere: name the cause, and ask the policy whether to go on."""
    s, plan = cluster.s, cluster.plan
    assert plan.cause
    # Even the node that wrote `stopping` may have been cut off before it heard so, and still train.
    if len(cluster.absent) == plan.nodes and (unheard := _unheard_of(cluster)):
        return unheard
    lost = cluster.lost()
    busy = [member for member in cluster.seated if (member.stage, member.generation) != ("ready", plan.generation)]
    # A live agent's own deadlines bound its teardown. One that outlasts them all is stuck, and cannot be vouched for.
    if busy and s.clock.held(("stuck", plan.generation), s.timing.stuck_s):
        reason = f"{some_of(member.node for member in busy)} never finished ending generation {plan.generation}"
        return verdict(plan, "failed", EXIT_MACHINES_FAILED, reason)
    if busy:
        nodes, its = some_of(member.node for member in busy), "its" if len(busy) == 1 else "their"
        return waiting(cluster, f"waiting for {nodes} to end {its} ranks and free {its} GPUs")
    if len(lost) < len(cluster.absent):
        return waiting(cluster, f"waiting for word from {some_of(seat.node for seat in cluster.absent)}")
    return _charge(cluster, lost)


def _charge(cluster: ClusterView, lost: list[Seat]) -> Plan:
    plan = cluster.plan
    assert plan.cause
    cause = hangs.explain(
        first_cause(
            plan.cause, [member for member in cluster.last_records if member.generation == plan.generation], lost
        ),
        cluster.seated,
    )
    plan = replace(
        resuming.judge(plan, cluster.last_records), ledger=agreement.newest_ledger(plan, cluster.last_records)
    )
    plan = replace(plan, rehearsed=plan.generation + 1) if cause.rehearsal else plan
    progress = policy.progress_of(plan, cluster.seated)
    ruling = policy.charge(plan, cause, progress, cluster.seated)
    lost_nodes = (*plan.lost, *(seat.node for seat in lost))[-MAX_LISTED:]
    plan = replace(
        plan, cause=cause, budget=ruling.budget, lost=lost_nodes, lost_any=plan.lost_any or bool(lost), waiting=""
    )
    if ruling.give_up:
        return verdict(plan, "failed", ruling.exit_code, ruling.give_up)
    usable = [member for member in cluster.staying if not cluster.is_benched(member)]
    blamed, news = blame.assign(plan, cause, progress != "none", usable)
    return replace(plan, phase="gathering", cause=brief(cause), blame=blamed, note=news)


def _unheard_of(cluster: ClusterView) -> Wait | None:
    return admission.await_old_world(cluster.s, cluster.plan, cluster.roster)
