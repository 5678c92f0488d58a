"""What may be done to the folder so that a script finds the agreed save. Each repair cites what allows it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ftrun.checkpoint.inspect.choice import MEGATRONS_STATE
from ftrun.checkpoint.inspect.judge import Judge, Verdict
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.pointers import Pointer
from ftrun.checkpoint.inspect.series import Candidate
from ftrun.words import duration


@dataclass(frozen=True)
class Repair:
    action: Literal["put back", "copy", "point", "set aside"]
    name: str
    reason: str
    entries: tuple[str, ...] = ()  # to be set aside
    sources: Mapping[str, str] = field(default_factory=dict)  # for each file to be replaced, where the other is
    target: str = ""  # what it is to name, be a copy of, or go back to
    is_stale: bool = False


def plan_repairs(
    judges: Sequence[Judge],
    pointers: Sequence[Pointer],
    keep: Verdict | None,
    unwanted: Sequence[tuple[Candidate, str]] = (),
    only_ours: bool = False,
    is_users_choice: bool = False,
) -> list[Repair]:
    """`unwanted` are complete saves that must go all the same, each with the reason."""
    repairs = [
        repair for judge in judges for verdict in _torn(judge, keep, only_ours) for repair in _mend(verdict, keep)
    ]
    for candidate, reason in unwanted:
        repairs = [repair for repair in repairs if repair.name != candidate.name]
        repairs.append(_withdraw(candidate, reason, keep))
    leaving = {name for repair in repairs if repair.action == "set aside" for name in repair.entries}
    for pointer in pointers:
        mended = list(_mend_pointer(pointer, judges, keep, leaving, only_ours))
        repairs += mended or (_aim(pointer, judges, keep) if is_users_choice and keep else [])
    if any(name.startswith("iter_") for name in leaving):  # it outranks the tracker, and may be a save ahead
        states = (judge.series.main.path for judge in judges if judge.series.main.path == MEGATRONS_STATE)
        repairs += [Repair("set aside", name, "it is of a save that is set aside", (name,)) for name in states]
    # What is set aside goes last: it is the evidence that the rest is needed.
    return sorted(repairs, key=lambda repair: repair.action == "set aside")


def _torn(judge: Judge, keep: Verdict | None, only_ours: bool) -> Iterator[Verdict]:
    """Of what was found, only the newest, and only in a series that a script may resume from."""
    name = judge.series.main.name
    is_chosen = keep is None or keep.candidate in judge.series.candidates
    may_move_found = (
        not only_ours and (is_chosen or name.is_last or name.likelihood is Likelihood.CHECKPOINT) and not name.is_best
    )
    for verdict in judge.verdicts():
        was_seen = verdict.is_ours or (verdict.save is not None and verdict.save.under_way and not only_ours)
        if (verdict.movable or verdict.safe) and (was_seen or may_move_found or (verdict.safe and verdict == keep)):
            yield verdict
        if verdict.usable:
            return


def _mend(verdict: Verdict, keep: Verdict | None) -> Iterator[Repair]:
    candidate, reason = verdict.candidate, f"torn: {verdict.defect}"
    is_kept = keep is not None and keep.candidate == candidate
    if not is_kept and keep and _can_be_copy_of(candidate, keep, verdict):
        yield _withdraw(candidate, reason, keep)
    elif verdict.safe:
        safe, live = verdict.safe.contents, verdict.found.paths
        sources = {name: path for name, path in safe.paths.items() if path != live.get(name)}
        extra = tuple(name for name in verdict.found.files if name not in safe.paths) if verdict.movable else ()
        age = f"the save of {duration(max(time.time() - safe.saved_at, 0))} ago"
        reason = reason if verdict.movable else verdict.defect
        yield Repair("put back", candidate.name, reason, extra, sources, age, verdict.safe.is_stale)
    else:
        yield Repair("set aside", candidate.name, reason, verdict.movable)


def _withdraw(candidate: Candidate, reason: str, keep: Verdict | None) -> Repair:
    if keep and keep.usable and _can_be_copy_of(candidate, keep):
        source = keep.usable.paths[keep.candidate.name]
        return Repair("copy", candidate.name, reason, (), {candidate.name: source}, keep.candidate.name)
    return Repair("set aside", candidate.name, reason, tuple(candidate.names))


def _can_be_copy_of(last: Candidate, keep: Verdict, torn: Verdict | None = None) -> bool:
    """last.ckpt is a pointer by way of a copy."""
    are_files = all(len(it.entries) == 1 and not it.main.is_dir for it in (last, keep.candidate))
    same_format = os.path.splitext(last.name)[1] == os.path.splitext(keep.candidate.name)[1]
    held_more = bool(torn and (torn.safe.contents if torn.safe else torn.found).has_optimizer)
    loses_state = held_more and not keep.found.has_optimizer
    return last.main.name.is_last and are_files and same_format and not loses_state and not keep.safe


def _mend_pointer(
    pointer: Pointer, judges: Sequence[Judge], keep: Verdict | None, leaving: set[str], only_ours: bool
) -> Iterator[Repair]:
    for judge in (judge for judge in judges if judge.series.is_numbered):
        named = next(filter(pointer.names_it, judge.series.candidates), None)
        staying = [verdict for verdict in judge.complete(3) if verdict.candidate.name not in leaving]
        target = keep if keep and keep.candidate in judge.series.candidates else next(iter(staying), None)
        if named and named.name in leaving:
            reason = f"it names {pointer.target}, which is set aside"
        elif target and target == keep and (target.is_ours or not only_ours) and pointer.is_cut(judge.series):
            reason = "it is cut short" if pointer.target else "it is empty"
        else:
            continue
        name = pointer.entry.path
        if target:
            yield Repair("point", name, reason, target=pointer.target_for(target.candidate))
        else:
            yield Repair("set aside", name, reason, (name,))
        return


def _aim(pointer: Pointer, judges: Sequence[Judge], keep: Verdict) -> list[Repair]:
    series = (judge.series.candidates for judge in judges if keep.candidate in judge.series.candidates)
    if any(pointer.names_it(other) for other in next(series, ()) if other != keep.candidate):
        target = pointer.target_for(keep.candidate)
        return [Repair("point", pointer.entry.path, "--resume-from names another", target=target)]
    return []
