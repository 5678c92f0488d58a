"""Which nodes the leader holds to be at fault: by what each has seen of itself, and by --node-check."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol import pairing
from ftrun.rendezvous.protocol.actions import PlanAction, WritePlan
from ftrun.rendezvous.protocol.cluster import ClusterView
from ftrun.rendezvous.protocol.records import MAX_LISTED, Member, Plan, SuspectNode, TrialGroup, TrialRound, line
from ftrun.rendezvous.protocol.timers import Timer
from ftrun.words import plural, some_of

_GPU_START_UP = 4.5  # times as long as on CPUs, for CUDA's contexts and NCCL's communicator
_REPORT_S = 20.0


def update(cluster: ClusterView) -> WritePlan | None:
    """Bring the plan's suspects up to date with the trouble that the nodes report of themselves.

    Trouble that most nodes have is ignored: it is no one node's fault, and leaving them out would not help.
    """
    plan = cluster.plan
    troubled = [SuspectNode(member=it.id, node=it.node, reason=it.trouble) for it in cluster.staying if it.trouble]
    if 2 * len(troubled) > len(cluster.staying):
        troubled = []
    suspects = (*(it for it in plan.suspects if it.failed_check), *sorted(troubled, key=lambda it: it.member))
    if suspects[-MAX_LISTED:] == plan.suspects or plan.phase == "stopping":
        return None
    return cluster.write(replace(plan, suspects=suspects[-MAX_LISTED:]), "what the nodes see of themselves has changed")


def check(cluster: ClusterView) -> PlanAction | None:
    """The next action of the node check, while the plan is `gathering`. None means that there is nothing to try."""
    plan, current = cluster.plan, cluster.plan.trials
    if not _is_due(plan):
        return None
    number, timeout_s = current.number if current else 0, current.timeout_s if current else cluster.timing.trial_s
    awaited = _still_in(current, cluster) if current else [it for it in cluster.staying if not cluster.is_ready(it)]
    if awaited and not cluster.timers.expired(Timer.TRIALS, timeout_s + _REPORT_S, (plan.generation, number)):
        return cluster.waiting(f"waiting for the node check on {some_of(member.node for member in awaited)}")

    convicted = {suspect.member for suspect in plan.suspects if suspect.failed_check}
    ready = {it.id: it for it in cluster.staying if cluster.is_ready(it) and it.id not in convicted}
    gpus = {node: member.tester.gpus for node, member in ready.items() if member.tester}
    on_gpus = current.on_gpus if current else 2 * sum(map(bool, gpus.values())) > len(gpus)
    nodes = sorted(node for node in gpus if gpus[node] or not on_gpus)
    names = {node: member.node for node, member in ready.items()}
    trials = {node: [it for it in ready[node].trials if it.generation == plan.generation] for node in sorted(ready)}
    stuck = [node for node in trials if trials[node] and node not in gpus]
    found = pairing.judge(trials, names, on_gpus, stuck)
    if groups := pairing.next_groups(nodes, found, number + 1):
        next_round = TrialRound(
            number=number + 1,
            groups=tuple(_group([ready[node] for node in group], on_gpus) for group in groups),
            on_gpus=on_gpus,
            timeout_s=cluster.timing.trial_s * (_GPU_START_UP if on_gpus else 1),
        )
        return cluster.write(replace(plan, trials=next_round, waiting=""), f"round {number + 1} of the node check")

    guilty = [
        SuspectNode(member=it, node=names[it], reason=line(why), failed_check=True) for it, why in found.guilty.items()
    ]
    if unproven := found.unproven([*nodes, *stuck]) if found.problem and not guilty else []:
        nodes_named = some_of(names[node] for node in unproven)
        note = f"WARNING: the node check failed on {nodes_named} ({found.problem}), but singles out none; going on"
    elif untested := sorted(names[node] for node in gpus.keys() - nodes):
        note = f"WARNING: torch sees no GPU on {some_of(untested)}, so the node check has tested only the others"
    else:
        note = f"{plural(len(found.sound), 'node')} passed the node check" if found.sound else ""
    suspects = (*guilty, *plan.suspects)[:MAX_LISTED]
    plan = replace(plan, trials=None, checked=plan.generation, suspects=suspects, note=note, waiting="")
    return cluster.write(plan, "the node check is over")


def _is_due(plan: Plan) -> bool:
    """Whether to check the nodes: before the first generation, and after a failure that points at no node.

    A rank that reports a timeout or a lost connection is likely to be a victim, and a hung rank may have a bad GPU.
    """
    names_no_node = plan.cause is not None and (plan.cause.secondary or plan.cause.kind in ("timeout", "hang"))
    return plan.config.node_check and plan.checked != plan.generation and (plan.generation < 0 or names_no_node)


def _still_in(current: TrialRound, cluster: ClusterView) -> list[Member]:
    """The members that take part in this round and have not reported on it yet."""
    asked = {member for group in current.groups for member in group.members}
    return [
        it for it in cluster.staying if it.id in asked and not it.has_tried(cluster.plan.generation, current.number)
    ]


def _group(members: Sequence[Member], on_gpus: bool) -> TrialGroup:
    return pairing.meeting_of({it.id: it.tester for it in members if it.tester}, members[0].address, on_gpus)
