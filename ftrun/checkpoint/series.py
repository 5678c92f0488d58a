"""From a folder's listing to series of candidates, by names alone."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ftrun.checkpoint import names
from ftrun.checkpoint.names import Name, Sound

_MAX_SERIES = 8


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # inside the folder
    name: Name
    is_dir: bool
    is_link: bool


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
    def order(self) -> tuple[int, ...]:
        return self.main.name.order


def scan_dir(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except FileNotFoundError:
        return []


def list_entries(root: str, inside: str = "") -> list[Entry]:
    prefix = os.path.join(inside, "")
    return [
        Entry(prefix + found.name, names.parse(found.name), found.is_dir(), found.is_symlink())
        for found in scan_dir(os.path.join(root, inside))
        if not found.name.startswith(".")
    ]


def list_matching(root: str, pattern: str) -> list[Entry]:
    """Unlike glob, this raises on a folder that it cannot read, and follows no link out of the root."""
    *folders, last = [segment for segment in pattern.split("/") if segment not in ("", ".")]
    places = [""]
    for segment in folders:
        inner = (entry for place in places for entry in _matching(root, place, segment))
        places = [entry.path for entry in inner if entry.is_dir and not entry.is_link]
    return [_numbered_anyhow(entry) for place in places for entry in _matching(root, place, last)]


def _matching(root: str, place: str, segment: str) -> list[Entry]:
    return [entry for entry in list_entries(root, place) if fnmatch.fnmatchcase(os.path.basename(entry.path), segment)]


def _numbered_anyhow(entry: Entry) -> Entry:
    if entry.name.order or entry.name.rank is not None:
        return entry
    order = names.parse(entry.path).order or tuple(map(int, re.findall(r"\d{1,18}", entry.path)))
    return dataclasses.replace(entry, name=dataclasses.replace(entry.name, order=order))


def find_series(entries: Iterable[Entry]) -> list[list[Candidate]]:
    """Each series newest first, joined with those that are saved along with it."""
    by_series: dict[tuple[str, bool], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.name.order and _may_be_checkpoint(entry):
            by_series[entry.name.series, entry.is_dir].append(entry)
    waiting = sorted(by_series.values(), key=lambda members: _precedence(members[0]))
    found: list[list[Candidate]] = []
    while waiting and len(found) < _MAX_SERIES:
        main, *others = waiting
        joined, waiting = list(main), []
        for other in others:
            if _saved_together(main, other):
                joined += other
            else:
                waiting.append(other)
        if not (found and main[0].name.is_companion):
            found.append(group(joined))
    return found


def group(entries: Iterable[Entry]) -> list[Candidate]:
    by_position: dict[tuple[tuple[int, ...], int], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_position[entry.name.order, entry.name.version].append(entry)
    newest_first = (by_position[position] for position in sorted(by_position, reverse=True))
    return [together(members) for members in newest_first]


def together(entries: list[Entry]) -> Candidate:
    return Candidate(tuple(sorted(entries, key=_precedence) if len(entries) > 1 else entries))


def _may_be_checkpoint(entry: Entry) -> bool:
    if entry.name.sound is Sound.OTHER:
        return False
    if entry.is_dir or entry.name.series.endswith(names.SURE_SUFFIXES):
        return True
    return entry.name.series.endswith(names.SUFFIXES) and (entry.name.sound > Sound.UNKNOWN or entry.name.is_companion)


def _precedence(entry: Entry) -> tuple[bool, bool, int, str, int, str]:
    name = entry.name
    is_unsure = not entry.is_dir and not name.series.endswith(names.SURE_SUFFIXES)
    return name.is_companion, is_unsure, -name.sound, name.series, name.rank or 0, entry.path


def _saved_together(main: list[Entry], other: list[Entry]) -> bool:
    first, second = main[0], other[0]
    if first.is_dir != second.is_dir or len(first.name.order) != len(second.name.order):
        return False
    if re.sub(r"\d", "", first.name.series) == re.sub(r"\d", "", second.name.series):
        return False  # seed1_epoch3.pt and seed2_epoch3.pt are two runs
    ours, theirs = ({entry.name.order for entry in members} for members in (main, other))
    our_newest, their_newest = max(ours), max(theirs)
    ahead, behind = sum(order > our_newest for order in theirs), sum(order > their_newest for order in ours)
    if second.name.is_companion:
        return ahead <= 1
    same_units = first.name.counts_steps == second.name.counts_steps
    return not first.is_dir and same_units and ahead <= 1 and behind <= 1 and not ours.isdisjoint(theirs)
