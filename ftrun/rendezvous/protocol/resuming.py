"""Did the script resume? The leader tells from what the ranks of all nodes have loaded."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.errors import EXIT_TRAINING_FAILED
from ftrun.rendezvous.protocol import plans
from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.records import Loads, Member, Plan
from ftrun.rendezvous.protocol.timers import Timer

OTHER_NODES_S = 2.0  # for their word to arrive, before concluding that nobody has loaded anything
ADVICE = "give --resume-arg the script's own option for resuming, as in --resume-arg='--resume {}'"


def watch(cluster: ClusterView) -> WritePlan | None:
    """Put the finding into the plan, and fail the job if a script that started over is about to destroy a save."""
    plan, loads = cluster.plan, _loads(cluster.plan, cluster.last_records)
    judged = judge(plan, cluster.last_records)
    if judged != plan:
        may_hear_better = judged.resumed != "read" and plan.resumed != "no" and plan.nodes > 1
        if may_hear_better and not cluster.timers.expired(Timer.LOADS, OTHER_NODES_S, plan.generation):
            return None
        return cluster.write(judged, f"did the script resume? {judged.resumed}")
    if plan.resumed != "no" or plan.config.max_restarts is not None:
        return None
    if held := next((node.held for node in loads if node.held), ""):
        what = f"stopped it before it overwrote or deleted {held}"
    elif plan.rehearsed == plan.generation:
        what = "stopped it, as the rehearsal failed"
    else:
        return None
    reason = f"the script started over instead of resuming from {plan.source}, so ftrun {what}; {ADVICE}"
    return cluster.write(plans.verdict(plan, "fail", EXIT_TRAINING_FAILED, reason), "no rank loaded anything")


def judge(plan: Plan, members: Sequence[Member]) -> Plan:
    """Return the plan with `resumed` and `loaded` brought up to date. One rank that read the checkpoint is enough."""
    loads = _loads(plan, members)
    if read := next((node.read for node in loads if node.read), ""):
        return plan if plan.resumed == "read" else replace(plan, resumed="read", loaded=read)
    if plan.resumed in ("read", "unsure") or not any(node.training or node.held for node in loads):
        return plan
    other = next((node.other for node in loads if node.other), "")
    return replace(plan, resumed="unsure" if other or any(node.blind for node in loads) else "no", loaded=other)


def may_give_way(plan: Plan) -> bool:
    """Whether the ranks have read a save on disk, although they are to get a snapshot from memory.

    Under --autosave a script first loads its own newest save, and the snapshot then replaces what it has loaded.
    """
    return plan.resumed == "read" and plan.snapshot is not None and plan.loaded != plan.source


def _loads(plan: Plan, members: Sequence[Member]) -> list[Loads]:
    return [member.loads for member in members if member.loads and member.generation == plan.generation]
