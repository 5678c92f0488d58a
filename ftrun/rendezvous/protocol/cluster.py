"""The members as the leader sees them, and the small changes to a plan that all of its steps make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED
from ftrun.rendezvous.protocol.causes import brief
from ftrun.rendezvous.protocol.inputs import DecisionInput
from ftrun.rendezvous.protocol.records import MAX_LISTED, Cause, Departure, Member, Plan, Seat, detail, line

ANNOUNCE_AFTER_S = 2.0  # shorter waits are not worth a write that every agent hears


class ClusterView:
    def __init__(self, s: DecisionInput, plan: Plan, members: Mapping[str, Member], roster: Mapping[str, Seat]) -> None:
        self.s, self.plan, self.roster = s, plan, roster
        sent_away = {departure.member for departure in plan.departures}
        self.joined = [member for member in members.values() if member.job == plan.job]
        self.staying = [member for member in self.joined if not member.departure and member.id not in sent_away]
        self.seated = [member for member in self.joined if member.id in roster]
        self.absent = [
            seat
            for seat in roster.values()
            if seat.member not in members and seat.member not in sent_away and not self._said_farewell(seat)
        ]
        self.last_records = self.seated + [
            last for name, last in s.view.gone.items() if name in roster and name not in members
        ]

    def is_benched(self, member: Member) -> bool:
        return any(benched.member == member.id for benched in self.plan.blame.benched)

    def steady(self) -> bool:
        """After an outage or a suspension everyone's lease may be gone, and everyone gets time to return."""
        return self.s.clock.passed(self.s.view.steady_since + self.s.timing.node_timeout_s)

    def lost(self) -> list[Seat]:
        s = self.s
        overdue = [seat for seat in self.absent if s.clock.held(("absent", seat.member), s.timing.lease_grace_s)]
        return sorted(overdue, key=lambda seat: seat.group_rank) if overdue and self.steady() else []

    def _said_farewell(self, seat: Seat) -> bool:
        last = self.s.view.gone.get(seat.member)
        return bool(last and last.departure and last.stage == "ready" and self.plan.phase != "running")


def waiting(cluster: ClusterView, reason: str) -> Plan | None:
    """Tell everyone what holds the job up, once that has lasted, and not more often than it is worth."""
    plan, reason = cluster.plan, line(reason)
    due = cluster.s.clock.held(("announce", plan.phase, plan.generation, plan.waiting), ANNOUNCE_AFTER_S)
    return replace(plan, waiting=reason) if due and reason != plan.waiting else None


def depart(plan: Plan, departures: Sequence[Departure]) -> Plan:
    return replace(plan, departures=(*plan.departures, *departures[:MAX_LISTED])[-MAX_LISTED:])


def stopping(plan: Plan, cause: Cause) -> Plan:
    return replace(plan, phase="stopping", cause=brief(cause), silent=None, waiting="", note="")


def verdict(plan: Plan, phase: Literal["succeeded", "failed", "stopped"], exit_code: int, reason: str) -> Plan:
    lost_any = plan.lost_any or plan.silent is not None
    return replace(
        plan, phase=phase, exit_code=exit_code, note=detail(reason), waiting="", request=None, lost_any=lost_any
    )


def machines_failed(plan: Plan, reason: str) -> Plan:
    faults = dict.fromkeys(plan.lost, "lost") | {benched.node: benched.reason for benched in plan.blame.benched}
    faults |= {departure.node: departure.reason for departure in plan.departures if departure.kind == "node_unfit"}
    lines = [reason, *(f"  {node}: {why}" for node, why in faults.items())]
    if faults:
        lines.append(f"to keep the next job off these nodes: sbatch --exclude={','.join(faults)}")
    return verdict(plan, "failed", EXIT_MACHINES_FAILED, "\n".join(lines))
