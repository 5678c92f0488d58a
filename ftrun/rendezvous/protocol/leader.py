"""What the leader decides. It alone sees all the members, and it writes at most one plan for each decision."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ftrun.errors import EXIT_DONE, EXIT_MACHINES_FAILED, EXIT_TRAINING_FAILED
from ftrun.rendezvous.protocol import (
    admission,
    agreement,
    blame,
    divergence,
    hangs,
    plans,
    policy,
    reruns,
    resuming,
    root_cause,
    strangers,
    suspects,
)
from ftrun.rendezvous.protocol.actions import Idle, PlanAction, WritePlan
from ftrun.rendezvous.protocol.causes import brief, departure_cause, lost_cause, request_cause
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.gathering import gather
from ftrun.rendezvous.protocol.inputs import DecisionInput
from ftrun.rendezvous.protocol.records import MAX_LISTED, Cause, Departure, EndRequest, Member, Seat
from ftrun.rendezvous.protocol.seating import usable_count
from ftrun.rendezvous.protocol.states import advance
from ftrun.rendezvous.protocol.timers import Timer
from ftrun.words import some_of

PROOF_HOLDS_S = 3.0
_OTHER_RANKS_S = 0.5
EXIT_ON_REQUEST = 143  # as for SIGTERM
_EXIT_KILLED = 137
EXITS_OF_EVICTION = (EXIT_ON_REQUEST, _EXIT_KILLED)


def lead(known: DecisionInput) -> PlanAction:
    """The leader's next action. Arrivals, departures and requests go before the step for the plan's phase."""
    members, plan = known.view.members, known.view.plan
    if members is None or known.me.id not in members:
        return Idle("another agent leads")
    if plan is None or plan.over or not any(member.job == plan.job for member in members.values()):
        return admission.found_job(known, members)
    if known.view.roster is None:
        return Idle("the seats have not been read yet")
    cluster = ClusterView(known, plan, members, known.view.roster)
    step = {"gathering": gather, "running": _watch, "stopping": _conclude}[plan.phase]
    arrivals = admission.admit(known, plan, members) or strangers.name_mixed_scripts(cluster)
    return (
        arrivals
        or reruns.write_will(cluster)
        or _let_go(cluster)
        or _honour_request(cluster)
        or suspects.update(cluster)
        or step(cluster)
    )


def _let_go(cluster: ClusterView) -> PlanAction | None:
    """Record the departures of members that want to leave, or end the job if it cannot go on without them."""
    plan = cluster.plan
    leaving = [(it, it.departure) for it in cluster.joined if it.departure and not plan.departure_of(it.id)]
    for member, departure in leaving:
        if plan.phase == "running" and member.id in cluster.roster:
            return None  # it stops the world itself, and so keeps the cause
        if _stops_the_job(cluster, member, departure):
            stopped = plans.verdict(replace(plan, cause=departure_cause(departure)), "stop", departure.exit_code)
            return cluster.write(stopped, f"{member.node} was told to stop, and the job cannot do without it")
    # A seated node is let go only once the cause has been named, which may need its evidence.
    witnesses = cluster.roster if plan.phase == "stopping" else {}
    done = [departure for member, departure in leaving if member.stage == "ready" and member.id not in witnesses]
    if not done:
        return None
    plan = plans.with_departures(plan, done)
    if not cluster.staying and len(done) == len(leaving):
        timing = cluster.timing
        may_be_first = plan.generation < 0 and len(plan.departures) < (timing.expected_nodes or plan.config.max_nodes)
        if may_be_first and not cluster.timers.expired(Timer.BETTER_NODES, timing.last_call_s):
            return cluster.waiting(f"waiting up to {timing.last_call_s:g} s for a node that can run the job")
        failed = plans.machines_failed(plan, "no node is left that can run the job", cluster.are_pods)
        return cluster.write(failed, "all have left")
    return cluster.write(plan, "those that leave have ended their ranks")


def _stops_the_job(cluster: ClusterView, member: Member, departure: Departure) -> bool:
    """Whether this member leaves for a signal that should stop the whole job.

    The job stops if the member hosts the store. It also stops if too few nodes remain, unless the signal looks like an
    accident. In that case the other nodes wait for a replacement.
    """
    plan = cluster.plan
    leaves_too_few = plan.phase != "running" and not usable_count(len(cluster.staying), plan.config)
    # SIGKILL counts as an accident. Among pods SIGTERM does too, since that is how Kubernetes evicts one.
    has_other_pods = any(member.is_in_another_pod_than(peer.id) for peer in cluster.staying)
    accidents = EXITS_OF_EVICTION if has_other_pods else (_EXIT_KILLED,)
    # If the whole job is being deleted, the last member to get the signal finds nobody staying, and stops the job.
    is_accident = departure.exit_code in accidents and bool(cluster.staying)
    return departure.kind == "signal" and (member.serves_store or (leaves_too_few and not is_accident))


def _honour_request(cluster: ClusterView) -> WritePlan | None:
    """Act on the plan's request to grow, restart, drain or stop, if its time has come."""
    plan, request = cluster.plan, cluster.plan.request
    # A request that waits for a checkpoint is released by a seated node, in decide.py.
    if request is None or plan.phase == "stopping" or (request.after_checkpoint and plan.phase == "running"):
        return None
    cause = request_cause(request)
    if request.kind == "stop":
        return cluster.write(plans.verdict(replace(plan, cause=cause), "stop", EXIT_ON_REQUEST), cause.summary)
    if request.kind == "restart" and plan.phase != "running":
        plan = replace(plan, edition=plan.edition + 1)
    drained = [it for it in cluster.staying if request.kind == "drain" and request.node in (it.node, it.id)]
    concerns_ranks = request.kind != "drain" or any(member.id in cluster.roster for member in drained)
    if plan.phase == "running" and concerns_ranks:
        if request.kind == "grow" and not _can_grow(cluster):
            return cluster.write(replace(plan, request=None), "the newcomers have gone again")
        as_of_next = replace(plan, edition=plan.edition + (request.kind == "restart"))
        if why := reruns.objection(as_of_next, cluster.seated):
            note = f"the job runs on without the {request.kind}, as it could not be started again: {why}"
            return cluster.write(replace(plan, request=None, note=note), note)
        return cluster.write(plans.stopping(plan, cause), cause.summary)
    departures = [
        Departure(member=it.id, node=it.node, kind="drain", reason="drained on request", exit_code=EXIT_ON_REQUEST)
        for it in drained
    ]
    plan = replace(plans.with_departures(plan, departures), request=None, pause_s=0.0)
    return cluster.write(plan, "no rank is in its way")


