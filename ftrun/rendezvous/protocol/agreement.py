"""Finding the one checkpoint that every node of the next generation sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ftrun.ledger import Ledger, added_up
from ftrun.rendezvous.protocol.records import Checkpoint, Listing, Member, Plan
from ftrun.words import some_of


@dataclass(frozen=True)
class Comparison:
    """What `compare` has found in the nodes' listings of the checkpoint folder. `gathering.py` acts on it."""

    newest: Checkpoint | None = None  # the newest that any node sees
    agreed: Checkpoint | None = None  # the one to resume from, if the lagging nodes never catch up
    lagging: Sequence[Member] = ()  # the members that do not see the newest yet
    stale: dict[str, str] = field(default_factory=dict)  # why each of these members' view is not to be believed
    refusal: str = ""  # why no generation may start
    untidy: str = ""  # something that must be set aside first
    is_rejection: bool = False  # the newest could not be decoded, so the one before it is agreed
    emptied: bool = False  # there were checkpoints, and they have been taken out of the folder
    news: str = ""  # a line for the user


def newest_ledger(plan: Plan, members: Sequence[Member]) -> Ledger | None:
    """The plan's ledger with these members' shares added to it."""
    return added_up(plan.ledger, [member.ledger for member in members if member.ledger])


def compare(chosen: Sequence[Member], witnesses: Sequence[Member], plan: Plan) -> Comparison:
    """Compare the nodes' listings, and find the checkpoint that the next generation can resume from.

    The `witnesses`, which include spares, tell which checkpoints exist. The `chosen` members will run the ranks, so
    they must all see the agreed one. If the user never named the folder, or another job owns it, the nodes need not
    agree: a difference then moves no file and sends no node away.
    """
    unknown = Listing(error="it has not looked") if plan.config.checkpoints else Listing()
    listings = _described_alike({member.id: member.listing or unknown for member in (*witnesses, *chosen)})
    have_a_say = {member.id for member in witnesses}
    views = [listings[member.id] for member in chosen if member.id in have_a_say]
    is_foreign = any(view.foreign for view in views)
    must_agree = plan.config.checkpoints and not is_foreign
    known = _newest_first(views, [listings[member.id] for member in witnesses] if must_agree else [])
    news, newest = "", known[0] if known else None
    if is_rejection := len(known) > 1 and known[0] == plan.budget.rejected:
        news = f"WARNING: {known[0].name} looks whole but twice could not be decoded; going back to {known[1].name}"
        known = known[1:2]  # by one at most
    errors = {member.id: listings[member.id].error for member in chosen}
    stale = {member: f"cannot look: {error}" for member, error in errors.items() if error}
    torn = next((view.torn for view in views if view.torn), "")
    if provisional := next((view.torn for view in views if view.is_provisional), ""):
        return Comparison(stale=stale, untidy=provisional)
    if not known:
        return _without_any(chosen, views, plan, stale, torn)

    lagging = [member for member in chosen if known[0] not in listings[member.id].whole]
    agreed = known[0]
    if not must_agree:  # a node that sees none at all has a disk of its own
        lagging = [member for member in lagging if listings[member.id].whole and not is_foreign]
    elif outsiders := [member for member in lagging if member.id not in have_a_say]:
        # A node with no say, such as one that runs another script, must not make the others go back.
        stale = {member.id: _lack(listings[member.id], known[0]) for member in outsiders} | stale
    elif lagging and len(known) > 1 and all(known[1] in view.whole for view in views):
        # Every node sees the second newest, so the job can go back by one.
        agreed = known[1]
        news = f"{some_of(member.node for member in lagging)} cannot see {known[0].name}, so all get {agreed.name}"
    elif lagging:
        lacking_more = [member for member in lagging if len(known) < 2 or known[1] not in listings[member.id].whole]
        stale = {member.id: _lack(listings[member.id], known[0]) for member in lacking_more or lagging} | stale

    def may_withdraw_top(view: Listing) -> bool:
        """Whether this node's newest checkpoint may be set aside, so that the script finds the agreed one."""
        if is_rejection and not is_foreign:
            return view.whole[0] == newest and (must_agree or view.ours > 0)
        return must_agree and view.ours > 0

    newer = next((view.whole[0].name for view in views if agreed in view.whole[1:] and may_withdraw_top(view)), "")
    return Comparison(newest, agreed, lagging, stale, untidy=torn or newer, is_rejection=is_rejection, news=news)


