"""Nodes that run another script, or have another checkpoint folder.

Under the default id, admission.py refuses another script. Where the user chose the id it is likelier to be on purpose,
so such a node may take part, but it is named, and it has no say in the checkpoint.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.agreement import newest_ledger
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.records import Member, line
from ftrun.words import some_of


def is_like(member: Member, others: Sequence[Member]) -> bool:
    """Whether the member has the same script and checkpoint folder as any of the others."""
    return any(member.kind == other.kind for other in others)


def witnesses(ready: Sequence[Member], chosen: Sequence[Member], cluster: ClusterView) -> list[Member]:
    """The ready members that have a say in the checkpoint.

    They have the script and folder of the first generation's nodes or, if none of those is chosen, of the last one's.
    """
    founders = [member for member in chosen if member.kind in cluster.plan.founders]
    veterans = founders or [member for member in chosen if member.id in cluster.roster] or chosen
    kinds = {member.kind for member in veterans}
    return [member for member in ready if member.kind in kinds]


def sees_the_same(member: Member, cluster: ClusterView) -> bool:
    """Whether a newcomer sees any of the running job's checkpoints, as far as the leader knows them.

    If it does not, the job would restart for it only to leave it out.
    """
    plan, ledger = cluster.plan, newest_ledger(cluster.plan, cluster.seated)
    ours = {save.name for save in (ledger.saves if ledger else ())} | (
        {plan.checkpoint.name} if plan.checkpoint else set()
    )
    theirs = {checkpoint.name for checkpoint in member.listing.whole} if member.listing else set()
    return not plan.config.checkpoints or not (ours or theirs) or not ours.isdisjoint(theirs)


def name_mixed_scripts(cluster: ClusterView) -> WritePlan | None:
    """Note in the plan that nodes of one role run different scripts, so that the user is warned."""
    kinds = {(member.role, member.script) for member in cluster.staying}
    role = min((role for role, count in Counter(role for role, _ in kinds).items() if count > 1), default=None)
    if role is None:
        return None
    nodes: dict[str, list[str]] = {}
    for member in sorted(cluster.staying, key=lambda member: (member.script, member.node)):
        if member.role == role:
            nodes.setdefault(member.script, []).append(member.node)
    text = line("; ".join(f"{script} on {some_of(names)}" for script, names in nodes.items()))
    if text == cluster.plan.mixed_scripts:
        return None
    return cluster.write(replace(cluster.plan, mixed_scripts=text), "nodes of one role run different scripts")
