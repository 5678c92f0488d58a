"""What goes into a decision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.records import NO_PLAN, EndRequest, Member, Plan, Seat
from ftrun.rendezvous.protocol.timers import Timers


@dataclass(frozen=True)
class Timing:
    """The lengths of the protocol's waits. `agent/startup.py` fills them in from the settings."""

    node_timeout_s: float = 10.0
    join_timeout_s: float = 600.0
    last_call_s: float = 5.0
    lagging_mount_s: float = 10.0
    stale_mount_s: float = 90.0
    stuck_s: float = 3600.0  # longer than all the deadlines of one teardown together
    restart_delay_s: float = 15.0
    stragglers_s: float = 60.0
    trial_s: float = 20.0
    tick_s: float = 0.5  # the agent decides at least so often
    expected_nodes: int = 0  # known to be starting; the first generation waits a last call for them, spares too

    @property
    def lease_s(self) -> float:
        return 0.6 * self.node_timeout_s

    @property
    def lease_grace_s(self) -> float:
        """The rest of the node timeout. A lost lease proves nothing, so its owner gets this long to come back."""
        return self.node_timeout_s - self.lease_s


@dataclass(frozen=True)
class View:
    """What the store shows this agent."""

    version: int = NO_PLAN
    plan: Plan | None = None
    remembered: Plan | None = None  # the last plan of our own job that we saw
    seat: Seat | None = None  # ours, in plan.roster
    seat_known: bool = False
    members: Mapping[str, Member] | None = None  # only the leader has these three
    gone: Mapping[str, Member] = field(default_factory=dict)  # the last records of seated members that went away
    roster: Mapping[str, Seat] | None = None
    writes: int = 0  # how many we have tried; keeps the names of our rosters apart
    problem: str | None = None  # why the view cannot be trusted
    hopeless: bool = False  # the store will not come back
    steady_since: float = float("-inf")  # the end of the last outage, lost lease or suspension


@dataclass(frozen=True)
class Observations:
    """What this node knows and does not publish."""

    world_advancing: bool = False  # collectives of the whole world still complete
    rank_leaving: bool = False  # one is on its way out, and its exit code is not known yet
    saved_since_request: bool = False
    cannot_write: bool = False  # the snapshots in memory to disk, which is the only way for them to other seats
    unsaved_work_s: float = 0.0  # at the time of the plan's request
    known_dead: frozenset[str] = frozenset()  # members that ran on this machine and no longer do
    request: EndRequest | None = None  # from ftctl, not yet in the plan


@dataclass(frozen=True)
class DecisionInput:
    """All that one decision may depend on. The protocol's functions call it `known`."""

    view: View
    me: Member
    observed: Observations
    timing: Timing
    timers: Timers

    @property
    def our_plan(self) -> Plan | None:
        """The plan in the store, or None until this agent has joined the job that it belongs to."""
        plan = self.view.plan
        return plan if plan and plan.job == self.me.job else None

    def write(self, plan: Plan, reason: str, seats: tuple[Seat, ...] | None = None) -> WritePlan:
        """The action that writes `plan`, provided that the store still holds the version that this decision saw."""
        return WritePlan(reason, self.view.version, plan, seats)
