"""A small record of one training step, and how it is compared with the same step when that is trained again.

The samples, the learning rates and the random state must be the same. The loss and the update must be close, since a
GPU need not round twice in the same way.
"""

from __future__ import annotations

import math

import msgspec

_LOSS_TOLERANCE, _FIRST_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 0.02, 1e-5, 0.1
_FEWEST_NUMBERS = 8  # of an update; fewer say too little
RATES, RANDOM, LOSS, UPDATE = "the learning rate", "the random numbers", "the loss", "the update"


class Step(msgspec.Struct, frozen=True, array_like=True):
    """A few digests and numbers from one optimizer step, enough to tell whether a second run was the same."""

    samples: int
    rates: int
    random: int
    on_gpu: bool
    moments: int | None = None  # a digest of the optimizer's state before the step, where there was time to take one
    loss: float = 0.0
    weights: tuple[float, ...] = ()  # a few of them, before the step
    update: tuple[float, ...] = ()  # of those


def differences(then: Step, now: Step, is_first: bool) -> list[str]:
    """The parts in which a step differs from its first run, in words. `is_first` means the first after a resume.

    On a CPU that step's loss must be much closer, as it follows from the restored state alone.
    """
    tolerance = _FIRST_LOSS_TOLERANCE if is_first and not now.on_gpu else _LOSS_TOLERANCE
    is_same_loss = math.isclose(then.loss, now.loss, rel_tol=tolerance, abs_tol=tolerance / 10)
    verdicts = {
        "the optimizer's state": None in (then.moments, now.moments) or then.moments == now.moments,
        "the samples": then.samples == now.samples,
        RATES: then.rates == now.rates,
        RANDOM: then.random == now.random,
        LOSS: is_same_loss or not math.isfinite(then.loss),  # a fault of the machine need not come again
        UPDATE: _is_same_update(then, now),
    }
    return [part for part, is_same in verdicts.items() if not is_same]


def _is_same_update(then: Step, now: Step) -> bool:
    """Whether most of the update's numbers are close.

    Where a gradient is nearly zero, Adam makes a full step of noise.
    """
    pairs = [(a, b) for a, b in zip(then.update, now.update, strict=False) if (a or b) and math.isfinite(a)]
    far = sum(not math.isclose(a, b, rel_tol=_UPDATE_TOLERANCE) for a, b in pairs)
    return len(pairs) < _FEWEST_NUMBERS or 2 * far <= len(pairs)
