"""The leader's step between generations: choose the nodes and the checkpoint, and start the next one."""

from __future__ import annotations

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_TRAINING_FAILED, EXIT_USAGE
from ftrun.rendezvous import agreement, policy
from ftrun.rendezvous.crowd import Crowd, depart, machines_failed, verdict, waiting
from ftrun.rendezvous.records import Checkpoint, Departure, Listing, Member, Plan, Settlement, detail, line
from ftrun.rendezvous.seating import choose, seats_of, usable_count
from ftrun.rendezvous.situation import WritePlan
from ftrun.words import plural, some_of

MAX_SETTLEMENTS = 5  # in one gathering; more means that something else writes there, or nothing can be moved


def gather(crowd: Crowd) -> Plan | WritePlan | None:
    s, plan = crowd.s, crowd.plan
    ready = [each for each in crowd.staying if (each.stage, each.generation) == ("ready", plan.generation)]
    if refused := _clashing_node_ranks(crowd, ready):
        return refused
    trusted = [each for each in crowd.staying if not crowd.is_benched(each)]
    # Benched nodes are only suspects, and a job that can run with them is better than none.
    pool = trusted if usable_count(len(trusted), plan.shape) else crowd.staying
    pool_ids = {each.id for each in pool}
    candidates = [each for each in ready if each.id in pool_ids]
    count, hoped_for = usable_count(len(candidates), plan.shape), usable_count(len(pool), plan.shape)
    if count < hoped_for and not s.clock.held(("preparing", plan.generation), s.timing.stuck_s):
        ready_ids = {each.id for each in ready}
        return waiting(
            crowd, f"waiting for {some_of(each.node for each in pool if each.id not in ready_ids)} to get ready"
        )
    if not count:
        return _too_few(crowd)
    missing = s.timing.expected_nodes - len(ready) - len(plan.departures) if plan.generation < 0 else 0
    if missing > 0 and not s.clock.held(("last call", len(pool)), s.timing.last_call_s):
        return waiting(crowd, f"waiting up to {s.timing.last_call_s:g} s for {plural(missing, 'more node')}")
    if count < usable_count(plan.shape.max_nodes, plan.shape):
        if plan.generation < 0 and not s.clock.held(("last call", len(pool)), s.timing.last_call_s):
            return waiting(crowd, f"{len(pool)} of at most {plan.shape.max_nodes} nodes have arrived; last call")
        if count < plan.nodes and not crowd.steady():
            return None
    chosen = choose(candidates, count, crowd.roster)
    return _agree(crowd, chosen, ready) if plan.follows_saves or _has_snapshots(ready) else _start(crowd, chosen)


def _clashing_node_ranks(crowd: Crowd, ready: list[Member]) -> Plan | None:
    if not crowd.plan.shape.static:
        return None
    holders: dict[int | None, Member] = {}
    for member in sorted(ready, key=lambda each: (not each.serves_store, each.id not in crowd.roster, each.id)):
        holder = holders.setdefault(member.node_rank, member)
        if holder is not member:
            reason = f"--node-rank={member.node_rank} is also that of {holder.node}; give each node its own"
            refusal = Departure(member=member.id, node=member.node, kind="setup", reason=reason, exit_code=EXIT_USAGE)
            return depart(crowd.plan, [refusal])
    return None


def _too_few(crowd: Crowd) -> Plan | None:
    s, plan = crowd.s, crowd.plan
    shape, present = plan.shape, len(crowd.staying)
    needed = -(-shape.min_nodes // shape.node_multiple) * shape.node_multiple
    if s.clock.held(("too few", plan.generation), s.timing.join_timeout_s):
        waited = f"after {s.timing.join_timeout_s:g} s (join_timeout in --rdzv-conf)"
        return machines_failed(plan, f"only {present} of the {plural(needed, 'node')} needed can run {waited}")
    return waiting(crowd, f"waiting up to {s.timing.join_timeout_s:g} s for nodes: {present} of {needed} have arrived")


def _agree(crowd: Crowd, chosen: list[Member], ready: list[Member]) -> Plan | WritePlan | None:
    s, plan = crowd.s, crowd.plan
    if plan.settlement and plan.settlement.persist:
        if any(each.listing and each.listing.settled < plan.settlement.number for each in ready):
            return waiting(crowd, "waiting for the snapshots in memory to be saved")
    elif _strands_snapshots(crowd, chosen, ready) and not plan.settlement:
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
        return _leave_out_stale(crowd, found.stale)
    if found.lagging and not s.clock.held(("lagging", found.newest), s.timing.lagging_mount_s):
        assert found.newest
        return waiting(crowd, f"waiting for {some_of(each.node for each in found.lagging)} to see {found.newest.name}")
    keep = found.agreed.name if found.agreed else None
    order = plan.settlement
    if order and any(each.listing and not each.listing.error and each.listing.settled < order.number for each in ready):
        # No rank may start while a node may still be moving files.
        return waiting(crowd, "waiting for torn checkpoints to be set aside")
    number = order.number + 1 if order else 1
    if not found.untidy or (number > MAX_SETTLEMENTS and not plan.shape.checkpoints):
        return _start(crowd, chosen, found)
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


def _strands_snapshots(crowd: Crowd, chosen: list[Member], ready: list[Member]) -> bool:
    """Other seats can resume only from disk. A node that leaves has written its part, unless it was lost."""
    cause = crowd.plan.cause
    moved = {seat.member: seat for seat in seats_of(chosen)} != crowd.roster
    return moved and _has_snapshots(ready) and not (cause and cause.kind == "node_lost")


def _leave_out_stale(crowd: Crowd, stale: dict[str, str]) -> Plan | None:
    s, plan = crowd.s, crowd.plan
    nodes = {each.id: each.node for each in crowd.staying}
    overdue = [
        Departure(member=id_, node=nodes[id_], kind="node_unfit", reason=line(why), exit_code=EXIT_MACHINES_FAILED)
        for id_, why in stale.items()
        if s.clock.held(("stale", id_), s.timing.stale_mount_s)
    ]
    if not overdue:
        id_, why = next(iter(stale.items()))
        return waiting(crowd, f"waiting up to {s.timing.stale_mount_s:g} s for the file system of {nodes[id_]}: {why}")
    plan = depart(plan, overdue)
    if usable_count(len(crowd.staying) - len(overdue), plan.shape):
        return plan
    return machines_failed(plan, "too few nodes see the checkpoints; --checkpoint-dir must be shared by all")


def _is_beyond(checkpoint: Checkpoint | None, step: int) -> bool:
    return checkpoint is not None and checkpoint.order > (step,)


def _start(crowd: Crowd, chosen: list[Member], found: agreement.Comparison | None = None) -> WritePlan:
    s, plan, found = crowd.s, crowd.plan, found or agreement.Comparison()
    checkpoint = found.agreed
    seats, used = seats_of(chosen), {each.id for each in chosen}
    unchanged = {seat.member: seat for seat in seats} == crowd.roster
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
        blame=replace(plan.blame, benched=tuple(each for each in plan.blame.benched if each.member not in used)),
        lost=tuple(node for node in plan.lost if all(each.node != node for each in chosen)),
        settlement=None,
        waiting="",
        note="" if found.news in plan.note else detail(found.news),
    )
    return WritePlan(s.view.version, running, None if unchanged else seats)
