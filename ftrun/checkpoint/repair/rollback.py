"""What lies beyond the user's --resume-from."""

from __future__ import annotations

from collections.abc import Sequence

from ftrun.checkpoint.inspect.choice import is_resumable
from ftrun.checkpoint.inspect.contents import Contents
from ftrun.checkpoint.inspect.judge import Judge, Verdict
from ftrun.checkpoint.inspect.series import Candidate
from ftrun.ledger import Ledger


def beyond(
    start: Verdict | None, judges: Sequence[Judge], newest: Verdict | None, ledger: Ledger, by_pattern: bool
) -> list[Candidate]:
    """With no `start` in the folder, that is all of the run. Another experiment's series is no part of it."""
    has_numbered = any(judge.series.is_numbered for judge in judges)
    own = next((judge for judge in judges if start and start.candidate in judge.series.candidates), None)
    is_recorded_run = own is None or not own.series.kinds.isdisjoint(ledger.kinds)
    found: list[Candidate] = []
    for judge in judges:
        series = judge.series
        if start and judge is own:
            found += judge.ranked[: judge.ranked.index(start.candidate)]
            continue
        is_default = newest is not None and newest.candidate in series.candidates
        is_of_the_run = (
            (not series.is_numbered and (series.main.name.is_last or series.main.name.is_resumable))
            or series.main.name.series.startswith("hpc_ckpt")
            or (is_recorded_run and not series.kinds.isdisjoint(ledger.kinds))
            or ((is_default or newest is None or not newest.candidate.order) and not (start and start.candidate.order))
        )
        if is_of_the_run and is_resumable(judge, has_numbered, by_pattern):
            found += [it for it in judge.ranked if start is None or _is_later(judge.contents(it), start.found)]
    return found


def _is_later(found: Contents, start: Contents) -> bool:
    lead = found.lead_over(start)
    if found.candidate.main.name.is_last:  # a script that loads it must land on the same save
        return lead != 0
    return found.saved_at > start.saved_at if lead is None else lead > 0
