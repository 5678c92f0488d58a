"""How a job comes to be under an id, and who is let into it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ftrun.errors import EXIT_USAGE
from ftrun.rendezvous.crowd import depart
from ftrun.rendezvous.records import Cause, Departure, Member, Plan, Seat, Shape, line
from ftrun.rendezvous.situation import Situation, Wait, WritePlan
from ftrun.words import some_of


def found(s: Situation, members: Mapping[str, Member]) -> WritePlan | Wait | None:
    """No live member belongs to the plan in the store, if there is one at all."""
    me, plan, last = s.me, s.view.plan, s.view.remembered
    if last and (plan is None or plan.job != last.job):
        return _restore(s, last, members) if plan is None else None
    if plan is None and any(each.job and each.seat for each in members.values()):
        if not s.clock.held("orphans", s.timing.join_timeout_s):
            return Wait("waiting for the agents of an earlier job under this id to end; or use another --rdzv-id")
    elif plan and plan.over:
        if any(each.job == plan.job and each.stage in ("working", "clearing") for each in members.values()):
            return Wait("waiting for the ranks of the last job under this id to end")
    elif plan:
        if plan.job == me.job or (plan.generation < 0 and plan.shape == me.shape):
            return None  # our own joining is on its way
        if plan.generation >= 0:
            if s.view.roster is None:
                return None
            if wait := await_old_world(s, plan, s.view.roster):
                return Wait(f"{wait.reason}; use another --rdzv-id to start at once")
    return WritePlan(s.view.version, Plan(job=f"{me.id}.{s.view.version}", shape=me.shape))


def await_old_world(s: Situation, plan: Plan, roster: Mapping[str, Seat]) -> Wait | None:
    """A world that is wholly cut off from the store may still be training, unless a part of it is known to be dead."""
    if s.senses.known_dead & roster.keys() or s.clock.held(("old world", plan.job), s.timing.join_timeout_s):
        return None
    nodes = some_of(seat.node for seat in roster.values())
    return Wait(f"waiting up to {s.timing.join_timeout_s:g} s for word from {nodes}, which may still be training")


def _restore(s: Situation, last: Plan, members: Mapping[str, Member]) -> WritePlan | None:
    """The store has lost its data. Write the plan back if most of the world vouches that the job is not over."""
    ours = [each for each in members.values() if each.job == last.job]
    if any(each.generation > last.generation for each in ours):
        return None  # we missed a plan, so ours would take the job backwards
    seats = tuple(each.seat for each in ours if each.seat and each.generation == last.generation)
    if len(seats) < last.nodes and (
        not s.clock.held("restore", s.timing.node_timeout_s) or 2 * len(seats) <= last.nodes
    ):
        return None
    plan = replace(last, roster=f"{last.roster[-254:]}+" if seats else "")
    if len(seats) < last.nodes and last.phase == "running":
        cause = Cause(kind="node_lost", summary="the store lost its data, and some nodes did not come back to it")
        plan = replace(plan, phase="stopping", cause=cause)
    return WritePlan(s.view.version, plan, seats or None)


def admit(s: Situation, plan: Plan, members: Mapping[str, Member]) -> Plan | None:
    """Refuse those who disagree with the job, and answer the knock of the others."""
    # A leader from outside may be looking at the members of a killed job, whose leases run out one by one.
    if s.me.job != plan.job and not s.clock.held(("outsider", plan.job), s.timing.node_timeout_s):
        return None
    newcomers = [each for each in members.values() if not each.job and not plan.departure_of(each.id)]
    refused = [
        Departure(member=each.id, node=each.node, kind="setup", reason=line(reason), exit_code=EXIT_USAGE)
        for each in newcomers
        if (reason := _disagreement(each.shape, plan.shape))
    ]
    if refused:
        return depart(plan, refused)
    if any(each.knock == s.view.version for each in newcomers):
        return replace(plan, admissions=plan.admissions + 1)
    return None


def _disagreement(own: Shape, job: Shape) -> str:
    differences = [
        f"{mine} where the job has {its}" for mine, its in zip(_options(own), _options(job), strict=True) if mine != its
    ]
    if not differences:
        return ""
    return f"it was started with {', and '.join(differences)}; give every node the same options"


def _options(shape: Shape) -> tuple[str, ...]:
    def option(name: str, value: int | None) -> str:
        return f"no {name}" if value is None else f"{name}={value}"

    span = f"{shape.min_nodes}" if shape.min_nodes == shape.max_nodes else f"{shape.min_nodes}:{shape.max_nodes}"
    return (
        f"--nnodes={span}",
        option("--node-multiple", shape.node_multiple),
        option("--max-restarts", shape.max_restarts),
        option("--max-restarts-without-progress", shape.max_restarts_without_progress),
        "--checkpoint-dir" if shape.checkpoints else "no --checkpoint-dir",
        "a static rendezvous" if shape.static else "a dynamic rendezvous",
    )