def _watch(cluster: ClusterView) -> PlanAction:
    """The leader's next action while the plan is `running`."""
    plan = cluster.plan
    if news := resuming.watch(cluster):
        return news
    finished = {it.id for it in cluster.last_records if it.stage == "finished" and it.generation == plan.generation}
    if news := _watch_divergence(cluster, has_finished=bool(finished)):
        return news
    if finished >= cluster.roster.keys():
        return cluster.write(plans.verdict(replace(plan, cause=None), "succeed", EXIT_DONE), "every rank exited with 0")
    if not cluster.seated:
        stopping = plans.stopping(plan, lost_cause(list(cluster.roster.values())))
        wait = admission.await_old_world(cluster.known, plan, cluster.roster)
        return wait or cluster.write(stopping, "no seated node is left to stop the world")
    # The leader only marks a node as silent. Whether its ranks still train, the other nodes can tell.
    lost = [seat for seat in cluster.lost() if seat.member not in finished]
    silent = lost_cause(lost) if lost else None
    if silent != plan.silent:
        return cluster.write(replace(plan, silent=silent), "a lease stays gone" if silent else "all leases are back")
    if not plan.has_saved and any(member.has_saved for member in cluster.seated):
        return cluster.write(
            replace(plan, has_saved=True), "nodes that do not save need to know, for --hang-timeout=auto"
        )
    news = _pass_ledger_on(cluster) or _watch_progress(cluster) or _name_stragglers(cluster, finished)
    return news or _watch_arrivals(cluster) or Idle("the ranks are running")


