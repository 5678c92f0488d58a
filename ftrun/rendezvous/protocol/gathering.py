"""The leader's step between generations: choose the nodes and the checkpoint, and start the next one."""

from __future__ import annotations

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_TRAINING_FAILED, EXIT_USAGE
from ftrun.rendezvous.protocol import agreement, policy
from ftrun.rendezvous.protocol.cluster import ClusterView, depart, machines_failed, verdict, waiting
from ftrun.rendezvous.protocol.inputs import WritePlan
from ftrun.rendezvous.protocol.records import Checkpoint, Departure, Listing, Member, Plan, Settlement, detail, line
from ftrun.rendezvous.protocol.seating import choose, seats_of, usable_count
from ftrun.words import plural, some_of

MAX_SETTLEMENTS = 5  # in one gathering; more means that something else writes there, or nothing can be moved


def gather(cluster: ClusterView) -> Plan | WritePlan | None:
    s, plan = cluster.s, cluster.plan
    ready = [member for member in cluster.staying if (member.stage, member.generation) == ("ready", plan.generation)]
    if refused := _clashing_node_ranks(cluster, ready):
        return refused
    trusted = [member for member in cluster.staying if not cluster.is_benched(member)]
    # Benched nodes are only suspects, and a job that can run with them is better than none.
    pool = trusted if usable_count(len(trusted), plan.config) else cluster.staying
    pool_ids = {member.id for member in pool}
    candidates = [member for member in ready if member.id in pool_ids]
    count, hoped_for = usable_count(len(candidates), plan.config), usable_count(len(pool), plan.config)
    if count < hoped_for and not s.clock.held(("preparing", plan.generation), s.timing.stuck_s):
        ready_ids = {member.id for member in ready}
        return waiting(
            cluster, f"waiting for {some_of(member.node for member in pool if member.id not in ready_ids)} to get ready"
        )
    if not count:
        return _too_few(cluster)
    missing = s.timing.expected_nodes - len(ready) - len(plan.departures) if plan.generation < 0 else 0
    if missing > 0 and not s.clock.held(("last call", len(pool)), s.timing.last_call_s):
        return waiting(cluster, f"waiting up to {s.timing.last_call_s:g} s for {plural(missing, 'more node')}")
    if count < usable_count(plan.config.max_nodes, plan.config):
        if plan.generation < 0 and not s.clock.held(("last call", len(pool)), s.timing.last_call_s):
            return waiting(cluster, f"{len(pool)} of at most {plan.config.max_nodes} nodes have arrived; last call")
        if count < plan.nodes and not cluster.steady():
            return None
    chosen = choose(candidates, count, cluster.roster)
    return _agree(cluster, chosen, ready) if plan.follows_saves or _has_snapshots(ready) else _start(cluster, chosen)


def _clashing_node_ranks(cluster: ClusterView, ready: list[Member]) -> Plan | None:
    if not cluster.plan.config.static:
        return None
    holders: dict[int | None, Member] = {}
    for member in sorted(
        ready, key=lambda member: (not member.serves_store, member.id not in cluster.roster, member.id)
    ):
        holder = holders.setdefault(member.node_rank, member)
        if holder is not member:
            reason = f"--node-rank={member.node_rank} is also that of {holder.node}; give each node its own"
            refusal = Departure(member=member.id, node=member.node, kind="setup", reason=reason, exit_code=EXIT_USAGE)
            return depart(cluster.plan, [refusal])
    return None


