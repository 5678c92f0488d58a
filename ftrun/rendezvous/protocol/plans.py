"""The small changes to a plan that several steps make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.rendezvous.protocol.causes import brief
from ftrun.rendezvous.protocol.records import MAX_LISTED, Cause, Departure, Plan, detail
from ftrun.rendezvous.protocol.states import advance


def with_departures(plan: Plan, departures: Sequence[Departure]) -> Plan:
    return replace(plan, departures=(*plan.departures, *departures[:MAX_LISTED])[-MAX_LISTED:])


def stopping(plan: Plan, cause: Cause) -> Plan:
    """Return the plan that tells every node to end its ranks."""
    return advance(replace(plan, cause=brief(cause), silent=None, stalled=False, waiting="", note=""), "interrupt")


def verdict(plan: Plan, move: Literal["succeed", "fail", "stop"], exit_code: int, reason: str = "") -> Plan:
    """Return the plan that ends the job."""
    lost_any = plan.lost_any or plan.silent is not None
    plan = replace(plan, exit_code=exit_code, note=detail(reason), lost_any=lost_any)
    return advance(replace(plan, waiting="", request=None, stalled=False, trials=None), move)


def machines_failed(plan: Plan, reason: str, are_pods: bool) -> Plan:
    """Return the verdict that blames the machines, with a list of the nodes that were at fault."""
    faults = dict.fromkeys(plan.lost, "lost") | {benched.node: benched.reason for benched in plan.blame.benched}
    faults |= {suspect.node: suspect.reason for suspect in plan.suspects}
    faults |= {departure.node: departure.reason for departure in plan.departures if departure.kind == "node_unfit"}
    lines = [reason, *(f"  {node}: {why}" for node, why in faults.items())]
    if faults and not are_pods:  # a pod's name says nothing of its machine
        lines.append(f"to keep the next job off these nodes: sbatch --exclude={','.join(faults)}")
    return verdict(plan, "fail", EXIT_MACHINES_FAILED, "\n".join(lines))
