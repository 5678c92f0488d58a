"""The leader's step between generations: choose the nodes and the checkpoint, and start the next one.

The order matters. Files move only after every rank of the last generation is gone, which `stopping` has seen to, and
no rank starts while a node may still be moving files.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ftrun import ledger
from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_TRAINING_FAILED, EXIT_USAGE
from ftrun.rendezvous.protocol import agreement, plans, policy, reruns, strangers, suspects
from ftrun.rendezvous.protocol.actions import Idle, PlanAction, WritePlan
from ftrun.rendezvous.protocol.agreement import Comparison
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.records import (
    MAX_LISTED,
    Checkpoint,
    Departure,
    Listing,
    Member,
    Plan,
    Settlement,
    detail,
    line,
)
from ftrun.rendezvous.protocol.seating import choose, seats_of, usable_count
from ftrun.rendezvous.protocol.states import advance
from ftrun.rendezvous.protocol.timers import Timer
from ftrun.words import plural, some_of

MAX_SETTLEMENTS = 5  # in one gathering; more means that something else writes there, or nothing can be moved


def gather(cluster: ClusterView) -> PlanAction:
    """The leader's next action while the plan is `gathering`. Each step either waits or lets the next one run."""
    plan = cluster.plan
    ready = [member for member in cluster.staying if cluster.is_ready(member)]
    if clash := _await_former_selves(cluster) or _refuse_clashing_node_rank(cluster, ready):
        return clash
    if plan.pause_s and not cluster.timers.expired(Timer.PAUSE, plan.pause_s, plan.generation):
        return Idle("the last generation died before its first step")
    trusted = [member for member in cluster.staying if not cluster.is_left_out(member)]
    # A job that may yet run with the others is better than none.
    pool = trusted if usable_count(len(trusted), plan.config) else cluster.staying
    candidates = [member for member in pool if cluster.is_ready(member)]
    count, hoped_for = usable_count(len(candidates), plan.config), usable_count(len(pool), plan.config)
    if count < hoped_for and not cluster.timers.expired(Timer.READINESS, cluster.timing.stuck_s, plan.generation):
        return cluster.waiting(
            f"waiting for {some_of(it.node for it in pool if not cluster.is_ready(it))} to get ready"
        )
    if not count:
        return _await_enough_nodes(cluster)
    if wait := _await_more_nodes(cluster, count, arrived=len(pool), ready=len(ready)):
        return wait
    lacks = reruns.lacking_code(plan, candidates, reruns.records_of(cluster))
    candidates = [member for member in candidates if member.id not in lacks]
    if not (count := usable_count(len(candidates), plan.config)):
        reason = f"not restarting with a new node: {reruns.has_changed(max(lacks.values()))}"
        return cluster.write(plans.verdict(plan, "fail", EXIT_TRAINING_FAILED, reason), reason)
    chosen = choose(candidates, count, cluster.roster, cluster.left_out)
    if wait := suspects.check(cluster) or _await_better_nodes(cluster, chosen):
        return wait
    has_news = any(member.listing and (member.listing.error or member.listing.torn) for member in chosen)
    # With no saves, no snapshots and no trouble in any folder, there is nothing to agree on.
    if not (plan.follows_saves or has_news or _has_snapshots(ready) or plan.settlement):
        return _start(cluster, chosen, Comparison())
    return (
        _await_last_writer(cluster, chosen)
        or _persist_snapshots(cluster, chosen, ready)
        or _await_ledger(cluster, chosen)
        or _agree(cluster, chosen, ready)
    )


def _await_former_selves(cluster: ClusterView) -> Idle | None:
    """Wait while a restarted pod and its dead predecessor may both be among the members.

    A pod can be back before its old lease has run out. If both are still there after a node timeout, they are two
    nodes.
    """
    first: dict[tuple[str, int | None], Member] = {}

    def may_be_twice(member: Member) -> bool:
        other = first.setdefault((member.node, member.node_rank), member)
        if other is member or {member.id, other.id} <= cluster.roster.keys():
            return False
        return member.config.static or member.is_in_another_pod_than(other.id)

    twice = frozenset(member.node for member in cluster.staying if member.returns and may_be_twice(member))
    if twice and not cluster.timers.expired(Timer.FORMER_SELF, cluster.timing.node_timeout_s, twice):
        return Idle(f"{some_of(sorted(twice))} may be here twice")
    return None


