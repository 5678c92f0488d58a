"""The members as the leader sees them."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ftrun.rendezvous.protocol.actions import Idle, PlanAction
from ftrun.rendezvous.protocol.inputs import DecisionInput
from ftrun.rendezvous.protocol.records import Member, Plan, Seat, line
from ftrun.rendezvous.protocol.timers import Timer

ANNOUNCE_AFTER_S = 2.0  # shorter waits are not worth a write that every agent hears


class ClusterView:
    """The members of the job, sorted into the groups that the leader's steps ask about. It lasts for one decision.

    `joined` are the live members of this job. Of those, `staying` are not leaving, and `seated` have a seat. `absent`
    are the seats whose members have vanished without a farewell. `last_records` has the latest record of each seated
    member, whether it is alive or gone.
    """

    def __init__(
        self, known: DecisionInput, plan: Plan, members: Mapping[str, Member], roster: Mapping[str, Seat]
    ) -> None:
        self.known, self.plan, self.roster = known, plan, roster
        self.timers, self.timing, self.write = known.timers, known.timing, known.write
        self.left_out = plan.left_out
        sent_away = {departure.member for departure in plan.departures}
        self.joined = [member for member in members.values() if member.job == plan.job]
        self.staying = [member for member in self.joined if not member.departure and member.id not in sent_away]
        self.seated = [member for member in self.joined if member.id in roster]
        self.absent = [  # they have a seat and no lease
            seat
            for seat in roster.values()
            if seat.member not in members and seat.member not in sent_away and not self._said_farewell(seat)
        ]
        gone = [last for name, last in known.view.gone.items() if name in roster and name not in members]
        self.last_records = self.seated + gone

    @property
    def are_pods(self) -> bool:
        return any(member.returns for member in self.joined)

    def is_left_out(self, member: Member) -> bool:
        return member.id in self.left_out

    def is_ready(self, member: Member) -> bool:
        return member.stage == "ready" and member.generation == self.plan.generation

    def is_steady(self) -> bool:
        """Whether a node timeout has passed since this agent's last outage or suspension.

        Until then, every member may have lost its lease through no fault of its own, and gets time to return.
        """
        return self.timers.passed(self.known.view.steady_since + self.timing.node_timeout_s)

    def lost(self) -> list[Seat]:
        """The absent seats whose members have had their time to come back, and have not."""
        grace_s = self.timing.lease_grace_s
        overdue = [seat for seat in self.absent if self.timers.expired(Timer.LEASE, grace_s, seat.member)]
        return sorted(overdue, key=lambda seat: seat.group_rank) if overdue and self.is_steady() else []

    def waiting(self, reason: str) -> PlanAction:
        """Wait for `reason`, and put it into the plan for all to print once the wait has lasted a little."""
        plan, reason = self.plan, line(reason)
        is_due = self.timers.expired(Timer.ANNOUNCEMENT, ANNOUNCE_AFTER_S, (plan.phase, plan.generation, plan.waiting))
        return self.write(replace(plan, waiting=reason), reason) if is_due and reason != plan.waiting else Idle(reason)

    def _said_farewell(self, seat: Seat) -> bool:
        """Whether this seat's member ended its ranks and said that it was leaving, before its record vanished."""
        last = self.known.view.gone.get(seat.member)
        return bool(last and last.departure and last.stage == "ready" and self.plan.phase != "running")
