"""Where the time of one recovery went, as this node saw it."""

from __future__ import annotations

import time

STAGES = ("detect", "teardown", "gpu_release", "rendezvous", "start", "first_step")


class Stopwatch:
    """Each stage runs from the end of the one before it. All times are by this node's clock."""

    def __init__(self, failed_at: float) -> None:
        self._ends = [failed_at]
        self.failed_at = failed_at

    def lap(self, stage: str, at: float | None = None) -> None:
        if STAGES.index(stage) == len(self._ends) - 1:
            self._ends.append(max(self._ends[-1], time.time() if at is None else at))

    def seconds(self) -> dict[str, float]:
        """Without the stages that were never reached, or that a script with no collectives does not show."""
        return {f"{name}_s": end - start for name, start, end in zip(STAGES, self._ends, self._ends[1:], strict=False)}
