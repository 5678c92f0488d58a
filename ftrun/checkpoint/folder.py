"""One node's view of a checkpoint folder. Every call may block, and only one may run at a time."""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import os
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from ftrun.checkpoint import mounts
from ftrun.checkpoint.inspect import checkpointers
from ftrun.checkpoint.inspect.choice import choose, is_resumable
from ftrun.checkpoint.inspect.contents import Contents, Inspector, Weight
from ftrun.checkpoint.inspect.judge import Evidence, Judge, Verdict
from ftrun.checkpoint.inspect.listing import INNER_FOLDER, Entry, Lister
from ftrun.checkpoint.inspect.pickles import ABSENT
from ftrun.checkpoint.inspect.pointers import Pointer, find_pointers
from ftrun.checkpoint.inspect.series import Candidate, find_series
from ftrun.checkpoint.inspect.unrecognised import unrecognised
from ftrun.checkpoint.notes import Notes
from ftrun.checkpoint.owner import Owner, Ownership
from ftrun.checkpoint.record import HOME, RECORD_FILE, Record
from ftrun.checkpoint.repair import rollback
from ftrun.checkpoint.repair.actions import carry_out, is_being_written
from ftrun.checkpoint.repair.aside import NUMBERED_HOME, Aside
from ftrun.checkpoint.repair.kept import Kept
from ftrun.checkpoint.repair.plan import Repair, plan_repairs
from ftrun.errors import UsageError
from ftrun.ledger import Ledger

AFRESH = "none"  # as --resume-from
_ACCELERATES = "checkpoint_#/"


@dataclass(frozen=True)
class Whole:
    name: str  # its path inside the folder, the same on every node; absolute for a --resume-from elsewhere
    order: tuple[int, ...] = ()  # greater is newer; from its name and the counters in it
    stamp: str = ""  # for a name without a number: differs once the content does, and is the same on every node
    saved_at: float = 0.0  # when its last file was written, in epoch seconds
    series: int = 0  # orders compare only within one
    verdict: Verdict | None = None
    reached: tuple[int, ...] = ()

    @property
    def is_ours(self) -> bool:
        return self.verdict is not None and self.verdict.is_ours


@dataclass(frozen=True)
class Look:
    entries: Sequence[Entry]
    pointers: Sequence[Pointer]
    judges: Sequence[Judge]  # of every series, whatever it holds

    def find(self, name: str) -> tuple[Judge, Candidate] | None:
        pairs = ((judge, it) for judge in self.judges for it in judge.series.candidates if name in it.names)
        return next(pairs, None)


@dataclass(frozen=True)
class Survey:
    look: Look
    whole: tuple[Whole, ...] = ()  # the one to resume from, and a few to fall back on
    torn: tuple[Repair, ...] = ()  # what a launch from the first would do; empty once settled
    lost: str = ""  # none is whole, though some were: what is wrong with the newest
    unrecognised: tuple[str, ...] = ()  # a few names that look like checkpoints, when none is recognised
    rival: Owner | None = None  # while another job owns the folder, nothing in it may change


