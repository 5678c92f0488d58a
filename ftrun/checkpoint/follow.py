"""Following a generation's saves in one folder, from what its ranks announce and from what appears there.

A save is under way from its first write until training moves on from it: steps follow, the next save begins, or it
is as full as the saves before it and has gone quiet. The node that owns the folder writes this into the record.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ftrun.checkpoint.folder import CheckpointFolder, Look, order_of, reached_in
from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.choice import is_resumable
from ftrun.checkpoint.inspect.contents import Contents, Versions, Weight, holds_state, locate, versions_of
from ftrun.checkpoint.inspect.judge import Judge, Verdict, shortfall
from ftrun.checkpoint.inspect.listing import Entry
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.series import Candidate, kind_of, may_be_checkpoint
from ftrun.checkpoint.mounts import await_forgotten
from ftrun.checkpoint.protect import Action, Protector
from ftrun.ledger import MAX_SAVES, Save

QUIET_S, QUIET_IF_UNUSUAL_S = 2.0, 10.0


@dataclass(frozen=True)
class Activity:
    """Of this node's ranks."""

    steps: int = 0  # optimizer steps and heartbeats
    written_bytes: int = 0


@dataclass(frozen=True)
class Completed:
    name: str
    series: int
    order: tuple[int, ...]
    is_numbered: bool
    saved_at: float
    steps_before: int
    is_late: bool
    reached: tuple[int, ...]


@dataclass
class _Watch:
    """Of the last save under one name."""

    first_steps: int
    steps: int | None  # at its last write, where that is known
    changed_at: float = field(default_factory=time.monotonic)
    versions: Versions | None = None
    announced: set[tuple[str, int]] = field(default_factory=set)  # files, each with the rank that wrote it


