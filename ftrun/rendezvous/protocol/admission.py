"""Creating a job under a rendezvous id, and letting new agents into it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ftrun.errors import EXIT_USAGE
from ftrun.rendezvous.protocol import plans
from ftrun.rendezvous.protocol.actions import Idle, PlanAction, Wait, WritePlan
from ftrun.rendezvous.protocol.inputs import DecisionInput
from ftrun.rendezvous.protocol.records import MAX_LISTED, Cause, Departure, JobConfig, Member, Plan, Seat, line
from ftrun.rendezvous.protocol.states import advance
from ftrun.rendezvous.protocol.timers import Timer
from ftrun.words import some_of


def found_job(known: DecisionInput, members: Mapping[str, Member]) -> PlanAction:
    """Found a new job, or say what must happen first.

    The leader calls this when the store holds no plan, a plan that is over, or a plan that no live member belongs to.
    """
    me, plan, last = known.me, known.view.plan, known.view.remembered
    if last and plan is None:
        return _restore(known, last, members)
    if last and plan and plan.job != last.job:
        return Idle("the store holds another job than ours")
    wait = _await_earlier_job(known, plan, members) if plan else _await_earlier_agents(known, members)
    founded = Plan(job=f"{me.id}.{known.view.version}", config=me.config, scripts=((me.role, me.script),))
    return wait or known.write(founded, "no job is alive here")


def _await_earlier_agents(known: DecisionInput, members: Mapping[str, Member]) -> Wait | None:
    """Wait, up to the join timeout, while agents that had seats in a job whose plan is gone are still alive."""
    has_earlier = any(member.job and member.seat for member in members.values())
    if has_earlier and not known.timers.expired(Timer.EARLIER_AGENTS, known.timing.join_timeout_s):
        return Wait("waiting for the agents of an earlier job under this id to end; or use another --rdzv-id")
    return None


def _await_earlier_job(known: DecisionInput, plan: Plan, members: Mapping[str, Member]) -> Idle | Wait | None:
    """The reason not to replace the plan in the store yet, or None if it may be replaced."""
    if plan.over:
        has_ranks = any(it.job == plan.job and it.stage in ("working", "clearing") for it in members.values())
        return Wait("waiting for the ranks of the last job under this id to end") if has_ranks else None
    # This agent belongs to the job or is about to join it, and its member record does not show that yet.
    if plan.job == known.me.job or (plan.generation < 0 and plan.has_let_in(known.me)):
        return Idle("our own joining is on its way")
    if plan.generation < 0:
        return None
    if known.view.roster is None:
        return Idle("the seats have not been read yet")
    wait = await_old_world(known, plan, known.view.roster)
    return wait and Wait(f"{wait.reason}; use another --rdzv-id to start at once")


def await_old_world(known: DecisionInput, plan: Plan, roster: Mapping[str, Seat]) -> Wait | None:
    """Wait for word from a world whose nodes are all gone from the store. Returns None once the wait is over.

    Those nodes may only be cut off, and still be training. The wait ends at the join timeout, or as soon as one of them
    is known to be dead.
    """
    timeout_s = known.timing.join_timeout_s
    is_dead = known.observed.known_dead & roster.keys() or _has_been_replaced(roster, known.view.members or {})
    if is_dead or known.timers.expired(Timer.OLD_WORLD, timeout_s, plan.job):
        return None
    nodes = some_of(seat.node for seat in roster.values())
    return Wait(f"waiting up to {timeout_s:g} s for word from {nodes}, which may still be training")


def _has_been_replaced(roster: Mapping[str, Seat], members: Mapping[str, Member]) -> bool:
    """Whether a seated member has lost its lease, and a new pod has come back under its node's name."""
    lapsed = {seat.node: seat.member for seat in roster.values() if seat.member not in members}
    return any(it.node in lapsed and it.is_in_another_pod_than(lapsed[it.node]) for it in members.values())


def _restore(known: DecisionInput, last: Plan, members: Mapping[str, Member]) -> PlanAction:
    """The store has lost its data. Write the plan back if most of the world vouches that the job is not over."""
    ours = [member for member in members.values() if member.job == last.job]
    if any(member.generation > last.generation for member in ours):
        return Idle("we missed a plan, so ours would take the job backwards")
    seats = tuple(member.seat for member in ours if member.seat and member.generation == last.generation)
    plan = replace(last, roster=f"{last.roster[-254:]}+" if seats else "")
    if len(seats) < last.nodes:
        if not known.timers.expired(Timer.WITNESSES, known.timing.node_timeout_s) or 2 * len(seats) <= last.nodes:
            return Idle("too few nodes have come back to vouch for the job")
        if last.phase == "running":
            cause = Cause(kind="node_lost", summary="the store lost its data, and some nodes did not come back to it")
            plan = advance(replace(plan, cause=cause), "interrupt")
    return known.write(plan, "the store has lost its data", seats or None)


def admit(known: DecisionInput, plan: Plan, members: Mapping[str, Member]) -> WritePlan | None:
    """Refuse those who disagree with the job, and answer the knock of the others."""
    # A leader from outside may be looking at the members of a killed job, whose leases run out one by one.
    is_outsider = known.me.job != plan.job
    if is_outsider and not known.timers.expired(Timer.DEAD_LEASES, known.timing.node_timeout_s, plan.job):
        return None
    newcomers = [member for member in members.values() if not member.job and not plan.departure_of(member.id)]
    refused = [
        Departure(member=member.id, node=member.node, kind="setup", reason=line(reason), exit_code=EXIT_USAGE)
        for member in newcomers
        if (reason := _as_a_stranger(member, plan, members) or _disagreement(member.config, plan.config))
    ]
    if refused:
        return known.write(plans.with_departures(plan, refused), "a newcomer has other options than the job")
    if unlisted := next((member for member in newcomers if not plan.has_let_in(member)), None):
        scripts = (*plan.scripts, (unlisted.role, unlisted.script))[-MAX_LISTED:]
        return known.write(replace(plan, scripts=scripts), "a newcomer has a role of its own")
    if any(member.knock == known.view.version for member in newcomers):
        return known.write(replace(plan, admissions=plan.admissions + 1), "a newcomer has knocked")
    return None


def _as_a_stranger(newcomer: Member, plan: Plan, members: Mapping[str, Member]) -> str:
    """Why the newcomer seems to belong to another job, or "" if it does not."""
    advice = "give each job an --rdzv-id of its own"
    if newcomer.config.user != plan.config.user:
        return f"the job under this id belongs to {plan.config.user}, not to {newcomer.config.user}; {advice}"
    # The members' own records count too, as `ftctl restart` may have taken up an edit of the script.
    ours = {*plan.scripts, *((it.role, it.script) for it in members.values() if it.job == plan.job)}
    scripts = sorted(script for role, script in ours if role == newcomer.role)
    if plan.config.has_default_id and scripts and newcomer.script not in scripts:
        problem = f"it runs {newcomer.script}, and the job under the default id runs {scripts[0]}"
        return f"{problem}; {advice}, or if both scripts belong to one job, give each a --role"
    return ""


def _disagreement(own: JobConfig, job: JobConfig) -> str:
    """A message that names the options in which a newcomer differs from the job, or "" if there are none."""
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
        "--autosave" if config.autosave else "no --autosave",
        "--restart-on-nan" if config.restart_on_nan else "no --restart-on-nan",
        "--node-check" if config.node_check else "no --node-check",
        "a static rendezvous" if config.static else "a dynamic rendezvous",
    )
