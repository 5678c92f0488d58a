"""Choosing among the complete saves of several series. No file moves because of this, so names may guide it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.contents import Contents
from ftrun.checkpoint.inspect.judge import Judge, Verdict
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.pickles import ABSENT
from ftrun.checkpoint.inspect.series import is_model
from ftrun.ledger import Ledger

LISTED = 3
MEGATRONS_STATE = "latest_train_state.pt"  # it goes with the tracker, and is no checkpoint


def choose(judges: Sequence[Judge], ledger: Ledger, by_pattern: bool) -> list[Verdict]:
    """The one to resume from, and a few to fall back on."""
    has_numbered = any(judge.series.is_numbered and is_resumable(judge, False, by_pattern) for judge in judges)
    tops = [
        (judge, top) for judge in judges if is_resumable(judge, has_numbered, by_pattern) for top in judge.complete(1)
    ]

    def better(first: tuple[Judge, Verdict], second: tuple[Judge, Verdict]) -> tuple[Judge, Verdict]:
        return second if _outranks(second[1], first[1], ledger) else first

    numbered, others = ([pair for pair in tops if pair[0].series.is_numbered == wanted] for wanted in (True, False))
    finalists = [functools.reduce(better, pairs) for pairs in (numbered, others) if pairs]
    if not finalists:
        return []
    judge, top = functools.reduce(better, finalists)
    if judge.series.is_numbered:
        return judge.complete(LISTED)
    fallbacks = finalists[0][0].complete(LISTED - 1) if numbered else []
    return [top, *(verdict for verdict in fallbacks if _fullness(verdict) >= _fullness(top))]


def is_resumable(judge: Judge, has_numbered: bool, by_pattern: bool) -> bool:
    """False for the best model, for EMA weights, and for model.pt where that is an export."""
    main = judge.series.main
    if by_pattern or main.name.is_best:
        return by_pattern
    if main.name.is_companion and (main.name.is_optimizer or not main.name.is_resumable):
        return False
    if judge.series.is_numbered or main.name.is_resumable or main.is_dir:
        return not (has_numbered and main.path == MEGATRONS_STATE)
    has_optimizer = any(_usable(verdict).has_optimizer for verdict in judge.complete(1))
    return has_optimizer or (is_model(main) and not has_numbered)


def _usable(verdict: Verdict) -> Contents:
    return verdict.usable or verdict.found


def _fullness(verdict: Verdict) -> tuple[bool, bool]:
    found = _usable(verdict)
    is_sure = verdict.candidate.main.name.likelihood is Likelihood.CHECKPOINT or verdict.candidate.main.name.is_last
    return found.has_optimizer, is_sure or found.has_optimizer or found.layout is not None


def _outranks(first: Verdict, second: Verdict, ledger: Ledger) -> bool:
    if _fullness(first) != _fullness(second):
        return _fullness(first) > _fullness(second)
    if first.candidate.main.name.is_last != second.candidate.main.name.is_last:
        last, other = (first, second) if first.candidate.main.name.is_last else (second, first)
        return _is_followed(last, other, ledger) == (last is first)
    if first.is_ours != second.is_ours:
        return first.is_ours
    if bool(first.candidate.order) != bool(second.candidate.order) and _are_one_save(first, second):
        return bool(first.candidate.order)
    lead = _usable(first).lead_over(_usable(second))
    is_beside_a_series = any(not verdict.candidate.order or _is_hpc(verdict) for verdict in (first, second))
    if lead and is_beside_a_series and not first.is_ours:
        return lead > 0
    return _likelihood(first, ledger) > _likelihood(second, ledger)


def _likelihood(verdict: Verdict, ledger: Ledger) -> tuple[object, ...]:
    main, found = verdict.candidate.main, _usable(verdict)
    is_sure = main.is_dir or main.name.series.endswith(names.SURE_SUFFIXES)
    place = _place(verdict, ledger)
    return is_sure, bool(found.counters), place, bool(main.name.order), main.name.counts_steps, found.saved_at


def _is_followed(last: Verdict, other: Verdict, ledger: Ledger) -> bool:
    """last.ckpt is a pointer: it yields only to a save that was seen to come after it."""
    if other.candidate.order and _are_one_save(last, other):
        return last.is_ours and not other.is_ours
    if _is_hpc(other) and (_usable(other).lead_over(_usable(last)) or 0) > 0:
        return False
    if other.save is None or _place(other, ledger) < _place(last, ledger):
        return True
    if last.defect:
        return False
    if _usable(last).counters and not _usable(other).counters:
        return True
    is_users_doing = not other.is_ours and last.found.saved_at > other.save.saved_at
    return other.save.under_way or is_users_doing


def _place(verdict: Verdict, ledger: Ledger) -> int:
    """Among the saves that were seen. What is put back has the place of the save that it came from."""
    saves = ledger.saves_of(verdict.candidate.names)
    saves = [save for save in saves if not save.under_way] if verdict.safe else [verdict.save] if verdict.save else []
    return ledger.saves.index(saves[-1]) if saves else -1


def _are_one_save(first: Verdict, second: Verdict) -> bool:
    one, other = _usable(first), _usable(second)
    if one.counters and one.counters[-1] != ABSENT:
        return one.counters == other.counters
    digests = [sorted(file.content.digest for file in found.files.values()) for found in (one, other)]
    return all(digests[0]) and digests[0] == digests[1]


def _is_hpc(verdict: Verdict) -> bool:
    """Lightning's save at Slurm's warning, numbered by how often that came."""
    return verdict.candidate.main.name.series.startswith("hpc_ckpt")
