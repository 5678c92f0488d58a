"""What --rehearse learns from comparing a script's first step after its resume with that step's first run."""

from __future__ import annotations

import math
from collections import deque
from contextlib import suppress
from functools import partial

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.snapshots.steps import LOSS, RANDOM, UPDATE, Step, differences
from ftrun.words import listed

_STEPS_KEPT = 2000  # for each rank; the kill follows the save within a second
_IN_WORDS = {"the samples": "the place in the data"}


class Rehearsal:
    """Keeps a record of each step before the rehearsal's kill, and compares the first step after it with those."""

    def __init__(self) -> None:
        self._before: dict[int, deque[Step]] = {}
        self._lost: dict[int, list[str]] = {}  # by rank

    def hear(self, rank: int, packed: str, is_after_the_kill: bool) -> None:
        """Take a rank's record of one step. After the kill, note which parts of its state the resume has lost."""
        with suppress(ValueError, *MALFORMED):
            step = msgspec.msgpack.decode(bytes.fromhex(packed), type=Step)
            if not is_after_the_kill:
                self._before.setdefault(rank, deque(maxlen=_STEPS_KEPT)).append(step)
            elif rank in self._before and rank not in self._lost:
                # The weights that a step begins with tell which step it is.
                same = (differences(then, step, True) for then in self._before[rank] if then.weights == step.weights)
                last = self._before[rank][-1]
                after_last = (weight + update for weight, update in zip(last.weights, last.update, strict=True))
                if not all(map(partial(math.isclose, rel_tol=1e-6), after_last, step.weights)):  # or none was lost
                    self._lost[rank] = min(same, key=len, default=["the weights"])

    def verdict(self, success: str) -> str:
        """The sentence that says whether the rehearsal passed. `success` says where the script came back."""
        lost = list(dict.fromkeys(part for parts in self._lost.values() for part in parts))
        # The loss and the update follow from the other parts.
        if causes := [_IN_WORDS.get(part, part) for part in lost if part not in (RANDOM, LOSS, UPDATE)]:
            return f"rehearsal failed: {success}, but its resume loses {listed(causes)}; have it save and load that"
        if RANDOM in lost:
            return f"rehearsal passed: {success}; it does not restore the random state, so dropout and the like differ"
        if lost:
            return f"rehearsal failed: {success}, but {listed(lost)} of its next step differed, so it loses some state"
        return f"rehearsal passed: {success}" + ("; its next step came out as before" if self._lost else "")
