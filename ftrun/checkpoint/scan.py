"""One read-only look at the whole folder: the numbered series, the overwritten checkpoint, and the pointers."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from dataclasses import dataclass, field, replace

from ftrun.checkpoint import layouts, names, overwritten, series, staging
from ftrun.checkpoint.inspection import Inspection, inspect, locate
from ftrun.checkpoint.judge import Judge, Judged
from ftrun.checkpoint.names import Sound
from ftrun.checkpoint.pointers import Pointer, find_pointers
from ftrun.checkpoint.safe_copy import SafeCopy
from ftrun.checkpoint.series import Candidate, Entry

_INNER_FOLDER = "checkpoints"  # Accelerate's, inside its project folder
_MAX_EXTRAS = 8
_MAX_HINTS = 3
_MAX_PEEKED = 64
_HINT = re.compile(r"ckpt|checkpoint|snapshot|lightning_logs|\.(distcp|npz|h5|keras|msgpack|joblib|pt|pth|safetensors)")
_EVEN_SO = r"best|final|lightning|ckpt|checkpoint|epoch[-_=]?\d+\.\d"
_NO_HINT = (".log", ".txt", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".py", ".png", ".tmp", ".tmp_write", ".lock")


@dataclass
class Overwritten:
    found: Inspection
    defect: str | None
    is_half: bool = False  # each file is whole, but only some are of the last save
    usable: Inspection | None = None  # itself or its safe copy, if that is the newest checkpoint
    paths: dict[str, str] = field(default_factory=dict)  # of the usable one's files


@dataclass
class Scan:
    numbered: Judged = field(default_factory=Judged)
    other_torn: list[tuple[Inspection, str]] = field(default_factory=list)
    overwritten: Overwritten | None = None
    pointers: list[Pointer] = field(default_factory=list)
    unrecognised: tuple[str, ...] = ()
    is_checkpointers: bool = False

    @property
    def torn(self) -> list[tuple[Inspection, str]]:
        return self.numbered.torn + self.other_torn

    @property
    def whole(self) -> list[Inspection]:
        return ([self.overwritten.usable] if self.overwritten and self.overwritten.usable else []) + self.numbered.whole

    @property
    def broken(self) -> list[Inspection]:
        rolling = [self.overwritten.found] if self.overwritten and self.overwritten.defect else []
        return rolling + [found for found, _ in self.torn]

    @property
    def is_empty(self) -> bool:
        return not (self.numbered.candidates or self.other_torn or self.overwritten or self.pointers)


class Scanner:
    def __init__(self, root: str, pattern: str | None, safe_copy: SafeCopy) -> None:
        self.judge = Judge(root, any_format=pattern is not None)
        self._root = root
        self._pattern = pattern
        self._safe_copy = safe_copy

    def scan(self, reach: str = "") -> Scan:
        listed = series.list_entries(self._root)
        if self._pattern:
            matching = series.list_matching(self._root, self._pattern)
            self.judge.note_listing([entry.path for entry in (*listed, *matching)])
            scan = self._scan(listed, matching, reach)
        elif staging.is_claimed(self._root):
            own = [entry for entry in listed if entry.is_dir and staging.is_own_name(entry.path)]
            self.judge.note_listing([entry.path for entry in own])
            return replace(self._scan(own, own, reach), is_checkpointers=True)
        else:
            has_inner = any(entry.path == _INNER_FOLDER and entry.is_dir and not entry.is_link for entry in listed)
            inner = series.list_entries(self._root, _INNER_FOLDER) if has_inner else []
            self.judge.note_listing([entry.path for entry in (*listed, *inner)])
            scan = self._scan(listed, listed, reach)
            if inner and not scan.numbered.candidates:
                deeper = self._scan(inner, inner, reach)
                scan = scan if deeper.is_empty else deeper
            listed = [entry for entry in listed if not (has_inner and entry.path == _INNER_FOLDER)] + inner
        if scan.is_empty:
            scan.unrecognised = tuple(sorted(entry.path for entry in listed if self._hints(entry))[:_MAX_HINTS])
        return scan

    def _scan(self, listed: list[Entry], eligible: list[Entry], reach: str) -> Scan:
        pointers = find_pointers(self._root, listed)
        numbers = {os.path.basename(pointer.entry.path): pointer.number for pointer in pointers}
        pointer_paths = {pointer.entry.path for pointer in pointers}
        eligible = [entry for entry in eligible if entry.path not in pointer_paths]
        rolling = overwritten.find_overwritten(eligible, by_pattern=bool(self._pattern))
        scan = Scan()
        for candidates in self._series(eligible, reach):
            sounds_right = bool(self._pattern) or candidates[0].main.name.sound > Sound.UNKNOWN
            if not sounds_right and (scan.numbered.candidates or (rolling and overwritten.is_resumable(rolling.main))):
                continue
            if scan.numbered.whole:
                if candidates[0].main.name.sound is Sound.CHECKPOINT:
                    scan.other_torn += self._cut(candidates[:1])
            elif (judged := self.judge.judge(candidates, numbers.get, reach)).candidates:
                scan.other_torn += [(found, why) for found, why in scan.numbered.torn if found.files]
                scan.numbered = judged
        scan.overwritten = self._overwritten(rolling, scan.numbered)
        if not self._pattern:
            taken = rolling.entries if rolling and scan.overwritten else ()
            extras = [Candidate((entry,)) for entry in eligible if _is_extra(entry) and entry not in taken]
            scan.other_torn += self._cut(sorted(extras, key=lambda extra: extra.order, reverse=True)[:_MAX_EXTRAS])
        known = {entry.name.series for candidate in scan.numbered.candidates[:3] for entry in candidate.entries}
        is_numbered = scan.numbered.candidates or not scan.overwritten
        scan.pointers = [pointer for pointer in pointers if is_numbered and pointer.belongs_to(known, self._root)]
        return scan

    def _series(self, entries: list[Entry], reach: str) -> list[list[Candidate]]:
        """The likeliest first."""
        if self._pattern:
            return list(filter(None, [series.group(entry for entry in entries if entry.name.order)]))

        def likelihood(candidates: list[Candidate]) -> tuple[bool, bool, bool, int, bool, float]:
            main = candidates[0].main
            is_sure = main.is_dir or main.name.series.endswith(names.SURE_SUFFIXES)
            try:
                modified = os.lstat(os.path.join(self._root, main.path)).st_mtime
            except FileNotFoundError:
                modified = 0
            is_wanted = any(candidate.name == reach for candidate in candidates)
            return is_wanted, not main.name.is_companion, is_sure, main.name.sound, main.name.counts_steps, modified

        found = series.find_series(entries)
        return sorted(found, key=likelihood, reverse=True) if len(found) > 1 else found

    def _cut(self, candidates: list[Candidate]) -> list[tuple[Inspection, str]]:
        """Checkpoints that we would not resume from, such as model-best.pt, but that a script may still load."""
        inspected = (self.judge.inspect(candidate) for candidate in candidates if not candidate.main.is_dir)
        return [(found, found.damage) for found in inspected if found.damage and _is_ours(found)]

    def _overwritten(self, candidate: Candidate | None, numbered: Judged) -> Overwritten | None:
        if not candidate or (numbered.candidates and not overwritten.is_resumable(candidate.main)):
            return None
        if numbered.candidates and candidate.main.is_dir:
            return None
        found = self.judge.inspect(candidate)
        paths = locate(self._root, candidate)
        copied = self._safe_copy.files()
        copy = None
        essential = {os.path.basename(entry.path) for entry in overwritten.essential(candidate)}
        if not candidate.main.is_dir and essential <= copied.keys():
            copy = inspect(candidate, copied, self.judge.reader, any_format=True)
        holds_many = candidate.main.is_dir and found.layout not in layouts.LAYOUTS and not self._pattern
        if holds_many or not (copy or _is_ours(found)):
            return None
        result = Overwritten(found, found.damage or found.lack)
        if copy and not result.defect and self.judge.world_size is not None:
            result.defect = overwritten.half_overwritten(found, copy)
            result.is_half = bool(result.defect)
        usable, paths = (copy, copied) if result.defect else (found, paths)
        is_tracker = candidate.name == "latest_train_state.pt" and bool(numbered.candidates)  # Megatron's
        if (
            usable
            and usable.is_whole
            and not is_tracker
            and (not numbered.whole or _is_ahead(usable, numbered.whole[0]))
        ):
            result.usable, result.paths = usable, paths
        return result

    def _hints(self, entry: Entry) -> bool:
        name = os.path.basename(entry.path).lower()
        if name.endswith(_NO_HINT) or (entry.name.sound is Sound.OTHER and not re.search(_EVEN_SO, name)):
            return False
        if not (_HINT.search(name) or (entry.name.order and entry.name.sound > Sound.UNKNOWN)):
            return entry.is_dir and _holds_checkpoints(os.path.join(self._root, entry.path))
        return not entry.is_dir or bool(series.scan_dir(os.path.join(self._root, entry.path)))


def _holds_checkpoints(folder: str) -> bool:
    """As when --checkpoint-dir is one level too high."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        inside = (names.parse(each.name) for each in itertools.islice(entries, _MAX_PEEKED))
        return any(name.sound is Sound.CHECKPOINT and name.series.endswith(names.SURE_SUFFIXES) for name in inside)
    return False


def _is_ahead(first: Inspection, second: Inspection) -> bool:
    lead = first.lead_over(second)
    return lead > 0 if lead else first.counter_kinds > second.counter_kinds


def _is_ours(found: Inspection) -> bool:
    is_empty = not any(file.size_bytes for file in found.files.values())
    return found.has_tensors or (is_empty and found.candidate.name.endswith(names.SURE_SUFFIXES))


def _is_extra(entry: Entry) -> bool:
    is_file = not entry.is_dir and not entry.is_link and entry.name.series.endswith(names.SURE_SUFFIXES)
    is_best = "best" in entry.name.series and entry.name.sound is Sound.OTHER
    return is_file and (is_best or (not entry.name.order and overwritten.is_last(entry)))
