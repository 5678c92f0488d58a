"""When to restart and when to give up."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_TRAINING_FAILED
from ftrun.rendezvous.protocol import divergence
from ftrun.rendezvous.protocol.agreement import common_snapshot
from ftrun.rendezvous.protocol.records import SCRIPT_FAULTS, Budget, Cause, Checkpoint, Listing, Member, Plan
from ftrun.words import plural

# The progress of a generation: none, a later checkpoint or snapshot, or a save whose name does not show it to be later.
Gain = Literal["none", "newer", "overwritten"]

MAX_MACHINE_RESTARTS = 10  # in a row, with no progress and no calm stretch between them
CALM_S = 1800.0
START_UP_S = 600.0  # an import that fails later is likelier a stale mount than a mistake
MAX_OVERWRITE_RESTARTS_PER_HOUR = 6  # a rewritten file may hold the same step, so it cannot earn restarts forever
DECODE_FAILURES_TO_GO_BACK = 2
LONGEST_PAUSE_S = 300.0
HARMLESS_CHURN = 2
CHURN_DELAY_S = 30.0


@dataclass(frozen=True)
class Ruling:
    """The policy's answer after a generation has ended: the new budget, and the reason if the job is to give up."""

    budget: Budget
    give_up: str = ""  # the reason
    exit_code: int = EXIT_TRAINING_FAILED


def progress_of(plan: Plan, members: Sequence[Member]) -> Gain:
    """What the generation that has just ended has gained. Progress resets the count of restarts.

    A save that the failure itself set off does not count, or a crash loop that saves on SIGTERM would never end.
    """
    budget = plan.budget
    listings = [member.listing for member in members if member.listing]
    late = {checkpoint for listing in listings for checkpoint in listing.whole[: listing.late]}
    timely = [found for listing in listings for found in _timely(listing, late) if found[0] != plan.checkpoint]
    if budget.has_trained and not any(member.has_stepped for member in members):
        timely = []  # this script shows its steps, and has made none
    if budget.best and budget.best.step is not None:  # saving the same step again, under whatever name, gains nothing
        timely = [(it, is_ours) for it, is_ours in timely if it.step != budget.best.step]
    # A script that restores its weights but not its counters trains the same stretch again, while our count goes up.
    stuck_at = budget.best.mark if budget.best else None
    newer = [it for it, is_ours in timely if it.order and _surpasses(it, is_ours, budget)]
    newer = [it for it in newer if it.mark is None or it.mark != stuck_at]
    # A higher number proves progress. If that number is only a date, the ranks must also have been seen to step.
    if (newer and any(member.has_stepped for member in members)) or any(not is_date(it.order) for it in newer):
        return "newer"
    snapshot = common_snapshot(members) if len(members) == plan.nodes else None
    if snapshot is not None and snapshot > _best_step(budget) and not any(member.late_snapshot for member in members):
        return "newer"
    best = budget.best
    # A save whose name has no number may hold new work or the same step again, so it earns only a few restarts an hour.
    # It earns none if this job's best checkpoint is a numbered one.
    has_numbered_best = best is not None and budget.best_is_ours and not best.stamp
    has_overwritten = any(it.stamp and (best is None or it.order >= best.order) for it, _ in timely)
    if newer or (has_overwritten and not has_numbered_best):
        credit = _drained_credit(budget, members)
        return "overwritten" if credit + 1 <= MAX_OVERWRITE_RESTARTS_PER_HOUR else "none"
    return "none"


def is_date(order: Sequence[int]) -> bool:
    """Whether the numbers in a checkpoint's name look like a date.

    Such a name is new at every save, so it shows progress no better than a name that is overwritten.
    """
    return bool(order) and (order[0] >= 20_000_101 or (2000 <= order[0] < 2200 and len(order) >= 3))


def _timely(listing: Listing, late: Collection[Checkpoint]) -> list[tuple[Checkpoint, bool]]:
    """This node's newest checkpoints from before the failure, each with whether this job wrote it."""
    in_time = [it for it in listing.whole if it not in late and it.series == listing.whole[0].series]
    there = [(it, it in listing.whole[: listing.ours]) for it in in_time[:1]]
    return there + ([(listing.saved, True)] if listing.saved else [])