def _refuse_clashing_node_rank(cluster: ClusterView, ready: Sequence[Member]) -> WritePlan | None:
    """In a static job, send away a member whose --node-rank another already has."""
    if not cluster.plan.config.static:
        return None
    holders: dict[int | None, Member] = {}
    for member in sorted(ready, key=lambda it: (not it.serves_store, it.id not in cluster.roster, it.id)):
        holder = holders.setdefault(member.node_rank, member)
        if holder is not member:
            reason = f"--node-rank={member.node_rank} is also that of {holder.node}; give each node its own"
            refusal = Departure(member=member.id, node=member.node, kind="setup", reason=reason, exit_code=EXIT_USAGE)
            return cluster.write(plans.with_departures(cluster.plan, [refusal]), reason)
    return None


def _await_enough_nodes(cluster: ClusterView) -> PlanAction:
    """Wait for the least number of nodes that the job needs, and fail the job at the join timeout."""
    plan, present, timeout_s = cluster.plan, len(cluster.staying), cluster.timing.join_timeout_s
    needed = -(-plan.config.min_nodes // plan.config.node_multiple) * plan.config.node_multiple
    if not cluster.timers.expired(Timer.ENOUGH_NODES, timeout_s, plan.generation):
        return cluster.waiting(f"waiting up to {timeout_s:g} s for nodes: {present} of {needed} have arrived")
    waited = f"after {timeout_s:g} s (join_timeout in --rdzv-conf)"
    reason = f"only {present} of the {plural(needed, 'node')} needed can run {waited}"
    return cluster.write(plans.machines_failed(plan, reason, cluster.are_pods), reason)


def _await_more_nodes(cluster: ClusterView, count: int, arrived: int, ready: int) -> PlanAction | None:
    """The job could start with `count` nodes. Wait a little if more are likely to come."""
    plan, timing = cluster.plan, cluster.timing
    is_short = count < usable_count(plan.config.max_nodes, plan.config)
    on_their_way = timing.expected_nodes - ready - len(plan.departures)
    is_first_start = plan.generation < 0
    if is_first_start and (is_short or on_their_way > 0):
        if cluster.timers.expired(Timer.LAST_CALL, timing.last_call_s, arrived):
            return None
        if on_their_way > 0:
            return cluster.waiting(f"waiting up to {timing.last_call_s:g} s for {plural(on_their_way, 'more node')}")
        return cluster.waiting(f"{arrived} of at most {plan.config.max_nodes} nodes have arrived; last call")
    if is_short and count < plan.nodes and not cluster.is_steady():
        return Idle("nodes that lost their leases in an outage may yet return")
    return None


def _await_better_nodes(cluster: ClusterView, chosen: Sequence[Member]) -> Idle | None:
    """At the first start, wait a little if a chosen node is in doubt, as a spare may be a moment behind."""
    plan, timing = cluster.plan, cluster.timing
    doubted = [member.node for member in chosen if member.doubt or cluster.is_left_out(member)]
    may_have_spares = not (plan.config.static or timing.expected_nodes) and len(chosen) == plan.config.max_nodes
    if plan.generation >= 0 or not (may_have_spares and 0 < len(doubted) < len(chosen)):
        return None
    has_waited = cluster.timers.expired(Timer.BETTER_NODES, timing.last_call_s)
    return None if has_waited else Idle(f"a spare may yet take the place of {some_of(doubted)}")


def _has_snapshots(members: Sequence[Member]) -> bool:
    return any(member.snapshots and member.snapshots_roster for member in members)


def _persist_snapshots(cluster: ClusterView, chosen: Sequence[Member], ready: Sequence[Member]) -> PlanAction | None:
    """If the seats are about to change, order the nodes to write their snapshots to disk, and wait for that.

    A world with other seats can resume only from disk. A node that leaves has already written its part. The part of a
    lost node is written by the peer that holds its copy.
    """
    plan, order = cluster.plan, cluster.plan.settlement
    if order:
        is_pending = order.persist and any(it.listing and it.listing.settled < order.number for it in ready)
        return cluster.waiting("waiting for the snapshots in memory to be saved") if is_pending else None
    absent = sorted({member.copies_of for member in ready} & cluster.roster.keys() - {member.id for member in ready})
    could_be_whole = _has_snapshots(ready) and not (plan.cause and plan.cause.kind == "node_lost")
    if not (absent or could_be_whole):
        return None
    if {seat.member: seat for seat in seats_of(chosen)} == cluster.roster:
        return None
    order = Settlement(number=1, keep=None, persist=True, absent=tuple(absent[:MAX_LISTED]))
    return cluster.write(replace(plan, settlement=order), "the seats change, so snapshots must go to the disk")


def _await_last_writer(cluster: ClusterView, chosen: Sequence[Member]) -> PlanAction | None:
    """Keep a world made only of spares from starting while a cut-off node still owns the checkpoint folder.

    The old world may have lost only its way to the store, and still be training and saving.
    """
    if any(member.id in cluster.roster for member in chosen):
        return None
    writers = {member.listing.writer for member in chosen if member.listing}
    if seat := next((seat for seat in cluster.absent if seat.member in writers), None):
        return cluster.waiting(f"waiting for {seat.node}, which is cut off but still uses the checkpoint folder")
    return None


def _await_ledger(cluster: ClusterView, chosen: Sequence[Member]) -> PlanAction | None:
    """Complete the plan's ledger, and wait until each chosen node has listed its folder in the light of it."""
    plan = cluster.plan
    if (complete := agreement.newest_ledger(plan, cluster.last_records)) != plan.ledger:
        return cluster.write(replace(plan, ledger=complete), "a node's share of the saves has come late")
    listings = (member.listing or Listing() for member in chosen)
    is_behind = any(listing.ledger_serial != ledger.digest(plan.ledger) and not listing.error for listing in listings)
    if is_behind and not cluster.timers.expired(Timer.LEDGER, cluster.timing.stale_mount_s, plan.generation):
        return Idle("some node listed its folder before it heard what was seen of the saves")
    return None


def _agree(cluster: ClusterView, chosen: Sequence[Member], ready: Sequence[Member]) -> PlanAction:
    """Start the next generation if the nodes agree on a checkpoint. Otherwise wait, order a repair, or fail."""
    plan, order = cluster.plan, cluster.plan.settlement
    found = agreement.compare(chosen, strangers.witnesses(ready, chosen, cluster), plan)
    if found.refusal:
        exit_code = EXIT_USAGE if plan.generation < 0 else EXIT_TRAINING_FAILED
        return cluster.write(plans.verdict(plan, "fail", exit_code, found.refusal), found.refusal)
    if found.stale:
        return _leave_out_stale(cluster, found.stale)
    if found.lagging and not cluster.timers.expired(Timer.LAGGING_MOUNT, cluster.timing.lagging_mount_s, found.newest):
        assert found.newest
        return cluster.waiting(f"waiting for {some_of(it.node for it in found.lagging)} to see {found.newest.name}")
    listings = (member.listing for member in ready if member.listing and not member.listing.error)
    if order and any(listing.settled < order.number for listing in listings):
        return cluster.waiting("waiting for torn checkpoints to be set aside")
    number = order.number + 1 if order else 1
    # In a folder that the user never named, a repair that keeps failing is no reason to end the job.
    if not found.untidy or (number > MAX_SETTLEMENTS and not plan.config.checkpoints):
        return _start(cluster, chosen, found)
    if number > MAX_SETTLEMENTS:
        reason = f"cannot set aside {found.untidy}; see that --checkpoint-dir is writable and no other job saves there"
        return cluster.write(plans.verdict(plan, "fail", EXIT_TRAINING_FAILED, reason), reason)
    order = Settlement(
        number=number,
        keep=found.agreed.name if found.agreed else None,
        newest=found.newest.name if found.newest else None,
        rejection=found.is_rejection,
    )
    note = detail("\n".join(filter(None, [plan.note, _untold(found.news, plan)])))
    return cluster.write(replace(plan, settlement=order, note=note), f"a script could pick {found.untidy}")


def _untold(news: str, plan: Plan) -> str:
    """Return the news, unless the plan's note already has that line."""
    return "" if news in plan.note.splitlines() else news


def _leave_out_stale(cluster: ClusterView, stale: Mapping[str, str]) -> PlanAction:
    """Wait for the members whose file systems are stale, and send away those that do not catch up in time."""
    timeout_s = cluster.timing.stale_mount_s
    nodes = {member.id: member.node for member in cluster.staying}
    overdue = [
        Departure(member=id_, node=nodes[id_], kind="node_unfit", reason=line(why), exit_code=EXIT_MACHINES_FAILED)
        for id_, why in stale.items()
        if cluster.timers.expired(Timer.STALE_MOUNT, timeout_s, id_)
    ]
    if not overdue:
        id_, why = next(iter(stale.items()))
        return cluster.waiting(f"waiting up to {timeout_s:g} s for the file system of {nodes[id_]}: {why}")
    plan = plans.with_departures(cluster.plan, overdue)
    if not usable_count(len(cluster.staying) - len(overdue), plan.config):
        reason = "too few nodes see the checkpoints; --checkpoint-dir must be shared by all"
        plan = plans.machines_failed(plan, reason, cluster.are_pods)
    return cluster.write(plan, "a file system has not caught up")


def _snapshot_to_resume(plan: Plan, chosen: Sequence[Member], checkpoint: Checkpoint | None) -> int | None:
    """The step in memory to resume from, or None to use the disk. Only for a world with the same seats as the last."""
    step = agreement.common_snapshot(chosen)
    # Memory is not used after a checkpoint was rejected, nor if the snapshots were taken by other seats.
    if step is None or plan.budget.rejected or chosen[0].snapshots_roster != plan.roster:
        return None
    is_behind_the_disk = checkpoint is not None and checkpoint.order > (step,) and not chosen[0].autosaved
    # The last generation resumed from this same snapshot and failed, so the last restart tries the disk.
    keeps_failing = checkpoint is not None and step == plan.snapshot and policy.restarts_left(plan) == 0
    return None if is_behind_the_disk or keeps_failing else step


def _start(cluster: ClusterView, chosen: Sequence[Member], found: Comparison) -> WritePlan:
    """Write the plan that starts the next generation on the chosen members."""
    plan, view, checkpoint = cluster.plan, cluster.known.view, found.agreed
    seats, used = seats_of(chosen), {member.id for member in chosen}
    has_same_seats = {seat.member: seat for seat in seats} == cluster.roster
    listings = [member.listing for member in chosen if member.listing]
    is_ours = any(checkpoint in listing.whole[: listing.ours] for listing in listings)
    next_plan = replace(
        plan,
        roster=plan.roster if has_same_seats else f"{cluster.known.me.id}.{view.version}.{view.writes}",
        founders=plan.founders or tuple(sorted({member.kind for member in chosen})[:MAX_LISTED]),
        nodes=len(seats),
        world_size=sum(seat.nproc for seat in seats),
        master_addr=chosen[0].address,
        master_port=chosen[0].port,
        checkpoint=checkpoint,
        resume_unknown=checkpoint is None and (found.emptied or any(listing.unrecognised for listing in listings)),
        snapshot=_snapshot_to_resume(plan, chosen, checkpoint) if has_same_seats else None,
        resumed="",
        loaded="",
        cause=None,
        budget=policy.resumed(plan.budget, checkpoint, is_ours),
        blame=replace(plan.blame, benched=tuple(it for it in plan.blame.benched if it.member not in used)),
        lost=tuple(node for node in plan.lost if all(member.node != node for member in chosen)),
        settlement=None,
        will=None,
        pause_s=0.0,
        waiting="",
        note=detail(_untold(found.news, plan)),
    )
    reason = f"{plural(len(seats), 'node')} ready, and agreed on {next_plan.source or 'no checkpoint'}"
    return cluster.write(advance(next_plan, "start"), reason, None if has_same_seats else seats)