def _too_few(cluster: ClusterView) -> Plan | None:
    s, plan = cluster.s, cluster.plan
    config, present = plan.config, len(cluster.staying)
    needed = -(-config.min_nodes // config.node_multiple) * config.node_multiple
    if s.clock.held(("too few", plan.generation), s.timing.join_timeout_s):
        waited = f"after {s.timing.join_timeout_s:g} s (join_timeout in --rdzv-conf)"
        return machines_failed(plan, f"only {present} of the {plural(needed, 'node')} needed can run {waited}")
    return waiting(
        cluster, f"waiting up to {s.timing.join_timeout_s:g} s for nodes: {present} of {needed} have arrived"
    )


def _agree(cluster: ClusterView, chosen: list[Member], ready: list[Member]) -> Plan | WritePlan | None:
    s, plan = cluster.s, cluster.plan
    if plan.settlement and plan.settlement.persist:
        if any(member.listing and member.listing.settled < plan.settlement.number for member in ready):
            return waiting(cluster, "waiting for the snapshots in memory to be saved")
    elif _strands_snapshots(cluster, chosen, ready) and not plan.settlement:
        return replace(plan, settlement=Settlement(number=1, keep=None, persist=True))
    serial = plan.ledger.serial if plan.ledger else 0
    views = (member.listing or Listing() for member in chosen)
    if any(view.ledger_serial < serial and not view.error for view in views):
        if not s.clock.held(("ledger", plan.generation), s.timing.stale_mount_s):
            return None  # each node looks again as soon as it has heard what was seen of the saves
    found = agreement.compare(chosen, ready, plan)
    if found.only_torn:
        reason = f"no whole checkpoint is left, though there was one ({found.only_torn})"
        advice = "restore one, or train from the start with --checkpoint-dir and --resume-from=none"
        return verdict(plan, "failed", EXIT_TRAINING_FAILED, f"{reason}; {advice}")
    if found.stale:
        return _leave_out_stale(cluster, found.stale)
    if found.lagging and not s.clock.held(("lagging", found.newest), s.timing.lagging_mount_s):
        assert found.newest
        return waiting(
            cluster, f"waiting for {some_of(member.node for member in found.lagging)} to see {found.newest.name}"
        )
    keep = found.agreed.name if found.agreed else None
    order = plan.settlement
    if order and any(
        member.listing and not member.listing.error and member.listing.settled < order.number for member in ready
    ):
        # No rank may start while a node may still be moving files.
        return waiting(cluster, "waiting for torn checkpoints to be set aside")
    number = order.number + 1 if order else 1
    if not found.untidy or (number > MAX_SETTLEMENTS and not plan.config.checkpoints):
        return _start(cluster, chosen, found)
    if number > MAX_SETTLEMENTS:
        reason = f"cannot set aside {found.untidy}; see that --checkpoint-dir is writable and no other job saves there"
        return verdict(plan, "failed", EXIT_TRAINING_FAILED, reason)
    newest = found.newest.name if found.newest else None
    order = Settlement(number=number, keep=keep, newest=newest, rejection=found.is_rejection)
    return replace(plan, settlement=order, note=_with_news(plan.note, found.news))


def _with_news(note: str, news: str) -> str:
    return note if news in note else detail("\n".join(filter(None, [note, news])))


def _has_snapshots(members: list[Member]) -> bool:
    return any(member.snapshots and member.snapshots_roster for member in members)


def _strands_snapshots(cluster: ClusterView, chosen: list[Member], ready: list[Member]) -> bool:
    """Other seats can resume only from disk. A node that leaves has written its part, unless it was lost."""
    cause = cluster.plan.cause
    moved = {seat.member: seat for seat in seats_of(chosen)} != cluster.roster
    return moved and _has_snapshots(ready) and not (cause and cause.kind == "node_lost")


def _leave_out_stale(cluster: ClusterView, stale: dict[str, str]) -> Plan | None:
    s, plan = cluster.s, cluster.plan
    nodes = {member.id: member.node for member in cluster.staying}
    overdue = [
        Departure(member=id_, node=nodes[id_], kind="node_unfit", reason=line(why), exit_code=EXIT_MACHINES_FAILED)
        for id_, why in stale.items()
        if s.clock.held(("stale", id_), s.timing.stale_mount_s)
    ]
    if not overdue:
        id_, why = next(iter(stale.items()))
        return waiting(
            cluster, f"waiting up to {s.timing.stale_mount_s:g} s for the file system of {nodes[id_]}: {why}"
        )
    plan = depart(plan, overdue)
    if usable_count(len(cluster.staying) - len(overdue), plan.config):
        return plan
    return machines_failed(plan, "too few nodes see the checkpoints; --checkpoint-dir must be shared by all")


def _is_beyond(checkpoint: Checkpoint | None, step: int) -> bool:
    return checkpoint is not None and checkpoint.order > (step,)


def _start(cluster: ClusterView, chosen: list[Member], found: agreement.Comparison | None = None) -> WritePlan:
    s, plan, found = cluster.s, cluster.plan, found or agreement.Comparison()
    checkpoint = found.agreed
    seats, used = seats_of(chosen), {member.id for member in chosen}
    unchanged = {seat.member: seat for seat in seats} == cluster.roster
    snapshot = agreement.common_snapshot(chosen) if unchanged and not plan.budget.rejected else None
    if snapshot is not None and (chosen[0].snapshots_roster != plan.roster or _is_beyond(checkpoint, snapshot)):
        snapshot = None
    if checkpoint and snapshot == plan.snapshot and policy.restarts_left(plan) == 0:
        snapshot = None  # it has failed before, so the last attempt goes to the disk
    views = [member.listing for member in chosen if member.listing]
    unknown = checkpoint is None and (found.emptied or any(view.unrecognised for view in views))
    is_ours = any(checkpoint in view.whole[: view.ours] for view in views)
    running = replace(
        plan,
        phase="running",
        generation=plan.generation + 1,
        roster=plan.roster if unchanged else f"{s.me.id}.{s.view.version}.{s.view.writes}",
        nodes=len(seats),
        world_size=sum(seat.nproc for seat in seats),
        master_addr=chosen[0].address,
        master_port=chosen[0].port,
        checkpoint=checkpoint,
        resume_unknown=unknown,
        snapshot=snapshot,
        resumed="",
        loaded="",
        cause=None,
        budget=policy.resumed(plan.budget, checkpoint, is_ours),
        blame=replace(
            plan.blame, benched=tuple(benched for benched in plan.blame.benched if benched.member not in used)
        ),
        lost=tuple(node for node in plan.lost if all(member.node != node for member in chosen)),
        settlement=None,
        waiting="",
        note="" if found.news in plan.note else detail(found.news),
    )
    return WritePlan(s.view.version, running, None if unchanged else seats)
