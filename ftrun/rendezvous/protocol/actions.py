"""What comes out of a decision. Every action says why it is taken, which --debug prints."""

from __future__ import annotations

from dataclasses import dataclass

from ftrun.rendezvous.protocol.records import Cause, Plan, Seat, Settlement, TrialGroup, TrialRound
from ftrun.rendezvous.protocol.timers import Running


@dataclass(frozen=True)
class Idle:
    """Do nothing, and print nothing."""

    reason: str


@dataclass(frozen=True)
class Wait:
    """Do nothing, and tell the user what the agent is waiting for."""

    reason: str
    is_from_plan: bool = False  # so every agent says the same


@dataclass(frozen=True)
class Knock:
    """Ask the leader for a sign that the job at this plan version is alive."""

    reason: str
    version: int


@dataclass(frozen=True)
class Join:
    """Become a member of this job."""

    reason: str
    job: str


@dataclass(frozen=True)
class Launch:
    """Start this node's ranks for the plan's generation."""

    reason: str
    plan: Plan
    seat: Seat


@dataclass(frozen=True)
class Teardown:
    """End any ranks, wait for the GPUs, check the node and list its checkpoints; then report Ready."""

    reason: str
    generation: int
    cause: Cause | None  # None if there are no ranks


@dataclass(frozen=True)
class Quarantine:
    """Set aside what is torn or newer than the agreed checkpoint, and list the folder again."""

    reason: str
    order: Settlement


@dataclass(frozen=True)
class PersistSnapshots:
    """Write the snapshots in memory to the disk, and list the folder again."""

    reason: str
    order: Settlement


@dataclass(frozen=True)
class TakePart:
    """Run one trial of --node-check."""

    reason: str
    generation: int
    round: TrialRound
    group: TrialGroup


@dataclass(frozen=True)
class Exit:
    """End this agent with an exit code."""

    reason: str
    code: int
    verdict: Plan | None = None  # None when this agent leaves a job that may go on
    lost_peer: bool = False  # the job is over only because a node that it needs went away


@dataclass(frozen=True)
class WritePlan:
    """Replace the plan in the store, by compare-and-swap."""

    reason: str
    version: int  # the write fails unless the plan is still at this one
    plan: Plan
    seats: tuple[Seat, ...] | None = None  # a new roster


NodeAction = Idle | Wait | Knock | Join | Launch | Teardown | Quarantine | PersistSnapshots | TakePart | Exit
PlanAction = Idle | Wait | WritePlan


@dataclass(frozen=True)
class Decision:
    """The result of one call of `decide`: an action for this node, and an action for the shared plan."""

    for_node: NodeAction
    for_plan: PlanAction
    timers: Running  # to pass to the next decision
    wake_at: float  # decide again by then, even if nothing happens

    def describe(self) -> str:
        node, plan = (f"{type(action).__name__} ({action.reason})" for action in (self.for_node, self.for_plan))
        timers = ", ".join(dict.fromkeys(timer.value for timer, _ in self.timers))
        return f"node: {node}; plan: {plan}" + (f"; timing the wait for {timers}" if timers else "")
