"""Which saves of one series are complete.

Names and neighbours cannot tell a torn save from an unusual one, but time can: only a save that was under way when
its ranks died can be torn. So that one is compared with the saves before it. Any other is complete unless its own
format proves otherwise, and a flaw that the older saves share proves nothing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.contents import Contents, Flaw, Inspector, Weight, holds_state, unfinished_mark
from ftrun.checkpoint.inspect.listing import scan_dir
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.pointers import Pointer
from ftrun.checkpoint.inspect.safe_versions import SafeVersion, find_safe_version
from ftrun.checkpoint.inspect.series import Candidate, Series
from ftrun.checkpoint.record import FileSet
from ftrun.ledger import Ledger, Save

COMPARED = 3  # earlier saves
_MAX_JUDGED = 32
_OPTIMIZER_FILES = (*names.SURE_SUFFIXES, ".bin", "optimizer.pkl")
_SURELY_CHECKPOINT = re.compile("checkpoint|ckpt|snapshot")
_JUST_BEGUN = re.compile(r"(.*/)?(\.tmp\w*|[^/]*config\.json)")
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".jinja", ".tmp")
_DRAFT = re.compile(r"(?i)^[._]?(tmp|temp)[-_.]|[-_.](tmp|temp|part|partial|incomplete)\b")
_OF_A_RUN = re.compile(r"\.(ya?ml|log|out|err)$|tfevents|(^|/)checkpoints/")
_DATE = re.compile(r"(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d")


@dataclass(frozen=True)
class Evidence:
    """All that a judgement goes by, apart from the files."""

    job: str = ""
    ledger: Ledger = field(default_factory=Ledger)
    sets: Sequence[FileSet] = ()
    pointers: Sequence[Pointer] = ()
    fresh: bool = True

    def set_of(self, candidate: Candidate) -> FileSet | None:
        return next((saved for saved in self.sets if saved.name in candidate.names), None)


@dataclass(frozen=True)
class Verdict:
    found: Contents
    save: Save | None
    is_ours: bool
    defect: str = ""  # why it cannot be resumed from as it stands
    movable: tuple[str, ...] = ()  # the entries that this allows to be set aside
    safe: SafeVersion | None = None  # what can be put in its place

    @property
    def candidate(self) -> Candidate:
        return self.found.candidate

    @property
    def usable(self) -> Contents | None:
        return self.safe.contents if self.safe else None if self.defect else self.found


def shortfall(parts: dict[str, int], save: Save, earlier: Sequence[Save]) -> str:
    """What `save` lacks that each of the earlier ones wrote."""
    common = set.intersection(*(set(other.parts) for other in earlier)) if earlier else set()
    for part in sorted(common):
        name = names.parse(os.path.basename(part))
        if save.rewritten and name.is_companion and not (name.is_optimizer and part.endswith(_OPTIMIZER_FILES)):
            continue  # such as a run's options in opt.pkl, which are written once
        have, counts = parts.get(part, 0), [other.parts[part] for other in earlier]
        same_world = [other.parts[part] for other in earlier if other.world_size == save.world_size]
        is_per_rank = all(other.parts[part] == other.world_size > 1 for other in earlier)
        wanted = min(same_world) if same_world else save.world_size if is_per_rank else min(1, *counts)
        if have < wanted and save.rewritten:
            return f"{part} is left from the save before"
        if have < wanted:
            return f"it has {have} of the {wanted} {part} of earlier saves" if have else f"it has no {part} yet"
    return ""


def _missing_side_file(found: Contents, earlier: Sequence[Save]) -> str:
    usual = set.intersection(*(set(save.side_files) for save in earlier))
    missing = sorted(usual.difference(found.side_files())) if usual else []
    return f"it has no complete {missing[0]} yet" if missing else ""


class Judge:
    def __init__(self, series: Series, inspector: Inspector, evidence: Evidence) -> None:
        self.series, self._inspector, self._evidence = series, inspector, evidence
        self._contents: dict[str, Contents] = {}
        self._verdicts: dict[str, Verdict] = {}

    def contents(self, candidate: Candidate) -> Contents:
        if candidate.name not in self._contents:
            self._contents[candidate.name] = self._inspector.inspect(candidate, self._evidence.fresh)
        return self._contents[candidate.name]

    @cached_property
    def are_checkpoints(self) -> bool:
        """And not data, outputs, or the folders of whole runs."""
        if self._inspector.any_format:
            return True
        main, name = self.series.main, self.series.main.name
        newest = [self.contents(candidate) for candidate in self.ranked[:COMPARED]]
        was_state = any(map(self._evidence.set_of, self.ranked[:1]))
        has_tensors = was_state or any(found.has_tensors for found in newest)
        if main.is_dir and not has_tensors and any(map(_is_in_another_format, newest)):
            return False
        if main.is_dir and (was_state or any(found.layout for found in newest)):
            return name.likelihood is Likelihood.CHECKPOINT or not any(
                _is_a_run(found) for found in newest if not found.layout
            )
        if main.is_dir:
            return self._are_plain_folders(newest)
        if name.likelihood is Likelihood.CHECKPOINT or name.is_best or name.is_last or name.has_counter:
            is_empty = not any(file.size_bytes for found in newest for file in found.files.values())
            return has_tensors or (is_empty and name.series.endswith(names.SURE_SUFFIXES))
        return was_state or any(found.has_optimizer or (found.has_weights and name.order) for found in newest)

    def _are_plain_folders(self, newest: list[Contents]) -> bool:
        name = self.series.main.name
        if not name.order:  # latest/ is one checkpoint, and checkpoint/ may hold many
            return any(found.has_optimizer and not _is_a_run(found) for found in newest)
        if name.likelihood <= Likelihood.UNKNOWN:
            return False
        if name.likelihood is not Likelihood.CHECKPOINT or _DATE.search(self.series.main.path):
            if any(map(_is_a_run, newest)) or (not name.has_counter and _is_date_or_id(self.series.main.path)):
                return False
        if not _SURELY_CHECKPOINT.search(name.series):  # epoch_3/features.pt is none
            inside = {names.parse(found.inner(file)).likelihood for found in newest for file in found.files}
            if inside == {Likelihood.OTHER}:
                return False
        empty = {path for found in newest for path, file in found.files.items() if not file.size_bytes}
        has_only_begun = all(path in empty or _JUST_BEGUN.fullmatch(path) for found in newest for path in found.paths)
        is_a_first_save = has_only_begun and name.likelihood is Likelihood.CHECKPOINT
        return is_a_first_save or any(found.has_tensors for found in newest)

    @cached_property
    def ranked(self) -> list[Candidate]:
        """The one to resume from first: what this job wrote outranks what it found."""
        ledger, candidates = self._evidence.ledger, list(self.series.candidates)
        if len(candidates) == 1:
            return candidates
        top = [candidate for candidate in candidates[:_MAX_JUDGED] if candidate.order == candidates[0].order]
        if len({candidate.main.name.version for candidate in top}) < len(top):  # several saves of one epoch
            candidates[: len(top)] = sorted(top, key=self._place_in_epoch, reverse=True)
        places = {save.name: place for place, save in enumerate(ledger.saves) if save.job == self._evidence.job}
        placed = {
            candidate: max(found)
            for candidate in candidates
            if (found := [places[n] for n in candidate.names if n in places])
        }
        if not placed:
            return candidates
        known_up_to = max([*(c.order for c in placed), *(ledger.found_up_to.get(k, ()) for k in self.series.kinds)])
        unseen = [candidate for candidate in candidates if candidate.order > known_up_to]  # as from another node
        rest = [candidate for candidate in candidates[len(unseen) :] if candidate not in placed]
        return unseen + sorted(placed, key=placed.__getitem__, reverse=True) + rest

    def _place_in_epoch(self, candidate: Candidate) -> tuple[bool, tuple[int, ...], float]:
        found = self.contents(candidate)
        return any(flaw.weight >= Weight.UNCOMMITTED for flaw in found.flaws), found.counters, found.saved_at

    @cached_property
    def pointer(self) -> tuple[Pointer, Candidate] | None:
        pairs = ((p, c) for p in self._evidence.pointers for c in self.series.candidates if p.names_it(c))
        return next(pairs, None) if self.series.is_numbered else None

    def verdicts(self) -> Iterator[Verdict]:
        """In the order of `ranked`, and without any that have gone since they were listed."""
        for candidate in self.ranked[:_MAX_JUDGED]:
            if verdict := self.verdict(candidate):
                yield verdict

    def complete(self, count: int) -> list[Verdict]:
        """The best to resume from, first. A pointer is the framework's commit or the user's rollback."""
        pointed = self.verdict(self.pointer[1]) if self.pointer else None
        if pointed and pointed.usable:
            place = self.ranked.index(pointed.candidate)
            recent = filter(None, map(self._recorded, self.ranked[:place]))
            later = [verdict for verdict in recent if verdict.is_ours and _was_never_meant_for_it(verdict.save)]
            verdicts = iter([*later, *filter(None, map(self.verdict, self.ranked[place : place + count]))])
        else:
            verdicts = self.verdicts()
        found = []
        for verdict in verdicts:
            if verdict.usable and not self._is_export(verdict):
                found.append(verdict)
            if len(found) == count:
                break
        return found

    def _recorded(self, candidate: Candidate) -> Verdict | None:
        return self.verdict(candidate) if self._evidence.ledger.saves_of(candidate.names) else None

    def _is_export(self, verdict: Verdict) -> bool:
        """EMA or bare weights, saved between two checkpoints under a like name."""
        main = verdict.candidate.main
        if main.name.series == self.series.main.name.series or self._inspector.any_format:
            return False
        return main.name.is_companion or any(older.has_optimizer for older in self._older(verdict.candidate))

    def verdict(self, candidate: Candidate) -> Verdict | None:
        if candidate.name not in self._verdicts:
            found, saved = self.contents(candidate), self._evidence.set_of(candidate)
            is_there = found.paths or os.path.isdir(os.path.join(self._inspector.root, candidate.name))
            if not is_there and not (saved and saved.deleted):
                return None
            self._verdicts[candidate.name] = self._judge(found, saved)
        return self._verdicts[candidate.name]

    def _judge(self, found: Contents, saved: FileSet | None) -> Verdict:
        candidate, saves = found.candidate, self._evidence.ledger.saves_of(found.candidate.names)
        is_untouched = saved is not None and found.versions.items() <= saved.files.items()
        if saves and saves[-1].under_way and saves[-1].rewritten and is_untouched:
            saves.pop()  # it never reached the files, or they have been put back
        save = saves[-1] if saves else None
        is_ours = save is not None and save.job == self._evidence.job
        was_deleted = saved is not None and saved.deleted and not saved.files.keys() <= found.paths.keys()
        proof, is_shared = self._proof(found, save)
        defect, movable = proof.text if proof else "", True
        if was_deleted:
            defect, movable = "the script deleted it before the next save was complete", False
        elif save and save.under_way and not proof:
            defect, movable = self._compare(found, save, saved)
        elif proof and not (save and save.under_way):
            movable = proof.weight >= Weight.UNCOMMITTED and not is_shared
        if not defect:
            return Verdict(found, save, is_ours)
        safe = find_safe_version(self._inspector, candidate, self._evidence.sets)
        if was_deleted and not self._is_needed_back(candidate):
            safe = None
        if not (proof or safe or was_deleted) and not any(map(self._is_sound, self._older_candidates(candidate))):
            return Verdict(found, save, is_ours)  # it is the only one, and only a comparison speaks against it
        return Verdict(found, save, is_ours, defect, self._entries_to_move(found, save) if movable else (), safe)

    def _is_needed_back(self, deleted: Candidate) -> bool:
        """Only if it made room for a save that has been begun. A script may also delete what it is done with."""
        if self.ranked[0] != deleted:
            return True
        beside_it = scan_dir(os.path.join(self._inspector.root, os.path.dirname(deleted.name)))
        if any(_DRAFT.search(found.name) for found in beside_it):
            return True
        has_older = any(self.contents(other).has_tensors for other in self._older_candidates(deleted))
        return bool(self.contents(deleted).paths) and not has_older

    def _is_sound(self, candidate: Candidate) -> bool:
        verdict = self.verdict(candidate)
        return bool(verdict and verdict.usable)

    def _proof(self, found: Contents, save: Save | None) -> tuple[Flaw | None, bool]:
        """What its own format has against it, and whether the older saves have that too."""
        for flaw in found.flaws:
            if flaw.weight is Weight.ODD:
                break
            if save and not save.under_way and flaw.file and flaw.part not in save.parts:
                continue  # somebody added that file later
            older = self._older(found.candidate)
            is_shared = bool(older) and all(_has_too(other, flaw) for other in older)
            if flaw.weight is Weight.CUT or not found.has_tensors:
                return flaw, is_shared
            if not is_shared and (flaw.weight > Weight.EARLY or (save and save.under_way)):
                return flaw, False
        return None, False

    def _compare(self, found: Contents, save: Save, saved: FileSet | None) -> tuple[str, bool]:
        """What speaks against the save that was under way, and whether that is enough to move it."""
        before = saved.files if saved and save.rewritten else None
        if save.rewritten and saved is None:
            return "", False
        earlier, parts = self.earlier_saves(save), found.parts(before)
        if saved and save.rewritten and not earlier:
            essential = [name for name in saved.files if _is_essential(found, name)]
            left = next((name for name in essential if found.versions.get(name) == saved.files[name]), None)
            return f"{found.inner(left)} is left from the save before" if left else "", True
        if earlier:
            older = self._older(found.candidate)
            odd = (flaw.text for flaw in found.flaws if older and not any(_has_too(other, flaw) for other in older))
            lack = shortfall(parts, save, earlier) or _missing_side_file(found, earlier)
            return lack or next(odd, "") or self._uncommitted(found, earlier), True
        for other in self._older(found.candidate)[:1]:  # nobody saw how that one was written, so it only advises
            wanted = {part: n for part, n in other.parts().items() if names.parse(part).is_optimizer or "*" in part}
            like = Save(name="", series="", job="", generation=0, world_size=save.world_size, began_at=0, parts=wanted)
            if all(count in (1, save.world_size) for count in wanted.values()):
                return shortfall(parts, save, [like]), False
        return "", False

    def _uncommitted(self, found: Contents, earlier: Sequence[Save]) -> str:
        if self.pointer and earlier[-1].pointed and not self.pointer[0].names_it(found.candidate):
            return f"{self.pointer[0].entry.path} was never moved on to it"
        return ""

    def earlier_saves(self, save: Save) -> list[Save]:
        saves = self._evidence.ledger.saves
        complete = [other for other in saves if other.series in self.series.kinds and other.parts]
        complete = [other for other in complete if other is not save and not other.under_way]
        return ([other for other in complete if other.job == save.job] or complete)[-COMPARED:]

    def _older_candidates(self, candidate: Candidate) -> list[Candidate]:
        place = self.ranked.index(candidate) + 1
        return self.ranked[place : place + COMPARED + 1]

    def _older(self, candidate: Candidate) -> list[Contents]:
        return [found for found in map(self.contents, self._older_candidates(candidate)) if found.paths]

    def _entries_to_move(self, found: Contents, save: Save | None) -> tuple[str, ...]:
        """Of files that were found, those that merely share a number with the broken one may be another run's."""
        entries = found.candidate.entries
        broken = {entry.name.series for entry in entries if any(flaw.file == entry.path for flaw in found.flaws)}
        has_one_main = len({entry.name.series for entry in entries if not entry.name.is_companion}) <= 1
        if not (save or has_one_main):
            entries = tuple(entry for entry in entries if entry.name.is_companion or entry.name.series in broken)
        marks = [unfinished_mark(found.candidate)] if found.is_marked_unfinished else []
        return (*(entry.path for entry in entries), *marks)


