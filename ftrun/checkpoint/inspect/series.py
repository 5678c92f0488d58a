"""From a folder's entries to series of candidates, by names alone."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.listing import Entry
from ftrun.checkpoint.inspect.names import Likelihood

_MAX_SERIES = 8  # of numbered ones, and again of the others
_MODEL = re.compile(r"(model|state|weights|train(ing|er)?_state)([-_]rank[-_=]?\*)?\.(pt|pth|ckpt)")


@dataclass(frozen=True)
class Candidate:
    """What may be one checkpoint: a folder, or files that belong together. The main one comes first."""

    entries: tuple[Entry, ...]

    @property
    def main(self) -> Entry:
        return self.entries[0]

    @property
    def name(self) -> str:
        return self.main.path

    @property
    def names(self) -> list[str]:
        return [entry.path for entry in self.entries]

    @property
    def order(self) -> tuple[int, ...]:
        return self.main.name.order


@dataclass(frozen=True)
class Series:
    """Saves of one kind, the highest number first. A name that is overwritten is a series of one."""

    main: Entry  # stands for how they are named
    kinds: frozenset[str]
    candidates: tuple[Candidate, ...]

    @property
    def key(self) -> str:
        return kind_of(self.main)

    @property
    def is_numbered(self) -> bool:
        return bool(self.main.name.order)


def kind_of(entry: Entry) -> str:
    return os.path.join(os.path.dirname(entry.path).partition("=")[0], entry.name.series) + "/" * entry.is_dir


def is_model(entry: Entry) -> bool:
    """model.pt and the like: the checkpoint of a script that has no other."""
    return bool(_MODEL.fullmatch(entry.name.series))


def may_be_checkpoint(entry: Entry) -> bool:
    name = entry.name
    if name.likelihood is Likelihood.OTHER:
        return name.is_best and not entry.is_dir and name.series.endswith(names.SURE_SUFFIXES)
    if entry.is_dir:
        return bool(name.order) or (name.is_resumable and not name.series.endswith("s"))  # checkpoints/ holds many
    if name.series.endswith(names.SURE_SUFFIXES):
        return True
    return name.series.endswith(names.SUFFIXES) and (name.likelihood > Likelihood.UNKNOWN or name.is_companion)


def find_series(entries: Iterable[Entry], written: Collection[str], by_pattern: bool) -> list[Series]:
    """`written` has the kinds that one job was seen to save, which may therefore belong together."""
    numbered, unnumbered = defaultdict(list), defaultdict(list)
    for entry in entries:
        if entry.name.order and (by_pattern or may_be_checkpoint(entry)):
            numbered["" if by_pattern else kind_of(entry)].append(entry)
        elif not entry.is_link and (by_pattern or may_be_checkpoint(entry)):
            unnumbered[kind_of(entry)].append(entry)
    found = [(members, _by_number(members)) for members in _join(numbered, written)]
    for members in _join(unnumbered, written):
        newest = max(entry.name.version for entry in members if entry.name.series == members[0].name.series)
        current = [entry for entry in members if entry.name.series != members[0].name.series]
        current += [entry for entry in members if entry not in current and entry.name.version == newest]
        found.append((members, [_together(current)]))
    return [Series(members[0], frozenset(map(kind_of, members)), tuple(candidates)) for members, candidates in found]


def _join(by_kind: dict[str, list[Entry]], written: Collection[str]) -> list[list[Entry]]:
    waiting = sorted(by_kind.values(), key=lambda members: _precedence(members[0]))
    joined: list[list[Entry]] = []
    while waiting:
        main, *others = waiting
        members, waiting = list(main), []
        is_wanted = len(joined) < _MAX_SERIES or kind_of(main[0]) in written
        for other in others:
            if is_wanted and _saved_together(main, other, written):
                members += other
            elif len(joined) + 1 < _MAX_SERIES or kind_of(other[0]) in written or other[0].name.is_companion:
                waiting.append(other)
        if is_wanted:
            joined.append(members)
    return joined


def _by_number(entries: list[Entry]) -> list[Candidate]:
    by_position: dict[tuple[tuple[int, ...], int], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_position[entry.name.order, entry.name.version].append(entry)
    return [candidate for position in sorted(by_position, reverse=True) for candidate in _split(by_position[position])]


def _split(entries: list[Entry]) -> list[Candidate]:
    """Names that differ only in a measurement are several saves of one epoch."""
    if len(entries) == 1:
        return [Candidate((entries[0],))]
    alike = Counter((entry.name.series, entry.name.rank) for entry in entries if not entry.name.shards)
    by_measure = defaultdict(list)
    for entry in entries:
        if alike[entry.name.series, entry.name.rank] > 1:
            by_measure[re.sub(r"rank[-_=]?\d+|[a-z_]", "", entry.path.lower())].append(entry)
    if not by_measure:
        return [_together(entries)]
    shared = [entry for entry in entries if alike[entry.name.series, entry.name.rank] <= 1]
    first, *rest = by_measure.values()
    return [_together(first + shared), *map(_together, rest)]


def _together(entries: list[Entry]) -> Candidate:
    return Candidate(tuple(sorted(entries, key=_precedence)))


def _precedence(entry: Entry) -> tuple[bool, bool, int, bool, bool, str, int, str]:
    name = entry.name
    is_unsure = not entry.is_dir and not name.series.endswith(names.SURE_SUFFIXES)
    likelihood = name.is_companion, is_unsure, -name.likelihood, not name.is_resumable, not is_model(entry)
    return *likelihood, name.series, name.rank or 0, entry.path


def _saved_together(main: list[Entry], other: list[Entry], written: Collection[str]) -> bool:
    first, second = main[0], other[0]
    are_alike = first.is_dir == second.is_dir and len(first.name.order) == len(second.name.order)
    if not are_alike or os.path.dirname(first.path) != os.path.dirname(second.path):
        return False
    if first.name.is_best != second.name.is_best or first.name.is_last != second.name.is_last:
        return False
    seen = [kind_of(entry) in written for entry in (first, second)]
    if not first.name.order:
        return not first.is_dir and (second.name.is_companion or (all(seen) and first.name.is_last))
    if re.sub(r"\d", "", first.name.series) == re.sub(r"\d", "", second.name.series):
        return False  # seed1_epoch3.pt and seed2_epoch3.pt are two runs
    ours, theirs = ({entry.name.order for entry in members} for members in (main, other))
    our_newest, their_newest = max(ours), max(theirs)
    ahead, behind = sum(order > our_newest for order in theirs), sum(order > their_newest for order in ours)
    if second.name.is_companion:
        return ahead <= 1
    if first.is_dir or first.name.counts_steps != second.name.counts_steps or ours.isdisjoint(theirs):
        return False
    return (ahead <= 1 and behind <= 1) if all(seen) else (not any(seen) and our_newest == their_newest)
