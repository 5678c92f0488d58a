"""Telling a bad node from a bad script, by moving the failing ranks and seeing whether the fault follows."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import MAX_LISTED, SCRIPT_FAULTS, Benched, Blame, Cause, Member, Plan, line
from ftrun.rendezvous.protocol.seating import usable_count


def assign(plan: Plan, cause: Cause, progressed: bool, usable: Sequence[Member]) -> tuple[Blame, str]:
    """Return the plan's new `Blame` after this cause, and any news for the user.

    A node on which two failures in a row began, with no progress in between, is benched if the job can do without it.
    If the same rank then fails on another node, the script is at fault and the benched node is cleared.
    """
    blame = Blame(benched=plan.blame.benched) if progressed else plan.blame
    if cause.kind not in SCRIPT_FAULTS or blame.script_at_fault:
        return blame, ""
    if cause.secondary or cause.undecodable or not cause.member:
        return replace(blame, suspect=""), ""
    if blame.benched and blame.moved_rank is not None and cause.rank == blame.moved_rank:
        cleared = blame.benched[-1].node
        news = f"the fault followed rank {cause.rank} to {cause.node}, so it is the script's; {cleared} is cleared"
        return Blame(benched=blame.benched[:-1], script_at_fault=True), news
    others = sum(member.id != cause.member for member in usable)
    if blame.suspect != cause.member or not usable_count(others, plan.config):
        return replace(blame, suspect=cause.member), ""
    reason = line(f"first cause twice running: {cause.summary}")
    benched = (*blame.benched, Benched(member=cause.member, node=cause.node, reason=reason))[-MAX_LISTED:]
    news = f"leaving {cause.node} out: the last two failures began there, with no progress in between"
    return Blame(benched=benched, moved_rank=cause.rank), news