def _watch_divergence(cluster: ClusterView, has_finished: bool) -> WritePlan | None:
    """Act on a report of NaN: stop the world under --restart-on-nan, and otherwise warn once."""
    plan = cluster.plan
    cause = divergence.earliest(it.divergence for it in cluster.last_records if it.generation == plan.generation)
    # Without --restart-on-nan, one warning for each generation is enough.
    if cause is None or (plan.diverged_in == plan.generation and not plan.config.restart_on_nan):
        return None
    if not (has_finished or cluster.timers.expired(Timer.DIVERGENCE, _OTHER_RANKS_S, plan.generation)):
        return None
    # A rank whose own loss was finite has only caught it from another, or from a gradient.
    cause = replace(cause, member="", node="", rank=None, secondary=False) if cause.secondary else cause
    plan = replace(plan, divergence=cause, diverged_in=plan.generation)
    if plan.config.restart_on_nan:
        return cluster.write(plans.stopping(plan, cause), "--restart-on-nan")
    note = (
        f"WARNING: {cause.summary}; the job goes on, and --restart-on-nan would take it back to the last finite state"
    )
    return cluster.write(replace(plan, note=note), "the training has turned to NaN")


def _pass_ledger_on(cluster: ClusterView) -> WritePlan | None:
    """Put the ledger into the plan while the ranks run, so that it survives the loss of the leader.

    Every node reads the plan, so this is normally done only for the first save. That tells the next leader where the
    saves are, and it can find the rest. A job on one node with spares passes on every save.
    """
    plan, has_spares = cluster.plan, len(cluster.staying) > len(cluster.seated)
    if plan.ledger and not (plan.nodes == 1 and has_spares):
        return None
    shares = [
        it
        for it in cluster.seated
        if it.ledger and (it.ledger.claimed or any(save.is_checkpoint for save in it.ledger.saves))
    ]
    ledger = agreement.newest_ledger(plan, shares)
    return (
        None
        if ledger == plan.ledger
        else cluster.write(replace(plan, ledger=ledger), "the next leader must know of the saves")
    )


def _name_stragglers(cluster: ClusterView, finished: Collection[str]) -> WritePlan | None:
    """Tell the user, once, which nodes are still running long after another has finished."""
    plan, after_s = cluster.plan, cluster.timing.stragglers_s
    if not finished or plan.named_stragglers or not cluster.timers.expired(Timer.STRAGGLERS, after_s, plan.generation):
        return None
    nodes = some_of(seat.node for seat in cluster.roster.values() if seat.member not in finished)
    note = f"ranks on {nodes} are still running, {after_s:g} s after another node's have finished"
    return cluster.write(replace(plan, note=note, named_stragglers=True), note)


def _watch_progress(cluster: ClusterView) -> WritePlan | None:
    """Stop the world on proof of a hang. Otherwise tell the user of a standstill or of a slow rank."""
    plan = cluster.plan
    members = [member for member in cluster.seated if member.generation == plan.generation]
    if len(members) < len(cluster.roster):
        return None
    finding = hangs.judge(members)
    if isinstance(finding, Cause):
        # Proof is pieced together from several nodes' reports, and one of them may be a moment out of date.
        if finding.rank is None or cluster.timers.expired(Timer.HANG_PROOF, PROOF_HOLDS_S, finding.rank):
            return cluster.write(plans.stopping(plan, finding), "the ranks hang")
    elif finding and (finding != plan.note or not plan.stalled):
        return cluster.write(
            replace(plan, note=finding, stalled=True), "the ranks stand still, with no proof of a hang"
        )
    elif plan.stalled and not all(member.stall for member in members):
        return cluster.write(replace(plan, stalled=False), "the ranks move again")
    if not plan.named_slow_rank and (slow := hangs.slow_ranks(members)):
        return cluster.write(replace(plan, note=slow, named_slow_rank=True), "one rank holds the others up")
    return None


def _watch_arrivals(cluster: ClusterView) -> WritePlan | None:
    """Request that the job grow, once the nodes that have arrived have stayed for long enough."""
    plan = cluster.plan
    if plan.request or not _can_grow(cluster):
        return None
    arrivals = frozenset(member.id for member in cluster.staying if member.id not in cluster.roster)
    is_full = len(cluster.staying) >= plan.config.max_nodes
    delay_s = policy.growth_delay_s(plan.budget, 0 if is_full else cluster.timing.last_call_s)
    if not cluster.timers.expired(Timer.ARRIVALS, delay_s, arrivals):
        return None
    saves = plan.follows_saves or any(member.ledger for member in cluster.seated)
    return cluster.write(replace(plan, request=EndRequest(kind="grow", after_checkpoint=saves)), "the job can grow")


