"""May the script be run again? The leader tells from what each node has seen of it. See `ftrun.agent.reruns`."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.records import Edits, Member, Plan

REPEAT_ADVICE = "if it may be run again, give --max-restarts"
_NO_EDITS = Edits()


def would_repeat(path: str) -> str:
    return f"the script has not trained, and a second run would write its results to {path} again"


def has_changed(path: str) -> str:
    return (
        f"{path} has changed since the job began, so a restart would run another experiment; "
        "put it back and start the job again"
    )


def digest(path: str) -> int:
    return zlib.crc32(path.encode(errors="surrogateescape"))


def is_rewritten(path: str, digests: Collection[int]) -> bool:
    """Whether the job's own ranks change this path, or a folder that holds it.

    `digests` are of the paths they change.
    """
    return bool(digests) and any(digest(str(it)) in digests for it in (path, *PurePosixPath(path).parents))


def records_of(cluster: ClusterView) -> list[Member]:
    """The last generation's member records, as far as they are known.

    A new leader never saw the records of nodes that went before it took over, but the plan may hold the old leader's
    will.
    """
    will, known = cluster.plan.will, cluster.last_records
    return [*known, will] if will and all(member.id != will.id for member in known) else known


def write_will(cluster: ClusterView) -> WritePlan | None:
    """Copy the leader's own findings on reruns into the plan, as its "will".

    Only the leader reads the members' records, so its own findings would otherwise be lost with it.
    """
    me, plan = cluster.known.me, cluster.plan
    edits = _edits(plan, me)
    has_findings = me.refusal or me.results or edits.changed or edits.pinned_module or edits.pinned_script
    # With no findings, there is something to write only if this leader's earlier will must be withdrawn.
    if me.id not in cluster.roster or not (has_findings or (plan.will and plan.will.id == me.id)):
        return None
    will = Member(id=me.id, node=me.node, address="", config=me.config, role=me.role, script=me.script)
    will = replace(will, refusal=me.refusal, results=me.results, edits=edits)
    changed = replace(plan, will=will if has_findings else None)
    return None if changed == plan else cluster.write(changed, "the next leader must know what this node has seen")


def objection(plan: Plan, records: Sequence[Member], absent: Collection[str] = ()) -> str:
    """Why the script may not be run again, or "" if it may.

    `records` are the last generation's members. `absent` has the ids of those among them that have gone since.
    """
    for member in records:
        if member.refusal:
            return member.refusal
    for member in records:
        # A node holds back a repeat of its own ranks' results. Once that node has gone, no other can do so.
        if member.results and member.id in absent:
            return f"{would_repeat(member.results)}; {REPEAT_ADVICE}"
    changed = [path for member in records for path in _edits(plan, member).changed]
    if not changed:
        return ""
    # A change is no edit by the user if the job made it: a rank may read a file in which a rank on another node keeps
    # its progress.
    rewritten = {it for member in records if member.edits for it in member.edits.rewritten}
    return next((has_changed(path) for path in changed if not is_rewritten(path, rewritten)), "")


def lacking_code(plan: Plan, members: Sequence[Member], records: Sequence[Member]) -> dict[str, str]:
    """The members that lack the first version of an edited file, as a map from member id to such a file.

    A node keeps the modules that its ranks have run, and the script as it was when the node's agent started.
    """
    module = max((_edits(plan, other).pinned_module for other in records), default="")
    editors = {other.role: other for other in records if _edits(plan, other).pinned_script}
    lacking = {}
    for member in members:
        if module and not _edits(plan, member).has_run:
            lacking[member.id] = module
        elif (editor := editors.get(member.role)) and editor.script != member.script:
            lacking[member.id] = _edits(plan, editor).pinned_script
    return lacking


def _edits(plan: Plan, member: Member) -> Edits:
    """The member's report of edits, unless it dates from before the last `ftctl restart`."""
    return member.edits if member.edits and member.edits.edition == plan.edition else _NO_EDITS
