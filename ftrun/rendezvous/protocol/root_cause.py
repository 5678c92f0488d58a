"""Which of a generation's failures the others followed from.

When one rank dies, its peers fail too, and often say so first. A failure that reads like a lost connection is
`secondary`. While the ranks are being ended, `outranks` lets a better cause replace such a one, first on the node and
then in the plan. Once they are all gone, `find` looks at every node's evidence and has the last word.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol import hangs
from ftrun.rendezvous.protocol.causes import departure_cause, lost_cause
from ftrun.rendezvous.protocol.records import REQUESTED, Cause, Member, Seat, detail


def outranks(new: Cause, old: Cause) -> bool:
    """Whether `new` should replace `old` as the cause. Among equals the first stays, so no clocks are compared."""
    return old.secondary and not new.secondary


def on_one_node(earlier: Cause | None, new: Cause) -> Cause:
    """The cause that a node keeps when another of its ranks fails. It counts the ranks that only followed."""
    if earlier is None:
        return new
    if outranks(new, earlier):
        return replace(new, followers=earlier.followers + 1)
    return replace(earlier, followers=earlier.followers + new.secondary)


def find(opening: Cause, members: Sequence[Member], lost: Sequence[Seat]) -> Cause:
    """The cause to blame, with the answer to "why this one?" in its `why`.

    `opening` is the cause that stopped the world, and `members` are the last records of the generation's nodes.
    """
    failures = sorted((member.failure for member in members if member.failure), key=lambda failure: failure.at)
    cause, why = _from_reports(opening, failures, members, lost)
    followers = sum(failure.followers + failure.secondary for failure in failures) - cause.secondary
    cause = replace(cause, followers=max(followers, 0), at=cause.at or opening.at)

    # The rank that is really at fault may have reported nothing. Then what the others stood waiting for tells.
    standstill = hangs.Standstill(members)
    if cause.secondary and (leaver := hangs.blame_leaver(cause, standstill)):
        cause, why = leaver, "every failure was a lost connection, and this rank had left or was leaving"
    elif cause.kind in ("hang", "timeout"):
        explained = hangs.blame_absentee(cause, standstill)
        if explained.summary != cause.summary:
            why = "the ranks that timed out or stood still were waiting for this one"
        cause = explained
    return replace(cause, why=why)


def _from_reports(
    opening: Cause, failures: Sequence[Cause], members: Sequence[Member], lost: Sequence[Seat]
) -> tuple[Cause, str]:
    """The best cause among the reported failures, departures and lost nodes, and why it was chosen."""
    in_full = next((it for it in failures if (it.member, it.rank) == (opening.member, opening.rank)), None)
    cause = in_full or opening  # the member's copy has the traceback
    may_be_an_effect = cause.secondary or cause.kind == "timeout"

    # A signal or a broken GPU kills ranks before its agent has said so.
    departures = (member.departure for member in members if member.departure)
    if departure := next((it for it in departures if may_be_an_effect or it.member == cause.member), None):
        evidence = f"{cause.summary}\n{cause.detail}" if in_full and departure.kind == "node_unfit" else ""
        return replace(departure_cause(departure), detail=detail(evidence.strip())), "its node was leaving the job"
    if better := next((failure for failure in failures if outranks(failure, cause)), None):
        return better, "the first failure to be reported was a lost connection, and this is the earliest that was not"
    if may_be_an_effect and lost:
        return lost_cause(lost), "ranks timed out or lost their connections, and this node fell silent"
    if cause.kind == "hang":
        return cause, "the nodes' reports of where their ranks stood showed it"
    if cause.kind in REQUESTED:
        return cause, "it was asked for"
    return cause, "it was the first to reach the plan, and nothing shows it to be the effect of another"