def _was_never_meant_for_it(save: Save | None) -> bool:
    return save is not None and not save.under_way and not save.pointed


def _has_too(found: Contents, flaw: Flaw) -> bool:
    kinds = (Weight.EMPTY, Weight.CUT) if flaw.weight is Weight.CUT else (flaw.weight,)
    return any(other.part == flaw.part and other.weight in kinds for other in found.flaws)


def _is_essential(found: Contents, name: str) -> bool:
    parsed = names.parse(os.path.basename(name))
    if parsed.is_optimizer:
        return name.endswith(_OPTIMIZER_FILES)
    return not parsed.is_companion and (holds_state(found.inner(name)) or name in found.candidate.names)


def _is_in_another_format(found: Contents) -> bool:
    """Such as Flax's or ONNX: there is no telling whether it is complete."""
    unread = found.paths.keys() - found.files.keys()
    return any(not (_JUST_BEGUN.fullmatch(name) or name.endswith(_TEXT_SUFFIXES)) for name in unread)


def _is_a_run(found: Contents) -> bool:
    for name in map(found.inner, found.paths):
        parsed = names.parse(os.path.basename(name))
        is_a_checkpoint_itself = parsed.has_counter or parsed.is_best or parsed.is_last
        if _OF_A_RUN.search(name) or (is_a_checkpoint_itself and name.endswith(names.SURE_SUFFIXES)):
            return True
    return False


def _is_date_or_id(name: str) -> bool:
    return bool(_DATE.search(name) or re.fullmatch(r"\d{5,}[1-9](_\d+)?", os.path.basename(name)))