def _described_alike(listings: dict[str, Listing]) -> dict[str, Listing]:
    """Return the listings with each checkpoint described alike in all of them, so that they can be compared.

    A node that has the record of a checkpoint knows its step, while another node may know only its name.
    """
    described = sorted(
        (it for listing in listings.values() for it in listing.whole), key=lambda it: (it.step or 0, it.mark or 0)
    )
    fullest = {(it.name, it.stamp): it for it in described}
    return {
        id_: replace(it, whole=tuple(fullest[one.name, one.stamp] for one in it.whole)) for id_, it in listings.items()
    }


def _without_any(
    chosen: Sequence[Member], views: Sequence[Listing], plan: Plan, stale: dict[str, str], torn: str
) -> Comparison:
    """The comparison when no node lists a whole checkpoint. If the job once had one, a mount may be stale."""
    best = plan.budget.best
    if not stale and (refusal := next((view.refusal for view in views if view.refusal), "")):
        return Comparison(refusal=refusal)
    # A node may have taken a first save for complete, until the other nodes' shares showed that it was torn.
    like_best = [it for it in (plan.ledger.saves if plan.ledger else ()) if best and it.name == best.name]
    was_never_whole = like_best and not any(it.is_settled and not it.flaw for it in like_best)
    if best is None or best.is_remote or was_never_whole:
        return Comparison(stale=stale, untidy=torn)
    if plan.config.checkpoints and not any(view.emptied or view.foreign for view in views):
        blind = {member.id: f"it sees no checkpoint, though {best.name} was there" for member in chosen}
        return Comparison(stale=blind | stale)
    news = f"WARNING: {best.name} has been taken out of the folder; the script must fetch it, or it starts from zero"
    return Comparison(stale=stale, untidy=torn, emptied=True, news=news)


def _newest_first(chosen: Sequence[Listing], everyone: Sequence[Listing]) -> list[Checkpoint]:
    """Merge the nodes' listings into one list of checkpoints, the newest first.

    Each node has already ranked what it sees, and that order is kept. The numbers in the names decide only between
    checkpoints that no node has ranked against each other.
    """
    lists = list(dict.fromkeys(listing.whole for listing in chosen if listing.whole))
    # A spare's look at a file that is overwritten may be old, and nothing tells which content is the newer.
    others = (tuple(it for it in listing.whole if not (it.stamp and lists)) for listing in everyone)
    lists += [whole for whole in dict.fromkeys(others) if whole and whole not in lists]
    merged: list[Checkpoint] = []
    while lists:
        heads = [whole[0] for whole in lists]
        unbeaten = [head for head in heads if not any(head in whole[1:] for whole in lists)]
        merged.append(max(unbeaten or heads, key=lambda head: head.order))
        lists = [rest for whole in lists if (rest := tuple(it for it in whole if it != merged[-1]))]
    return merged


def _lack(listing: Listing, newest: Checkpoint) -> str:
    sees = f"nothing newer than {listing.whole[0].name}" if listing.whole else "no checkpoint"
    return f"it sees {sees}, where other nodes see {newest.name}"


def common_snapshot(members: Sequence[Member]) -> int | None:
    """The newest step that is complete in the memory of every node."""
    if len({member.snapshots_roster for member in members}) > 1:
        return None
    common = set.intersection(*(set(member.snapshots) for member in members)) if members else set()
    return max(common, default=None)