def _can_grow(cluster: ClusterView) -> bool:
    """Whether a restart now would give a larger world."""
    plan = cluster.plan
    if plan.nodes >= plan.config.max_nodes or any(member.stage == "finished" for member in cluster.seated):
        return False

    if reruns.objection(plan, cluster.seated):
        return False  # the job can still finish as it is
    lacking = reruns.lacking_code(plan, cluster.staying, cluster.seated)

    def can_be_seated(member: Member) -> bool:
        if member.id in cluster.roster:
            return True
        is_fit = not cluster.is_left_out(member) and policy.sees_checkpoints(member, plan.budget)
        is_fit = is_fit and (strangers.is_like(member, cluster.seated) or strangers.sees_the_same(member, cluster))
        return member.stage == "ready" and is_fit and member.id not in lacking

    return usable_count(sum(map(can_be_seated, cluster.staying)), plan.config) > plan.nodes


def _conclude(cluster: ClusterView) -> PlanAction:
    """The leader's next action while the plan is `stopping`: wait until the old world is gone everywhere."""
    plan = cluster.plan
    # Even the node that wrote `stopping` may have been cut off before it heard so, and still train.
    if len(cluster.absent) == plan.nodes and (wait := admission.await_old_world(cluster.known, plan, cluster.roster)):
        return wait
    lost = cluster.lost()
    if busy := [member.node for member in cluster.seated if not cluster.is_ready(member)]:
        # A live agent's own deadlines bound its teardown. One that outlasts them all cannot be vouched for.
        if cluster.timers.expired(Timer.TEARDOWN, cluster.timing.stuck_s, plan.generation):
            reason = f"{some_of(busy)} never finished ending generation {plan.generation}"
            return cluster.write(plans.verdict(plan, "fail", EXIT_MACHINES_FAILED, reason), reason)
        return cluster.waiting(f"waiting for {some_of(busy)} to end {'its' if len(busy) == 1 else 'their'} ranks")
    if len(lost) < len(cluster.absent):
        return cluster.waiting(f"waiting for word from {some_of(seat.node for seat in cluster.absent)}")
    return _regroup(cluster, lost)


def _regroup(cluster: ClusterView, lost: Sequence[Seat]) -> WritePlan:
    """Name the cause, and ask the policy whether to go on."""
    plan, records = cluster.plan, cluster.last_records
    assert plan.cause
    witnesses = [it for it in records if it.generation == plan.generation]
    cause = plan.cause if plan.cause.not_finite else root_cause.find(plan.cause, witnesses, lost)
    again = divergence.repetition(plan, cause)
    plan = replace(resuming.judge(plan, records), ledger=agreement.newest_ledger(plan, records))
    if cause.rehearsal:
        plan = replace(plan, rehearsed=plan.generation + 1)
    progress = policy.progress_of(plan, cluster.seated)
    ruling = policy.charge(plan, cause, progress, cluster.seated)
    lost_nodes = (*plan.lost, *(seat.node for seat in lost))[-MAX_LISTED:]
    pause_s = policy.pause_s(plan.budget, ruling.budget, cluster.timing.restart_delay_s)
    plan = replace(plan, cause=cause, budget=ruling.budget, lost=lost_nodes, lost_any=plan.lost_any or bool(lost))
    reason = f"because {cause.why}; progress: {progress}"
    takes_up_edits = plan.request is not None and plan.request.kind == "restart"
    as_of_next = replace(plan, edition=plan.edition + takes_up_edits)
    if why := reruns.objection(
        as_of_next, reruns.records_of(cluster), cluster.roster.keys() - {it.id for it in cluster.staying}
    ):
        return cluster.write(plans.verdict(plan, "fail", EXIT_TRAINING_FAILED, f"not restarting: {why}"), reason)
    if ruling.give_up:
        return cluster.write(plans.verdict(plan, "fail", ruling.exit_code, ruling.give_up), reason)
    usable = [member for member in cluster.staying if not cluster.is_left_out(member)]
    blamed, news = blame.assign(plan, cause, progress != "none", usable)
    plan = replace(
        plan,
        cause=brief(cause),
        blame=blamed,
        note="\n".join(filter(None, [again, news])),
        waiting="",
        pause_s=pause_s,
        named_stragglers=False,
    )
    return cluster.write(advance(plan, "regroup"), reason)
