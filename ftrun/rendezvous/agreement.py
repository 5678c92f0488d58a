"""Finding the one checkpoint that every node of the next generation sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ftrun.rendezvous.records import Budget, Checkpoint, Listing, Member
from ftrun.words import some_of


@dataclass(frozen=True)
class Comparison:
    newest: Checkpoint | None = None
    agreed: Checkpoint | None = None  # if the lagging nodes never catch up
    lagging: Sequence[Member] = ()  # they lack the newest only
    stale: dict[str, str] = field(default_factory=dict)  # why each of these members' view is not to be believed
    only_torn: str = ""
    untidy: str = ""  # something that must be set aside first
    news: str = ""


def compare(chosen: Sequence[Member], witnesses: Sequence[Member], budget: Budget) -> Comparison:
    """Spares count as witnesses of what exists, but only the chosen must see it."""
    listings = {each.id: each.listing or Listing(error="it has not looked") for each in witnesses}
    known = _newest_first([listings[each.id] for each in chosen], list(listings.values()))
    news, newest = "", known[0] if known else None
    if len(known) > 1 and known[0] == budget.rejected:
        news = f"WARNING: {known[0].name} looks whole but twice could not be decoded; going back to {known[1].name}"
        known = known[1:2]  # by one at most
    stale = {each.id: f"cannot look: {listings[each.id].error}" for each in chosen if listings[each.id].error}
    torn = next((listings[each.id].torn for each in chosen if listings[each.id].torn), "")
    if not known:
        existed = budget.best or any(listings[each.id].had_whole for each in chosen)
        if existed and torn and not stale:
            return Comparison(only_torn=torn)
        if budget.best:
            stale = {each.id: f"it sees no checkpoint, though {budget.best.name} was there" for each in chosen} | stale
        elif existed and not stale:
            return Comparison(only_torn="the folder holds some that were set aside")
        return Comparison(stale=stale, untidy=torn)

    lagging = [each for each in chosen if known[0] not in listings[each.id].whole]
    can_go_back = len(known) > 1 and all(known[1] in listings[each.id].whole for each in chosen)
    if lagging and not can_go_back:
        lacking_more = [each for each in lagging if len(known) < 2 or known[1] not in listings[each.id].whole]
        stale = {each.id: _lack(listings[each.id], known[0]) for each in lacking_more or lagging} | stale
    agreed = known[1] if lagging and can_go_back else known[0]
    if agreed != known[0]:
        news = f"{some_of(each.node for each in lagging)} cannot see {known[0].name}, so all resume from {agreed.name}"
    tops = (listings[each.id].whole[0] for each in chosen if listings[each.id].whole)
    newer = next((each.name for each in tops if each != agreed), "")
    return Comparison(newest, agreed, lagging, stale, untidy=torn or newer, news=news)


def _newest_first(chosen: Sequence[Listing], everyone: Sequence[Listing]) -> list[Checkpoint]:
    # A spare's look at a file that is overwritten may be old, and nothing tells which content is the newer.
    seen = dict.fromkeys(each for listing in chosen for each in listing.whole)
    seen |= dict.fromkeys(each for listing in everyone for each in listing.whole if each.order or not seen)
    return sorted(seen, key=lambda each: each.order, reverse=True)


def _lack(listing: Listing, newest: Checkpoint) -> str:
    sees = f"nothing newer than {listing.whole[0].name}" if listing.whole else "no checkpoint"
    return f"it sees {sees}, where other nodes see {newest.name}"


def common_snapshot(members: Sequence[Member]) -> int | None:
    """The newest step that is complete in the memory of every node."""
    if len({each.snapshots_roster for each in members}) > 1:
        return None
    common = set.intersection(*(set(each.snapshots) for each in members)) if members else set()
    return max(common, default=None)