class Follower:
    def __init__(self, folder: CheckpointFolder, say: Callable[[str], None]) -> None:
        self.folder, self.protector, self._say = folder, Protector(folder, say), say
        self.generation = -1
        self.failed_at = float("inf")
        self.completed: list[Completed] = []  # for the caller to take
        self.has_begun_a_save = False  # in this generation
        self.has_saved_an_optimizer = False
        self.tops: list[Verdict] = []  # the newest complete save of each series, at the launch
        self._world_size = 0
        self._known: set[str] = set()  # entries that need no following
        self._expected: set[str] = set()  # announced, but not surely checkpoints
        self._earlier: set[str] = set()  # entries that earlier generations of this job wrote
        self._written: set[str] = set()
        self._watches: dict[str, _Watch] = {}
        self._activity = Activity()
        self._bytes_at_rest = self._steps_at_deletion = 0
        self._may_change: bool | None = None
        self._is_dirty = self._is_announcing = False

    def begin(self, generation: int, world_size: int, agreed: str, activity: Activity) -> None:
        """From the folder as the last survey found it."""
        folder, ledger = self.folder, self.folder.record.ledger
        await_forgotten(folder.root / save.name for save in ledger.saves if save.under_way)
        survey = folder.last_survey or folder.survey(wait=False)
        self.generation, self._world_size, self.failed_at = generation, world_size, float("inf")
        self._known = {entry.path for entry in survey.look.entries}
        self._activity, self._bytes_at_rest = activity, activity.written_bytes
        self._expected, self._watches, self._may_change, self.has_begun_a_save = set(), {}, None, False
        judges = [judge for judge in survey.look.judges if judge.are_checkpoints]
        tops = [found.verdict for found in survey.whole[:1] if found.verdict]
        taken = {judge for judge in judges for top in tops if top.candidate in judge.series.candidates}
        tops += [top for judge in judges if judge not in taken for top in judge.complete(1)]
        tops = self.tops = [top for top in tops if not top.defect]
        sound = {(top.save.name, top.save.began_at): top.found for top in tops if top.save}
        saves = []
        for save in ledger.saves:
            if save.under_way and (found := sound.get((save.name, save.began_at))):
                saves.append(_completed(save, found, found.parts()))
            elif not save.under_way or (save.name in self._known and not save.rewritten):
                saves.append(save)
        if ledger.job != folder.job:
            found_up_to = {judge.series.key: judge.series.candidates[0].order for judge in judges}
            ledger, saves = replace(ledger, found_up_to=found_up_to), saves if judges else []
        ledger = replace(ledger, folder=str(folder.root), job=folder.job, generation=generation, saves=tuple(saves))
        folder.record.ledger = ledger
        self._earlier |= self._written | {save.name for save in saves if save.job == folder.job}
        self.protector.start_from((top.found for top in tops), agreed if agreed in self._earlier else "")

    @property
    def has_saved(self) -> bool:
        return bool(self._written or self._earlier)

    @property
    def is_busy(self) -> bool:
        """This node's ranks save here."""
        return self.folder.ownership.held or bool(self._expected) or self._may_change is False

    def resumed(self) -> None:
        for saved in self.folder.record.sets:
            saved.unread = False

    def earlier_work_at(self, path: str) -> str | None:
        """The save of an earlier generation that would suffer if this file or folder were overwritten or deleted."""
        name = self.folder.lister.entry_name(path)
        ours = [saved for saved in self.protector.holding(path) if not self._earlier.isdisjoint(saved.entries)]
        is_earlier = (name in self._earlier or ours) and name not in self._watches
        is_state = name == path or holds_state(os.path.relpath(path, name))
        return name if is_earlier and is_state and os.path.lexists(self.folder.root / path) else None

    def concerns(self, path: str, is_dir: bool) -> bool:
        """By the name alone."""
        lister = self.folder.lister
        name = lister.entry_name(path)
        return (
            lister.matches(name) if lister.pattern else may_be_checkpoint(lister.describe(name, is_dir or name != path))
        )

    def announce(self, action: Action, path: str, is_dir: bool, rank: int, steps: int) -> int | None:
        """A rank waits to do this. Returns the inode of a file that it should replace rather than truncate."""
        folder = self.folder
        entry = folder.lister.describe(name := folder.lister.entry_name(path), is_dir or name != path)
        folder.lister.expect(name)
        folder.learn(folder.job)
        self._protect_earlier_work(path)
        if action in ("delete", "move"):
            self._before_removal(entry, steps)
        elif not self._before_write(entry, path, rank, steps):
            self._expected.add(name)
        inode = None
        if self.protector.holding(path) and self._claim() and folder.ownership.held:
            inode = self.protector.before_loss(path, action)
            self._is_dirty = True
        elif self._may_change and not folder.ownership.held and not entry.name.order:
            inode = self.protector.before_unowned_loss(path, action)
        self._flush()
        return inode

    def _protect_earlier_work(self, path: str) -> None:
        may_have_started_over = any(saved.unread for saved in self.folder.record.sets)
        if may_have_started_over and not self.protector.holding(path) and (name := self.earlier_work_at(path)):
            if found := self.folder.look(False).find(name):
                self.protector.add_unread(found[0].contents(found[1]))

    def observe(self, activity: Activity, fresh: bool = False) -> None:
        self._activity = activity
        self.folder.learn(self.folder.job)
        look = self.folder.look(fresh)
        if self._discover(look):
            look = self.folder.look(False)  # kinds that one job writes may belong together
        for save in self._under_way():
            if found := look.find(save.name):
                self._check(save, *found)
            elif (watch := self._watches.get(save.name)) and time.monotonic() > watch.changed_at + QUIET_S:
                self._update(save, replace(save, under_way=False, saved_at=save.began_at))  # an uploader has taken it
                main = self.folder.lister.describe(save.name, save.series.endswith("/"))
                self._tell(save, main, main.name.order, save.began_at)
        for judge in look.judges:
            saves = self.folder.record.ledger.saves_of(judge.pointer[1].names) if judge.pointer else []
            if saves and not saves[-1].pointed and saves[-1].job == self.folder.job:
                self._update(saves[-1], replace(saves[-1], pointed=True))
        is_deliberate = not self._under_way() and activity.steps > self._steps_at_deletion + 1
        if is_deliberate and self.folder.ownership.held and any(saved.deleted for saved in self.folder.record.sets):
            self.protector.drop(lambda saved: saved.deleted and not saved.unread)
            self._is_dirty = True
        self._flush()

    def end(self, succeeded: bool) -> None:
        folder = self.folder
        for save in self._under_way() if succeeded else ():
            if found := folder.look(False).find(save.name):
                self._finish(save, *found, if_usual=False)
        if succeeded and folder.ownership.held:
            self.protector.job_succeeded()
            folder.write_record()
        elif succeeded and self.protector.has_copied_found and not folder.ownership.holder():
            folder.kept.prune(())
        folder.ownership.release()

    def _under_way(self) -> list[Save]:
        own = self.folder.job, self.generation
        return [it for it in self.folder.record.ledger.saves if it.under_way and (it.job, it.generation) == own]

    def _claim(self) -> bool:
        """False while another job owns the folder."""
        if not self._may_change:
            rival = self.folder.ownership.claim(self.folder.job, self.generation, wait=self._may_change is None)
            self._may_change = rival is None
            if rival:
                self._say(f"WARNING: this job saves in {self.folder.root}, which belongs to {rival}")
        return bool(self._may_change)

    def _before_removal(self, entry: Entry, steps: int) -> None:
        self._steps_at_deletion = steps
        if under_way := self._under_way():  # a script clears up once it holds its last save to be complete
            look = self.folder.look(False)
            for save in under_way:
                if (found := look.find(save.name)) and kind_of(entry) in found[0].series.kinds:
                    self._finish(save, *found, if_usual=True)

    def _before_write(self, entry: Entry, path: str, rank: int, steps: int) -> bool:
        """False if it is no save as far as names tell."""
        is_state = entry.path == path or holds_state(os.path.relpath(path, entry.path))
        watch = self._watches.get(entry.path)
        is_again = bool(watch and is_state and (path, rank) in watch.announced and self._is_written(path))
        if watch is None or is_again or not any(save.name == entry.path for save in self._under_way()):
            ledger, name = self.folder.record.ledger, entry.name
            is_sure = (
                name.likelihood is Likelihood.CHECKPOINT
                or name.is_last
                or self.folder.lister.pattern
                or self._joins(entry)
            )
            if not (is_sure or kind_of(entry) in ledger.kinds or self.protector.holding(path)):
                return False
            found = self.folder.look(False, entry, self._kinds_with(entry)).find(entry.path)
            watch = self._save_for(entry, path, is_state, is_again, steps, *found) if found else None
        if watch:
            self._is_announcing = True
            watch.announced.add((path, rank))
            watch.steps, watch.changed_at = steps, time.monotonic()
        return True

    def _joins(self, entry: Entry) -> bool:
        return entry.name.is_companion and not entry.is_dir and self.has_begun_a_save

    def _is_written(self, path: str) -> bool:
        version = versions_of({path: str(self.folder.root / path)}).get(path)
        return bool(version and version[0])

    def _save_for(
        self, entry: Entry, path: str, is_state: bool, is_again: bool, steps: int, judge: Judge, candidate: Candidate
    ) -> _Watch | None:
        last = next(reversed(self.folder.record.ledger.saves_of(candidate.names)), None)
        is_current = last is not None and (last.job, last.generation) == (self.folder.job, self.generation)
        if last and is_current and last.under_way:
            if not (is_again and self._finish(last, judge, candidate, if_usual=bool(candidate.order))):
                return self._watch(candidate, steps)
        is_there = os.path.lexists(self.folder.root / path)
        if last and is_current and not is_there and self._may_be_its_rest(path):
            self._reopen(last, judge)
            return self._watch(candidate, steps)
        is_old = entry.path in self._known or last is not None
        if is_old and entry.is_dir and not (is_state and is_there) and judge.contents(candidate).has_tensors:
            return None  # such as an export or a score that is added to a complete save
        self._claim()
        self._open(entry, judge, candidate, is_rewritten=is_old, is_late=time.time() > self.failed_at)
        return self._watch(candidate, steps, anew=True)

    def _watch(self, candidate: Candidate, steps: int | None, anew: bool = False) -> _Watch:
        known = None if anew else next(filter(None, map(self._watches.get, candidate.names)), None)
        watch = known or _Watch(self._activity.steps if steps is None else steps, steps)
        self._watches |= dict.fromkeys(candidate.names, watch)
        new = [entry for entry in candidate.entries if entry.path not in self._known] or candidate.entries[:1]
        kinds = self._kinds_with(*new)
        self._written |= set(candidate.names)
        if kinds != self.folder.record.ledger.kinds:
            self.folder.record.ledger, self._is_dirty = replace(self.folder.record.ledger, kinds=kinds), True
        return watch

    def _kinds_with(self, *entries: Entry) -> tuple[str, ...]:
        ledger = self.folder.record.ledger
        kinds = ledger.kinds if self.has_saved else ()
        return tuple(dict.fromkeys([*kinds, *map(kind_of, entries)]))[-MAX_SAVES:]

    @staticmethod
    def _may_be_its_rest(path: str) -> bool:
        name = names.parse(os.path.basename(path))
        return name.is_companion or name.rank is not None or bool(name.shards) or "/" not in path

    def _reopen(self, save: Save, judge: Judge) -> None:
        """It had only looked complete, between two of its files."""
        if not judge.earlier_saves(save) and not save.rewritten:
            self.protector.drop(lambda saved: save.name in saved.entries)
        self._update(save, replace(save, under_way=True))

    def _open(self, entry: Entry, judge: Judge, candidate: Candidate, is_rewritten: bool, is_late: bool) -> None:
        for earlier in self._under_way():
            before = next((other for other in judge.series.candidates if earlier.name in other.names), None)
            if before and before != candidate:
                self._finish(earlier, judge, before, if_usual=False)
        folder, ledger = self.folder, self.folder.record.ledger
        save = Save(
            name=entry.path,
            series=kind_of(entry),
            job=folder.job,
            generation=self.generation,
            world_size=self._world_size,
            began_at=time.time(),
            rewritten=is_rewritten,
            late=is_late,
        )
        saves, place = list(ledger.saves), len(ledger.saves)
        while place and not is_rewritten and self._has_higher_number(saves[place - 1], save):
            place -= 1
        saves.insert(place, save)
        if len(saves) > MAX_SAVES:  # a series that is seldom saved keeps its few
            crowded = max(saves, key=lambda it: sum(other.series == it.series for other in saves))
            saves.remove(crowded)
        folder.record.ledger, self._is_dirty, self.has_begun_a_save = replace(ledger, saves=tuple(saves)), True, True

    def _has_higher_number(self, earlier: Save, save: Save) -> bool:
        orders = [self.folder.lister.describe(it.name, False).name.order for it in (earlier, save)]
        is_alike = (earlier.job, earlier.generation, earlier.series) == (save.job, save.generation, save.series)
        return is_alike and orders[0] > orders[1]

    def _discover(self, look: Look) -> bool:
        """Saves that no rank of this node has announced. True if there are any."""
        has_found, recorded = False, {save.name for save in self.folder.record.ledger.saves}
        for judge in look.judges:
            changed = [it for it in judge.series.candidates[:MAX_SAVES] if self._has_changed(it, recorded)]
            if not changed or not judge.are_checkpoints:
                continue
            for candidate in sorted(changed, key=lambda it: (it.order, judge.contents(it).saved_at)):
                found = judge.contents(candidate)
                if not (found.paths and self._is_ours(found)):
                    continue
                self._claim()
                entry = next((it for it in candidate.entries if it.path not in self._known), candidate.main)
                last = next(reversed(self.folder.record.ledger.saves_of(candidate.names)), None)
                is_rewritten = self._is_overwritten(candidate)
                if last and last.generation == self.generation and not is_rewritten:
                    self._reopen(last, judge)
                else:
                    is_late = found.saved_at > self.failed_at and self._expected.isdisjoint(candidate.names)
                    self._open(candidate.main if is_rewritten else entry, judge, candidate, is_rewritten, is_late)
                watch = self._watch(candidate, None, anew=True)
                watch.announced = {(name, -1) for name in self._expected.intersection(candidate.names)}
                has_found = True
        return has_found

    def _has_changed(self, candidate: Candidate, recorded: set[str]) -> bool:
        if any(save.name in candidate.names for save in self._under_way()):
            return False
        saved = next((it for it in self.folder.record.sets if it.name in candidate.names), None)
        if saved is None or saved.deleted:
            is_seen = not (recorded.isdisjoint(candidate.names) and self._written.isdisjoint(candidate.names))
            return not is_seen and not self._known.issuperset(candidate.names)
        grown = locate(str(self.folder.root), candidate).keys() - saved.files.keys()
        is_current = not self._watches.keys().isdisjoint(candidate.names)
        has_grown = any(self._may_be_its_rest(name) and (holds_state(name) or "/" not in name) for name in grown)
        return self._is_overwritten(candidate) or (is_current and has_grown)

    def _is_overwritten(self, candidate: Candidate) -> bool:
        """Not for a numbered save, whose times anything may have changed."""
        saved = next((it for it in self.folder.record.sets if it.name in candidate.names), None)
        files = {name: version for name, version in saved.files.items() if _is_state(name, candidate)} if saved else {}
        now = versions_of({name: str(self.folder.root / name) for name in files})
        return not candidate.order and any(version != files[name] for name, version in now.items())

    def _is_ours(self, found: Contents) -> bool:
        """And not written by another program, beside a job that saves under other names or only reads."""
        folder = self.folder
        if not self._expected.isdisjoint(found.candidate.names):
            return True
        holder = folder.ownership.holder()
        if holder and holder.job == folder.job and kind_of(found.candidate.main) in folder.record.ledger.kinds:
            return self.protector.has_peers or not self._is_announcing or not found.candidate.order
        largest = max((file.size_bytes for file in found.files.values()), default=0)
        has_written_as_much = self._activity.written_bytes - self._bytes_at_rest >= max(largest, 1)
        is_candidate = folder.is_named and not self._is_announcing and has_written_as_much
        return is_candidate and not folder.ownership.rival(folder.job, wait=False)

    def _check(self, save: Save, judge: Judge, candidate: Candidate) -> None:
        watch, now = self._watch(candidate, None), time.monotonic()
        versions = versions_of(locate(str(self.folder.root), candidate))
        if versions != watch.versions:
            is_announced = watch.versions is None and watch.steps is not None
            watch.versions = versions
            if not is_announced:
                watch.changed_at, watch.steps = now, watch.steps if watch.announced else None
                return
        if watch.steps is None:
            watch.steps = self._activity.steps
        has_trained, quiet_s = self._activity.steps > watch.steps, now - watch.changed_at
        is_comparable = bool(judge.earlier_saves(save)) or not judge.pointer
        if has_trained or (quiet_s >= QUIET_S and is_comparable):
            self._finish(save, judge, candidate, if_usual=not (has_trained and quiet_s >= QUIET_IF_UNUSUAL_S))

    def _finish(self, save: Save, judge: Judge, candidate: Candidate, if_usual: bool) -> bool:
        """Never while its format shows it to be unfinished, as a save in the background may be for a long time."""
        found = judge.contents(candidate)
        saved = next((it for it in self.folder.record.sets if it.name in candidate.names), None)
        parts = found.parts(saved.files if saved and save.rewritten else None)
        is_unfinished = any(flaw.weight in (Weight.UNCOMMITTED, Weight.CUT) for flaw in found.flaws)
        if is_unfinished or not found.has_tensors or not parts or self._has_empty_state(found, judge):
            return False
        if if_usual and self._is_unusual(save, judge, found, parts):
            return False
        watch = self._watches.get(save.name)
        self._update(save, _completed(save, found, parts))
        self.has_saved_an_optimizer |= found.has_optimizer
        self._bytes_at_rest = self._activity.written_bytes if not self._under_way() else self._bytes_at_rest
        if self.folder.ownership.held:
            self.protector.completed(found, was_announced=bool(watch and watch.announced))
        if is_resumable(judge, False, bool(self.folder.lister.pattern)):
            self._tell(save, candidate.main, order_of(found), found.saved_at, reached_in(found))
        return True

    def _tell(
        self, save: Save, main: Entry, order: tuple[int, ...], saved_at: float, reached: tuple[int, ...] = ()
    ) -> None:
        watch, series = self._watches.get(save.name), self.folder.series_number(main)
        steps = watch.first_steps if watch else 0
        self.completed.append(
            Completed(main.path, series, order, bool(main.name.order), saved_at, steps, save.late, reached)
        )

    @staticmethod
    def _has_empty_state(found: Contents, judge: Judge) -> bool:
        verdict = judge.verdict(found.candidate) if any(flaw.weight is Weight.EMPTY for flaw in found.flaws) else None
        return bool(verdict and verdict.defect)

    def _is_unusual(self, save: Save, judge: Judge, found: Contents, parts: dict[str, int]) -> bool:
        if earlier := judge.earlier_saves(save):
            is_uncommitted = earlier[-1].pointed and judge.pointer is not None and judge.pointer[1] != found.candidate
            return is_uncommitted or bool(shortfall(parts, save, earlier))
        verdict = judge.verdict(found.candidate)
        lacks_ranks = any("*" in part and 1 < count < save.world_size for part, count in parts.items())
        return lacks_ranks or bool(verdict and verdict.defect)

    def _update(self, old: Save, new: Save) -> None:
        ledger = self.folder.record.ledger
        self.folder.record.ledger = replace(ledger, saves=tuple(new if save is old else save for save in ledger.saves))
        self._is_dirty = True

    def _flush(self) -> None:
        folder = self.folder
        if self._is_dirty and folder.ownership.confirm():
            folder.write_record()
        elif self._is_dirty:
            folder.record.ledger = replace(folder.record.ledger, serial=folder.base.serial + 1, provisional=True)
        self._is_dirty = False


def _completed(save: Save, found: Contents, parts: dict[str, int]) -> Save:
    side_files = found.side_files(written_with_it=True)
    return replace(save, under_way=False, saved_at=found.saved_at, parts=parts, side_files=side_files)


def _is_state(name: str, candidate: Candidate) -> bool:
    return name in candidate.names or holds_state(os.path.relpath(name, candidate.name))
