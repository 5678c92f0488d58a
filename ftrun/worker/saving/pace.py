"""When the next snapshot is due. All ranks compute it from the same numbers, so they agree without asking each step."""

from __future__ import annotations

import math

COST_SHARE = 0.04  # of the training's time
SHORTEST_INTERVAL_S = 1.0
_MAX_GROWTH = 8  # a few quick steps say little about those to come


def steps_between(cost_s: float, step_s: float, last_steps: int) -> int:
    step_s = max(step_s, 1e-6)
    affordable = math.ceil(cost_s / COST_SHARE / step_s)
    return max(1, affordable, min(int(SHORTEST_INTERVAL_S / step_s), _MAX_GROWTH * last_steps))