def charge(plan: Plan, cause: Cause, progress: Gain, members: Sequence[Member]) -> Ruling:
    """Charge the end of a generation to the budget, and rule on whether the job goes on.

    The script's failures and the comings and goings of nodes are counted apart. A restart or a drain is free.
    """
    budget = _remember(plan, progress, members)
    if cause.kind in SCRIPT_FAULTS:
        if progress == "none" and _cannot_start(plan, cause, members):
            return Ruling(budget, "not restarting: the script cannot start, and would fail the same way again")
        has_got_going = budget.has_trained or budget.best_is_ours or budget.best_snapshot is not None
        has_stepped = progress != "none" or any(member.has_stepped for member in members)
        if has_got_going and plan.generation > 0 and not has_stepped:
            budget = replace(budget, false_starts=budget.false_starts + 1)
        ruling = _charge_script(plan, cause, divergence.remember(plan, cause, budget))
        again = divergence.repetition(plan, cause) if ruling.give_up else ""
        return dataclasses.replace(
            ruling, give_up=divergence.reason_to_stop(plan, cause) or "\n".join(filter(None, [again, ruling.give_up]))
        )
    if cause.kind in ("restart", "drain"):
        return Ruling(budget)
    if budget.machine_restarts >= MAX_MACHINE_RESTARTS:
        reason = f"giving up: nodes came or went {MAX_MACHINE_RESTARTS + 1} times with no progress in between"
        return Ruling(budget, reason, EXIT_MACHINES_FAILED)
    churn = budget.churn + (cause.kind != "grow")
    return Ruling(replace(budget, machine_restarts=budget.machine_restarts + 1, churn=churn))


def _cannot_start(plan: Plan, cause: Cause, members: Sequence[Member]) -> bool:
    """Whether the job's very first start failed in a way that no retry can mend, such as a usage error."""
    has_begun = plan.generation > 0 or _ran_s(members) >= START_UP_S or any(it.has_stepped for it in members)
    fails_everywhere = not cause.failed_import or all(member.failed_imports >= member.nproc for member in members)
    return cause.permanent and fails_everywhere and not has_begun and plan.config.max_restarts is None


def pause_s(before: Budget, after: Budget, first_s: float) -> float:
    """How long to wait before the next generation. The pause triples with each false start in a row.

    A script that has trained, and now dies before its first step, is likely to be hit by an outage that will pass.
    """
    if after.false_starts <= before.false_starts:
        return 0.0
    return min(first_s * 3.0 ** min(before.false_starts, 20), max(first_s, LONGEST_PAUSE_S))


def _remember(plan: Plan, progress: Gain, members: Sequence[Member]) -> Budget:
    """Return the budget with what this generation has achieved. Progress resets the counters."""
    budget = plan.budget
    for member in members:
        if member.listing and member.listing.whole:
            budget = _with_best(budget, member.listing.whole[0], member.listing.ours > 0)
        if member.listing and member.listing.saved and not member.listing.ours:
            budget = _with_best(budget, member.listing.saved, is_ours=True)
    steps = [step for member in members for step in member.snapshots]
    budget = replace(
        budget,
        best_snapshot=max([_best_step(budget), *steps]) if steps else budget.best_snapshot,
        overwrite_credit=_drained_credit(budget, members) + (progress == "overwritten"),
        longest_pause_s=max([budget.longest_pause_s, *(member.longest_pause_s for member in members)]),
    )
    if any(member.has_stepped for member in members):
        budget = replace(budget, has_trained=True, false_starts=0)
    if _ran_s(members) >= CALM_S:
        budget = replace(budget, machine_restarts=0, churn=0)
    if progress != "none":
        budget = replace(
            budget, without_progress=0, false_starts=0, machine_restarts=0, decode_failures=0, went_back=False
        )
    return budget


def _charge_script(plan: Plan, cause: Cause, budget: Budget) -> Ruling:
    """Spend one restart on a failure of the script, or give up if a limit has been reached."""
    config = plan.config
    if config.max_restarts is not None and budget.restarts >= config.max_restarts:
        return Ruling(
            budget, f"giving up after {plural(budget.restarts, 'restart')} (--max-restarts={config.max_restarts})"
        )
    limit = config.max_restarts_without_progress
    if limit is not None and budget.without_progress >= limit:
        return Ruling(budget, _no_progress_reason(plan, cause, budget, limit))
    budget = replace(budget, restarts=budget.restarts + 1, without_progress=budget.without_progress + 1)
    if cause.undecodable and plan.checkpoint and not budget.went_back:
        budget = replace(budget, decode_failures=budget.decode_failures + 1)
        if budget.decode_failures >= DECODE_FAILURES_TO_GO_BACK:
            budget = replace(budget, rejected=plan.checkpoint, went_back=True)
    return Ruling(budget)


