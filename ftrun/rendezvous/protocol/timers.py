"""The protocol's only sense of time: how long a condition has held, by this agent's own clock."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import Enum


class Timer(Enum):
    """Each is named for what it waits for."""

    FAREWELL = "the plan to record that this node leaves"
    STORE = "the store to come back"
    CULPRIT = "the rank that failed first to say so"
    OTHER_IMPORTS = "the other ranks to fail at the same import"
    PAUSE = "whatever keeps the script from starting to pass"
    STRAGGLERS = "the last nodes to finish"
    CHECKPOINT_BEFORE_GROWING = "a checkpoint, before the job grows"
    EARLIER_AGENTS = "the agents of an earlier job under this id to end"
    OLD_WORLD = "word from a world that is cut off"
    WITNESSES = "the other members, before the plan is written back"
    DEAD_LEASES = "the leases of a killed job to run out"
    LEASE = "a member to come back after losing its lease"
    FORMER_SELF = "the lease of a pod's former self to run out"
    TRIALS = "the pairs of nodes to finish their test"
    ANNOUNCEMENT = "a wait to be worth telling"
    HANG_PROOF = "the proof of a hang to hold on every node"
    ARRIVALS = "newcomers to stop coming and going"
    LOADS = "other nodes to say what their ranks loaded"
    DIVERGENCE = "other ranks to say whether NaN began with them"
    TEARDOWN = "every node to end its ranks"
    READINESS = "every node to get ready"
    LAST_CALL = "more nodes"
    BETTER_NODES = "spares to take the places of nodes that are in doubt"
    ENOUGH_NODES = "the least number of nodes"
    LEDGER = "every node to look at the folder with what was seen of the saves"
    LAGGING_MOUNT = "a node to see the newest checkpoint"
    STALE_MOUNT = "a node to see the checkpoints at all"

    __hash__ = object.__hash__  # Enum's own is slow, and the leader asks once for each absent member


Running = Mapping[tuple[Timer, Hashable], float]  # when each began


class Timers:
    """The timers of one decision.

    A timer starts when a decision first asks about it, and runs for as long as every later decision asks too. If one
    decision does not ask, the timer starts again from zero.
    """

    def __init__(self, now: float, earlier: Running) -> None:
        self.now = now
        self._earlier = earlier
        self.running: dict[tuple[Timer, Hashable], float] = {}
        self.wake_at = float("inf")

    def expired(self, timer: Timer, after_s: float, about: Hashable = None) -> bool:
        """Whether this timer has run for `after_s`. There is a separate timer for each value of `about`."""
        key = timer, about
        began = self.running.setdefault(key, self._earlier.get(key, self.now))
        return self.passed(began + after_s)

    def passed(self, moment: float) -> bool:
        """Whether that moment has come. If it has not, the agent is woken for it."""
        if moment > self.now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= self.now