class CheckpointFolder:
    """`is_named` is False for one that was learnt from the ranks: there, only this job's saves count."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str | None = None,
        *,
        is_named: bool = True,
        resume_from: str = "",
        command: str = "",
    ) -> None:
        if pattern and (pattern.startswith("/") or not set(PurePosixPath(pattern).parts) or ".." in pattern.split("/")):
            raise UsageError(
                f"--checkpoint-pattern {pattern!r} must name something inside --checkpoint-dir: 'run-*.pt'"
            )
        self.root, self.is_named, self._resume_from = Path(path).absolute(), is_named, resume_from
        self.lister = Lister(str(self.root), pattern or None)
        self.inspector = Inspector(str(self.root), any_format=bool(pattern))
        self.kept = Kept(self.root, prefers_outside=not is_named)
        # Accelerate sorts everything in its checkpoints/ by number, and fails on a name without one.
        self.notes = Notes(self.root, in_folder=is_named and self.root.name != INNER_FOLDER)
        self.ownership = Ownership(self.notes, command)
        self.job = ""
        self.record = Record()
        self.base = Ledger()  # the newest that a keeper of the record has written
        self.last_survey: Survey | None = None

    def learn(self, job: str, planned: Ledger | None = None) -> None:
        """Catch up with what other nodes and jobs have seen."""
        self.job = job
        if self.ownership.confirm():
            return
        stored = self.notes.read(RECORD_FILE, Record)
        has_own_saves = any(save.job == job for save in self.record.ledger.saves)
        if (
            stored
            and self._age(stored.ledger) > self._age(self.base)
            and (stored.ledger.job == job or not has_own_saves)
        ):
            self.record, self.base = stored, stored.ledger
        if planned and self._age(planned) > self._age(self.base):
            self.record.ledger = self.base = planned

    def _age(self, ledger: Ledger) -> tuple[bool, int]:
        return bool(ledger.job) and ledger.job == self.job, ledger.serial

    @property
    def must_hold_record(self) -> bool:
        """Every node must be able to put kept files back, and a requeue elsewhere must not roll back again."""
        is_accelerates = self.root.name == INNER_FOLDER and _ACCELERATES in self.record.ledger.kinds
        return self.kept.is_in_folder or (bool(self.record.resume_from) and not is_accelerates)

    def write_record(self) -> None:
        self.record.ledger = self.base = replace(self.record.ledger, serial=self.base.serial + 1, provisional=False)
        notes = Notes(self.root, in_folder=True) if self.must_hold_record else self.notes
        with suppress(OSError):  # a full disk must not end the job
            notes.write(RECORD_FILE, self.record)

    def resume_path(self, name: str) -> Path:
        if name != self._resume_from and (name.startswith("/") or ".." in name.split("/")):
            raise UsageError(f"the checkpoint {name!r} is not inside {self.root}")
        return self.root / name

    def look(self, fresh: bool, coming: Entry | None = None, kinds: Collection[str] = ()) -> Look:
        """By names alone. `coming` is about to be written."""
        entries = {entry.path: entry for entry in self.lister.entries(fresh)}
        for saved in self.record.sets:
            for name, is_dir in saved.entries.items() if saved.deleted else ():
                entries.setdefault(name, self.lister.describe(name, is_dir))
        if coming:
            entries.setdefault(coming.path, coming)
        pointers = find_pointers(str(self.root), entries.values())
        not_saves = {pointer.entry.path for pointer in pointers}
        if self.lister.is_checkpointers:  # it clears away by itself what it has not committed
            not_saves |= {name for name in entries if checkpointers.is_unfinished(self.root / name)}
        by_pattern = bool(self.lister.pattern)
        eligible = [
            entry
            for name, entry in entries.items()
            if name not in not_saves and self.lister.matches(name) == by_pattern
        ]
        evidence = Evidence(self.job, self.record.ledger, self.record.sets, pointers, fresh)
        found = find_series(eligible, kinds or self.record.ledger.kinds, by_pattern)
        return Look(list(entries.values()), pointers, [Judge(series, self.inspector, evidence) for series in found])

    def survey(self, fresh: bool = True, wait: bool = True) -> Survey:
        """Changes nothing. Raises OSError if it cannot look. `wait` is for an owner that may have been killed."""
        rival = self.ownership.rival(self.job, wait)
        self.learn(self.job)
        look = self.look(fresh)
        if self.last_survey:
            folders = {entry.path for entry in self.last_survey.look.entries if entry.is_dir}
            mounts.forget(self.root / name for name in folders - {entry.path for entry in look.entries})
        judges = [judge for judge in look.judges if judge.are_checkpoints]
        chosen = self._choose(judges)
        whole = tuple(map(self._describe, chosen))
        if self._resume_from and (self.is_rolling_back or _identity(whole) == self.record.passed_over):
            whole = self._start_of_the_user(look)
        repairs = [] if rival else self._repairs(look, whole[0] if whole else None)
        lost = "" if whole or rival or self.is_rolling_back else self._loss(judges)
        hints = unrecognised(str(self.root), look.entries) if self.is_named and not (whole or repairs or lost) else ()
        self.last_survey = Survey(look, whole, tuple(repairs), lost, () if self._resume_from else hints, rival)
        return self.last_survey

    def settle(self, keep: str | None, is_rejection: bool = False) -> list[str]:
        """Make a script find `keep`. No rank may be running anywhere.

        Raises FileNotFoundError, having moved nothing, if `keep` is not whole here.
        """
        survey = self.survey()
        names = [found.name for found in survey.whole]
        if survey.rival:
            return []
        if keep is not None and keep not in names:
            raise FileNotFoundError(errno.ENOENT, "the agreed checkpoint is not whole here", f"{self.root}/{keep}")
        place = names.index(keep) if keep else 0
        why = "it could not be decoded" if is_rejection else f"not every node sees it; the agreed checkpoint is {keep}"
        unwanted = [
            (found.verdict.candidate, why)
            for found in survey.whole[:place]
            if found.verdict and self._may_withdraw(found, is_rejection)
        ]
        repairs = self._repairs(survey.look, survey.whole[place] if keep else None, unwanted)
        aside = self.aside(survey.look, keep)
        try:
            said = list(carry_out(self.root, repairs, aside))
        finally:
            aside.close()
        if self.is_rolling_back:
            self._note_rollback()
        return said

    def forget(self, names: Collection[str]) -> None:
        """The user has brought these back, so only their own formats may speak against them."""
        self.learn(self.job)
        if self.notes.find(RECORD_FILE):
            ledger, entries = self.record.ledger, {self.lister.entry_name(name) for name in names}
            self.record.ledger = replace(ledger, saves=tuple(it for it in ledger.saves if it.name not in entries))
            self.record.passed_over = "nothing"
            self.write_record()

    def _may_withdraw(self, found: Whole, is_rejection: bool) -> bool:
        """May this complete save be set aside, for the loader's word or because some node does not see it?"""
        return (self.is_named or found.is_ours) if is_rejection else (self.is_named and found.is_ours)

    def aside(self, look: Look | None = None, keep: str | None = None) -> Aside:
        is_accelerates = look and any(judge.series.key == _ACCELERATES for judge in look.judges)
        if self.root.name != INNER_FOLDER or not is_accelerates:
            return Aside(self.root, self.root / HOME)
        is_folder = keep and (self.root / keep).is_dir() and not (self.root / keep).is_symlink()
        return Aside(self.root, self.root / keep / HOME if keep and is_folder else self.root / NUMBERED_HOME)

    @property
    def is_rolling_back(self) -> bool:
        return self._resume_from not in ("", self.record.resume_from)

    def _choose(self, judges: Sequence[Judge]) -> list[Verdict]:
        if not self.is_named:
            judges = [judge for judge in judges if any(verdict.is_ours for verdict in judge.complete(1))]
        chosen = choose(judges, self.record.ledger, bool(self.lister.pattern))
        return [verdict for verdict in chosen if self.is_named or verdict.is_ours]

    def _describe(self, verdict: Verdict) -> Whole:
        found, main = verdict.usable or verdict.found, verdict.candidate.main
        stamp = hashlib.sha256()
        for name, file in () if main.name.order else sorted(found.files.items()):
            if not name.endswith(".metadata"):  # holds a random id
                stamp.update(self.inspector.reader.digest(found.paths[name], file).encode())
        digest = "" if main.name.order else stamp.hexdigest()[:16]
        return Whole(
            main.path, order_of(found), digest, found.saved_at, self.series_number(main), verdict, reached_in(found)
        )

    def series_number(self, entry: Entry) -> int:
        return 0 if self.lister.pattern else zlib.crc32(os.fsencode(entry.name.series))

    def _repairs(self, look: Look, keep: Whole | None, unwanted: Sequence[tuple[Candidate, str]] = ()) -> list[Repair]:
        judges, kept = [judge for judge in look.judges if judge.are_checkpoints], keep.verdict if keep else None
        if self.is_rolling_back:
            newest = next(iter(self._choose(judges)), None)
            beyond = rollback.beyond(kept, judges, newest, self.record.ledger, bool(self.lister.pattern))
            unwanted = [(candidate, "it lies beyond --resume-from") for candidate in beyond]
        repairs = plan_repairs(judges, look.pointers, kept, unwanted, not self.is_named, self.is_rolling_back)
        return [repair for repair in repairs if not self._is_still_being_saved(look, repair)]

    def _is_still_being_saved(self, look: Look, repair: Repair) -> bool:
        """By a process that is not ours, such as a job under another launcher."""
        judge, candidate = look.find(repair.name) or (None, None)
        found = judge.contents(candidate) if judge and candidate else None
        return found is not None and any(flaw.file and is_being_written(found.paths[flaw.file]) for flaw in found.flaws)

    def _loss(self, judges: Sequence[Judge]) -> str:
        for judge in (judge for judge in judges if is_resumable(judge, False, bool(self.lister.pattern))):
            broken = [verdict for verdict in judge.verdicts() if not verdict.usable and verdict.found.paths]
            names = {name for verdict in broken for name in verdict.candidate.names}
            sets = [saved for saved in self.record.sets if saved.series in judge.series.kinds]
            was_complete = any(saved.deleted or saved.name in names for saved in sets)
            cut = [verdict for verdict in broken if any(flaw.weight >= Weight.EMPTY for flaw in verdict.found.flaws)]
            is_concerned = self.is_named or any(verdict.is_ours for verdict in broken)
            if broken and is_concerned and (was_complete or (len(cut) > 1 and not all(it.movable for it in cut))):
                return f"{broken[0].candidate.name}: {broken[0].defect}"
        return ""

    def _start_of_the_user(self, look: Look) -> tuple[Whole, ...]:
        if self._resume_from == AFRESH:
            return ()
        path, name = Path(self._resume_from), self._name_inside(look)
        judge, candidate = (name and look.find(self.lister.entry_name(name))) or (None, None)
        verdict = judge.verdict(candidate) if judge and candidate else None
        if name and verdict and verdict.usable:
            return (dataclasses.replace(self._describe(verdict), name=name),)
        if name is None and path.exists():
            return (Whole(self._resume_from, saved_at=path.stat().st_mtime),)
        if not self.is_rolling_back:
            return tuple(map(self._describe, self._choose([it for it in look.judges if it.are_checkpoints])))
        unknown = "is no checkpoint that ftrun recognises" if path.exists() else "does not exist"
        problem = f"is not complete ({verdict.defect})" if verdict else unknown
        raise UsageError(f"--resume-from: {path} {problem}; `ftctl checkpoints {self.root}` shows what is there")

    def _name_inside(self, look: Look) -> str | None:
        """Of --resume-from, however it is spelt, and of the save that it names if it is a pointer."""
        path, root = Path(self._resume_from), self.root.resolve()
        spellings = path.parent.resolve() / path.name, path.resolve()
        name = next((str(it.relative_to(root)) for it in spellings if it.is_relative_to(root)), None)
        for pointer in (pointer for pointer in look.pointers if pointer.entry.path == name):
            named = (it for judge in look.judges for it in judge.series.candidates if pointer.names_it(it))
            return next((candidate.name for candidate in named), name)
        return name

    def _note_rollback(self) -> None:
        self.record = Record(ledger=Ledger(job=self.job), resume_from=self._resume_from)
        judges = [judge for judge in self.look(fresh=True).judges if judge.are_checkpoints]
        self.record.passed_over = _identity(tuple(map(self._describe, self._choose(judges))))
        self.record.ledger = self.base = replace(self.record.ledger, serial=self.base.serial + 1)
        # Not into an empty folder: a script may take anything there for a checkpoint.
        notes = Notes(self.root, in_folder=(self.root / HOME).is_dir())
        notes.write(RECORD_FILE, self.record)


def order_of(found: Contents) -> tuple[int, ...]:
    name = found.candidate.main.name
    stored = tuple(number for number in found.counters if number != ABSENT)
    if not name.order:
        return stored
    has_step = bool(found.counters) and found.counters[-1] != ABSENT
    return (*name.order, found.counters[-1]) if has_step and name.has_counter and not name.counts_steps else name.order


def reached_in(found: Contents) -> tuple[int, ...]:
    """The stored counters, unless training may move while they do not: several saves may share an epoch."""
    name, has_step = found.candidate.main.name, bool(found.counters) and found.counters[-1] != ABSENT
    return found.counters if has_step and not name.counts_steps else ()


def _identity(whole: Sequence[Whole]) -> str:
    return f"{whole[0].name} {whole[0].saved_at}" if whole else ""
