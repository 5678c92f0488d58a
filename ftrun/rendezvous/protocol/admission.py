"""How a job comes to be under an id, and who is let into it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ftrun.errors import EXIT_USAGE
from ftrun.rendezvous.protocol.cluster import depart
from ftrun.rendezvous.protocol.inputs import DecisionInput, Wait, WritePlan
from ftrun.rendezvous.protocol.records import Cause, Departure, JobConfig, Member, Plan, Seat, line
from ftrun.words import some_of


def found(s: DecisionInput, members: Mapping[str, Member]) -> WritePlan | Wait | None:
    """No live member belongs to the plan in the store, if there is one at all."""
    me, plan, last = s.me, s.view.plan, s.view.remembered
    if last and (plan is None or plan.job != last.job):
        return _restore(s, last, members) if plan is None else None
    if plan is None and any(member.job and member.seat for member in members.values()):
        if not s.clock.held("orphans", s.timing.join_timeout_s):
            return Wait("waiting for the agents of an earlier job under this id to end; or use another --rdzv-id")
    elif plan and plan.over:
        if any(member.job == plan.job and member.stage in ("working", "clearing") for member in members.values()):
            return Wait("waiting for the ranks of the last job under this id to end")
    elif plan:
        if plan.job == me.job or (plan.generation < 0 and plan.config == me.config):
            return None  # our own joining is on its way
        if plan.generation >= 0:
            if s.view.roster is None:
                return None
            if wait := await_old_world(s, plan, s.view.roster):
                return Wait(f"{wait.reason}; use another --rdzv-id to start at once")
    return WritePlan(s.view.version, Plan(job=f"{me.id}.{s.view.version}", config=me.config))


def await_old_world(s: DecisionInput, plan: Plan, roster: Mapping[str, Seat]) -> Wait | None:
    """A world that is wholly cut off from the store may still be training, unless a part of it is known to be dead."""
    if s.observations.known_dead & roster.keys() or s.clock.held(("old world", plan.job), s.timing.join_timeout_s):
        return None
    nodes = some_of(seat.node for seat in roster.values())
    return Wait(f"waiting up to {s.timing.join_timeout_s:g} s for word from {nodes}, which may still be training")


def _restore(s: DecisionInput, last: Plan, members: Mapping[str, Member]) -> WritePlan | None:
    """The store has lost its data. Write the plan back if most of the world vouches that the job is not over."""
    ours = [member for member in members.values() if member.job == last.job]
    if any(member.generation > last.generation for member in ours):
        return None  # we missed a plan, so ours would take the job backwards
    seats = tuple(member.seat for member in ours if member.seat and member.generation == last.generation)
    if len(seats) < last.nodes and (
        not s.clock.held("restore", s.timing.node_timeout_s) or 2 * len(seats) <= last.nodes
    ):
        return None
    plan = replace(last, roster=f"{last.roster[-254:]}+" if seats else "")
    if len(seats) < last.nodes and last.phase == "running":
        cause = Cause(kind="node_lost", summary="the store lost its data, and some nodes did not come back to it")
        plan = replace(plan, phase="stopping", cause=cause)
    return WritePlan(s.view.version, plan, seats or None)


def admit(s: DecisionInput, plan: Plan, members: Mapping[str, Member]) -> Plan | None:
    """Refuse those who disagree with the job, and answer the knock of the others."""
    # A leader from outside may be looking at the members of a killed job, whose leases run out one by one.
    if s.me.job != plan.job and not s.clock.held(("outsider", plan.job), s.timing.node_timeout_s):
        return None
    newcomers = [member for member in members.values() if not member.job and not plan.departure_of(member.id)]
    refused = [
        Departure(member=member.id, node=member.node, kind="setup", reason=line(reason), exit_code=EXIT_USAGE)
        for member in newcomers
        if (reason := _disagreement(member.config, plan.config))
    ]
    if refused:
        return depart(plan, refused)
    if any(member.knock == s.view.version for member in newcomers):
        return replace(plan, admissions=plan.admissions + 1)
    return None


def _disagreement(own: JobConfig, job: JobConfig) -> str:
    differences = [
        f"{mine} where the job has {its}" for mine, its in zip(_options(own), _options(job), strict=True) if mine != its
    ]
    if not differences:
        return ""
    return f"it was started with {', and '.join(differences)}; give every node the same options"


def _options(config: JobConfig) -> tuple[str, ...]:
    def option(name: str, value: int | None) -> str:
        return f"no {name}" if value is None else f"{name}={value}"

    span = f"{config.min_nodes}" if config.min_nodes == config.max_nodes else f"{config.min_nodes}:{config.max_nodes}"
    return (
        f"--nnodes={span}",
        option("--node-multiple", config.node_multiple),
        option("--max-restarts", config.max_restarts),
        option("--max-restarts-without-progress", config.max_restarts_without_progress),
        "--checkpoint-dir" if config.checkpoints else "no --checkpoint-dir",
        "a static rendezvous" if config.static else "a dynamic rendezvous",
    )
