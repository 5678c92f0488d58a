"""Training that goes wrong by itself: where NaN began, and a failure that comes back at the same place."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import Budget, Cause, Fault, Plan

_NAN_SEEN_WITHIN_STEPS = 8  # quick steps are not each looked at
_RAISES_KEPT = 8


def earliest(causes: Iterable[Cause | None]) -> Cause | None:
    """The report of the rank on which NaN began.

    Gradients carry NaN to every rank, so a rank whose own loss was not finite goes before the others.
    """
    told = [cause for cause in causes if cause]
    return min(told, key=lambda it: (it.secondary, it.step or 0, it.rank or 0), default=None)


def remember(plan: Plan, cause: Cause, budget: Budget) -> Budget:
    """Return the budget with this failure noted in it, so that the next can be compared with it."""
    raises = (*budget.own_raises, cause.raised_by)[-_RAISES_KEPT:] if cause.raised_by else budget.own_raises
    return replace(budget, last_fault=_fault_of(plan, cause), own_raises=raises)


def repetition(plan: Plan, cause: Cause) -> str:
    """A sentence for the user if this failure is the same as the last and at the same place, or else ""."""
    last, fault = plan.budget.last_fault, _fault_of(plan, cause)
    if not (last and fault and last.what == fault.what):
        return ""
    if abs(last.place - fault.place) > _NAN_SEEN_WITHIN_STEPS * (last.is_step_rough or fault.is_step_rough):
        return ""
    place = f"step {cause.step}" if cause.step is not None else f"collective {cause.collective}"
    what = "NaN came back at the same step" if cause.not_finite else "the same failure came back at the same place"
    return f"{what} ({place}), so the cause is likely to be in the data or the settings, and not in the machines"


def reason_to_stop(plan: Plan, cause: Cause) -> str:
    """Why a restart would be of no use, whatever the budget allows, or else ""."""
    if cause.not_finite and (again := repetition(plan, cause)):
        return f"not restarting: {again}; the last finite state is the newest checkpoint"
    if plan.config.autosave and cause.raised_by in plan.budget.own_raises:
        # Snapshots are progress, so without this a loss watchdog would be overruled until the run "succeeds".
        again = repetition(plan, cause)
        return f"{again}{'; ' * bool(again)}not restarting: the script has twice decided to stop, at {cause.raised_by}"
    return ""


def _fault_of(plan: Plan, cause: Cause) -> Fault | None:
    """A fingerprint of this failure, or None if too little is known of it.

    Numbers in the exception's text are ignored. Collectives are counted from the start of each generation, so a failure
    that is placed by them matches only one that resumed from the same checkpoint.
    """
    place = cause.collective if cause.step is None else cause.step
    if place is None or not (cause.exception or cause.not_finite):
        return None
    what = re.sub(r"[\d.]+", "#", cause.exception), cause.not_finite, plan.source if cause.step is None else ""
    return Fault(what=zlib.crc32(repr(what).encode()) >> 1, place=place, is_step_rough=cause.is_step_rough)