def _no_progress_reason(plan: Plan, cause: Cause, budget: Budget, limit: int) -> str:
    restarts = plural(limit, "restart")
    if cause.out_of_space:
        return f"giving up after {restarts}, as there is no room to save; make some, and run the same command again"
    if not plan.follows_saves and divergence.repetition(plan, cause):
        return f"giving up after {restarts}"
    if not plan.follows_saves:
        return f"giving up after {restarts}; no save was seen, so if the script makes any, give its --checkpoint-dir"
    if budget.overwrite_credit + 1 > MAX_OVERWRITE_RESTARTS_PER_HOUR:
        cap = f"{MAX_OVERWRITE_RESTARTS_PER_HOUR} restarts an hour"
        return f"giving up: overwriting one checkpoint earns only {cap}; put the step in its name to earn more"
    beyond = f"beyond {budget.best.name}" if budget.best else "saved"
    return f"giving up after {restarts} in a row with no checkpoint {beyond}"


def restarts_left(plan: Plan, saved: str | None = None) -> int | None:
    """How many more restarts the script gets if it makes no more progress, or None if there is no limit.

    `saved` is the newest checkpoint that has been seen since the generation began.
    """
    config, budget = plan.config, plan.budget
    if plan.phase == "running" and saved and saved != (plan.checkpoint and plan.checkpoint.name):
        budget = replace(budget, without_progress=0)  # the plan learns of it only when the generation ends
    limits = (config.max_restarts, budget.restarts), (config.max_restarts_without_progress, budget.without_progress)
    return min((max(0, limit - spent) for limit, spent in limits if limit is not None), default=None)


def resumed(budget: Budget, checkpoint: Checkpoint | None, is_ours: bool = False) -> Budget:
    """The budget of a generation that starts from `checkpoint`."""
    return replace(_with_best(budget, checkpoint, is_ours) if checkpoint else budget, rejected=None)


def growth_delay_s(budget: Budget, debounce_s: float) -> float:
    """How long a newcomer must stay before the job restarts for it. This grows where nodes keep coming and going."""
    excess = min(budget.churn - HARMLESS_CHURN, 10)
    return debounce_s if excess <= 0 else min(CHURN_DELAY_S * 2.0 ** (excess - 1), CALM_S)


def sees_checkpoints(member: Member, budget: Budget) -> bool:
    """Whether this member's view of the checkpoint folder is good enough for the job to grow onto it."""
    listing = member.listing
    if listing is None or not member.config.checkpoints:
        return True
    return not listing.error and bool(listing.whole or listing.emptied or not budget.best or budget.best.is_remote)


def _with_best(budget: Budget, checkpoint: Checkpoint, is_ours: bool) -> Budget:
    has_same_order = budget.best and budget.best.order == checkpoint.order
    if has_same_order or _surpasses(checkpoint, is_ours, budget):
        return replace(budget, best=checkpoint, best_is_ours=is_ours or budget.best_is_ours)
    return budget


def _surpasses(checkpoint: Checkpoint, is_ours: bool, budget: Budget) -> bool:
    """Whether this checkpoint is further on than the budget's best.

    Numbers compare only within a series, so a new series, such as the second stage of a training, starts afresh. So do
    this job's own saves, when the best so far was there before the job.
    """
    best = budget.best
    if best is None or (is_ours and not budget.best_is_ours and checkpoint.order != best.order):
        return True
    if checkpoint.series != best.series:
        return bool(checkpoint.order) and (is_ours or not best.is_remote)
    return checkpoint.order > best.order


def _best_step(budget: Budget) -> int:
    return -1 if budget.best_snapshot is None else budget.best_snapshot


def _ran_s(members: Sequence[Member]) -> float:
    return max((member.ran_s for member in members), default=0.0)


def _drained_credit(budget: Budget, members: Sequence[Member]) -> float:
    """The budget's `overwrite_credit`, less what has drained away while the last generation ran."""
    return max(0.0, budget.overwrite_credit - _ran_s(members) / 3600 * MAX_OVERWRITE_RESTARTS_PER_HOUR)
