"""Where the time of one recovery went, as this node saw it."""

from __future__ import annotations

import time
from itertools import pairwise

from ftrun.journal.events import STAGES, Recovered


class Stopwatch:
    """Times the stages of a recovery. Each stage runs from the end of the one before it, by this node's clock."""

    def __init__(self, failed_at: float) -> None:
        self._ends = [failed_at]
        self._node_wait_s = 0.0

    def lap(self, stage: str, at: float | None = None) -> None:
        """Note the end of a stage. It is ignored unless that stage is the next in order."""
        if STAGES.index(stage) == len(self._ends) - 1:
            self._ends.append(max(self._ends[-1], time.time() if at is None else at))

    def still_waiting_for_nodes(self) -> None:
        """Note that this node is ready, while another has yet to end its ranks or to be given up for lost."""
        self._node_wait_s = max(0.0, time.time() - self._ends[-1])

    def as_event(self, generation: int) -> Recovered:
        """The journal's event. Stages that were never reached, or that the script does not show, are left out."""
        seconds = {name: end - start for name, (start, end) in zip(STAGES, pairwise(self._ends), strict=False)}
        return Recovered(
            generation=generation,
            failed_at=self._ends[0],
            detect_s=seconds.get("detect"),
            teardown_s=seconds.get("teardown"),
            gpu_release_s=seconds.get("gpu_release"),
            rendezvous_s=seconds.get("rendezvous"),
            node_wait_s=self._node_wait_s,
            start_s=seconds.get("start"),
            first_step_s=seconds.get("first_step"),
        )
