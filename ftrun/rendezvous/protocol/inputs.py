"""What goes into a decision, and what comes out of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ftrun.rendezvous.protocol.records import Cause, Member, Plan, Request, Seat, Settlement
from ftrun.rendezvous.stores.contract import NO_PLAN


@dataclass(frozen=True)
class Timing:
    node_timeout_s: float = 10.0
    join_timeout_s: float = 600.0
    last_call_s: float = 5.0
    lagging_mount_s: float = 10.0
    stale_mount_s: float = 90.0
    stuck_s: float = 3600.0  # longer than all the deadlines of one teardown together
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
    unsaved_work_s: float = 0.0  # at the time of the plan's request
    known_dead: frozenset[str] = frozenset()  # members that ran on this machine and no longer do
    request: Request | None = None  # from ftctl, not yet in the plan


class Timers:
    """How long conditions have held. A condition that a decision does not ask about is forgotten."""

    def __init__(self, now: float, since: Mapping[Hashable, float]) -> None:
        self.now = now
        self._earlier = since
        self.since: dict[Hashable, float] = {}
        self.wake_at = float("inf")

    def held(self, condition: Hashable, for_s: float) -> bool:
        began = self.since.setdefault(condition, self._earlier.get(condition, self.now))
        return self.passed(began + for_s)

    def passed(self, moment: float) -> bool:
        if moment > self.now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= self.now


@dataclass(frozen=True)
class DecisionInput:
    view: View
    me: Member
    observations: Observations
    timing: Timing
    clock: Timers


@dataclass(frozen=True)
class Knock:
    """Ask the leader for a sign that the job at this plan version is alive."""

    version: int


@dataclass(frozen=True)
class Join:
    job: str


@dataclass(frozen=True)
class Launch:
    plan: Plan
    seat: Seat


@dataclass(frozen=True)
class Clear:
    """End any ranks, wait for the GPUs, check the node and list its checkpoints; then be ready."""

    generation: int
    cause: Cause | None


@dataclass(frozen=True)
class Settle:
    order: Settlement


@dataclass(frozen=True)
class WritePlan:
    version: int
    plan: Plan
    seats: tuple[Seat, ...] | None = None  # a new roster


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class Exit:
    code: int
    reason: str
    verdict: Plan | None = None  # None when this agent leaves a job that may go on


Action = Knock | Join | Launch | Clear | Settle | WritePlan | Wait | Exit


@dataclass(frozen=True)
class Decision:
    actions: tuple[Action, ...]
    since: Mapping[Hashable, float]  # to pass to the next decision
    wake_at: float  # decide again by then, even if nothing happens
