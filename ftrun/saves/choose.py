"""Choosing the checkpoint to resume from, and finding what must be repaired first. Nothing here changes a file.

The order of preference is: this job's own saves; what a pointer names; the last job's saves, if nothing has been
saved since; and only then what the names in the folder suggest. If those suggest more than one thing, nothing is
chosen, and the user is asked.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ftrun.ledger import Save, merged
from ftrun.saves import checkpointers, discover, names
from ftrun.saves.discover import Entries
from ftrun.saves.files import repairs
from ftrun.saves.files.kept import version_of
from ftrun.saves.files.repairs import Repair, Torn
from ftrun.saves.folder import Folder, Undo
from ftrun.saves.log import File, peers_of, shortfall
from ftrun.saves.owner import OWNER_FILE, Owner
from ftrun.saves.verify.contents import Contents, inspect
from ftrun.words import some_of

LISTED, _MAX_JUDGED = 3, 32
AFRESH = "none"  # as --resume-from
_LAST_WORDS_NS = 2 * 10**9  # a job's ranks may write for so long after its owner's last beat
_ADVICE = "choose with --resume-from or --checkpoint-pattern, or start afresh with --resume-from=none"


@dataclass(frozen=True)
class Candidate:
    """Something that may be a checkpoint. `save` is what was seen of its writing, if anything was."""

    folder: str
    contents: Contents
    save: Save | None = None
    is_ours: bool = False  # this job has written it
    defect: str = ""
    is_torn: bool = False  # the defect is proof, and no mere doubt

    @property
    def path(self) -> str:
        return self.contents.entries[0]

    @property
    def name(self) -> str:
        return os.path.relpath(self.path, self.folder) if names.lies_in(self.path, self.folder) else self.path


@dataclass
class Survey:
    whole: list[Candidate] = field(default_factory=list)  # the one to resume from, and a few to fall back on
    judged: list[Candidate] = field(default_factory=list)  # those, and all that were looked at on the way
    torn: list[Torn] = field(default_factory=list)  # saves to undo. The rest of the survey may change after that
    repairs: list[Repair] = field(default_factory=list)
    refusal: str = ""  # why nothing may be launched
    found: discover.Found = field(default_factory=discover.Found)
    rival: Owner | None = None  # while another job owns the folder, only this job's own saves may be undone
    ledger: tuple[Save, ...] = ()

    @property
    def unrecognised(self) -> list[str]:
        return [] if self.judged or self.torn else sorted(self.found.others)[:LISTED]


class Chooser:
    """For one look at a folder. Raises OSError if it cannot look.

    `known` are this job's saves as the plan and this node have them, and `undo` has this node's files in them.
    """

    def __init__(
        self, folder: Folder, job: str = "", known: Sequence[Save] = (), undo: Undo | None = None, fresh: bool = True
    ) -> None:
        self._folder, self._job, self._fresh = folder, job, fresh
        self._record, parts = folder.record(), folder.parts().values()
        stored = merged(self._record.saves, (save for part in parts for save in part.saves))
        self._ledger = merged(
            [*(it for it in stored if it.job != job), *known, *(it for it in stored if it.job == job)]
        )
        self._undo: Undo = {}
        for key, files in (*(item for part in parts for item in part.undo), *(undo or {}).items()):
            for path, file in files.items():  # where several nodes have written one file, the first has its old version
                both = (self._undo.setdefault(key, {}).get(path, file), file)
                self._undo[key][path] = min(both, key=_age_of_what_is_kept)
        self.inspect = functools.cache(self._inspect)
        self.has_lost_a_node = False

    def survey(self, wait: bool = True) -> Survey:
        """`wait` is for an owner that may have been killed."""
        folder = self._folder
        survey = Survey(ledger=self._ledger, rival=folder.ownership.rival(self._job, wait))
        torn = [it for it in self._torn() if it.save.job == self._job or not survey.rival]
        survey.torn = [it for it in torn if repairs.is_pending(it)]
        survey.found = discover.discover(folder.root, folder.naming, self.inspect)
        if folder.first_ns is None:
            tops = [self.inspect(series[0]).modified_ns for series in survey.found.series]
            folder.first_ns = max(tops, default=0)
        spoilt = {path: it.reason for it in torn for path in repairs.spoilt_by(it)}
        for candidate in self._in_order(survey, {it.save.key for it in torn}):
            if reason := next(filter(None, map(spoilt.get, (candidate.path, *candidate.contents.files))), ""):
                candidate = dataclasses.replace(candidate, defect=reason, is_torn=True)
            if all(candidate.path not in other.contents.entries for other in survey.judged):
                survey.judged.append(candidate)
                survey.whole += [candidate] * (not candidate.defect)
                if len(survey.whole) == LISTED:
                    break
        self._conclude(survey)
        return survey

    def by_name(self, entries: Entries, older: Sequence[Entries] = ()) -> Candidate:
        """A flaw that the checkpoints before it share proves nothing."""
        found, before = self.inspect(entries), [self.inspect(other) for other in older[:2]]
        is_ours = found.modified_ns > (self._folder.first_ns or 0) and bool(self._job)
        is_usual = (
            found.has_tensors and before and all(other.missing_commit == found.missing_commit for other in before)
        )
        proof = found.damage or ("" if is_usual else found.missing_commit)
        lacks_optimizer = before and all(other.optimizer_shown > found.optimizer_shown for other in before)
        doubt = ""
        if not (proof or found.any_format) and (lacks_optimizer or not found.has_weights):
            inner = [{os.path.basename(path) for path in it.files} for it in (found, *before[:1])]
            lacking = sorted(inner[-1] - inner[0]) if os.path.isdir(entries[0]) else []
            doubt = f"it lacks {some_of(lacking) or ('an optimizer' if found.has_weights else 'its weights')}"
        return Candidate(self._folder.root, found, None, is_ours, proof or doubt, bool(proof or (doubt and is_ours)))

    def _inspect(self, entries: Entries) -> Contents:
        return inspect(self._folder.reader, entries, self._fresh, bool(self._folder.naming.pattern))

    def _torn(self) -> Iterator[Torn]:
        """The saves that were under way when the last generation ended, and that fall short."""
        ledger = self._ledger
        for save in reversed([it for it in ledger if it.key[:2] == ledger[-1].key[:2]]):
            reason, files = shortfall(save, ledger) or self._doubt_on_disk(save), self._undo.get(save.key, {})
            if not reason and save.is_checkpoint:
                return
            if reason and (save.job == self._job or not self._has_been_saved_over(save, files)):
                yield Torn(save, reason, files, [it for it in ledger[: ledger.index(save)] if it.is_checkpoint])

    def _doubt_on_disk(self, save: Save) -> str:
        if save.is_settled or not save.entries:
            return ""
        if not save.modified_ns and save.is_reused:
            return "its node was lost while writing it"
        found, is_first = self.inspect(paths_of(save)), not peers_of(save, self._ledger)
        if not found.paths:
            return ""
        return (found.damage if is_first or not save.modified_ns else "") or (
            found.missing_commit or found.missing_end if is_first else ""
        )

    def _has_been_saved_over(self, save: Save, files: dict[str, File]) -> bool:
        """Since the job that died in it, as by a run under another launcher."""
        notes = self._folder.notes
        signs = [path for name in (OWNER_FILE, *notes.names("part-"), "saves.json") if (path := notes.find(name))]
        died_ns = max((path.stat().st_mtime_ns for path in signs), default=0) + _LAST_WORDS_NS
        return any(
            (version_of(path) or (0, 0))[1] > died_ns
            for path in (*files, *self.inspect(paths_of(save) or ("/-",)).files)
        )

    def _in_order(self, survey: Survey, torn: set[tuple[str, int, int, int]]) -> Iterator[Candidate]:
        folder, series = self._folder, survey.found.series
        is_checkpointers = checkpointers.is_claimed(folder.root)
        seen = [
            it for it in self._ledger if it.is_checkpoint and it.key not in torn and not shortfall(it, self._ledger)
        ]
        seen = [it for it in seen if (it.folder == folder.root or not folder.is_named) and not is_checkpointers]
        seen = [
            it for it in seen if not folder.naming.pattern or folder.naming.match(paths_of(it)[0]) == paths_of(it)[0]
        ]
        # The fullest state comes first, and then the newest. Of the saves under one name, only the last is left.
        last = {(it.job, it.folder, it.name): it for it in seen}
        seen = [it for it in reversed(seen) if last[it.job, it.folder, it.name] is it]
        seen.sort(key=lambda it: (names.parse(it.name).is_extra, "optimizer" not in it.holds))
        ours = [it for it in seen if it.job == self._job]
        if ours:
            yield from self._unseen_since(ours[0], series)
            yield from self._seen([it for it in ours if it.holds >= ours[0].holds - {"weights"}])
        if not (folder.is_named or folder.is_claimed) and self._job:
            return  # the first launch was the script's own affair
        is_rolled_back = bool(folder.resume_from) and folder.resume_from == self._record.resume_from
        floor_ns = self._record.floor_ns if is_rolled_back else -1
        if not folder.is_named and self._job:
            floor_ns = folder.first_ns or 0
        series = [
            one for one in series if self.inspect(one[0]).modified_ns > floor_ns or not self.inspect(one[0]).files
        ]
        earlier = [it for it in seen if it.job != self._job and it.modified_ns > floor_ns and folder.is_named]
        yield from self._found(survey, series, earlier)
        if is_rolled_back and folder.resume_from != AFRESH and os.path.exists(folder.resume_from):
            yield self.start_of_the_user(survey.found)

    def start_of_the_user(self, found: discover.Found) -> Candidate:
        """--resume-from, however it is spelt, or the save that it names if it is a pointer."""
        root, wanted = self._folder.root, self._folder.resume_from
        real = os.path.join(os.path.realpath(os.path.dirname(wanted)), os.path.basename(wanted))
        path = root + real[len(real_root) :] if names.lies_in(real, real_root := os.path.realpath(root)) else wanted
        pointers = [pointer for pointer in found.pointers if pointer.path == path]
        for entries in (
            *map(paths_of, reversed(self._ledger)),
            *(entries for series in found.series for entries in series),
        ):
            if path in entries or any(pointer.names_it(entry) for pointer in pointers for entry in entries[:1]):
                contents = self.inspect(entries)
                save = next((it for it in reversed(self._ledger) if paths_of(it) == entries), None)
                return Candidate(
                    root, contents, save, defect=contents.damage or contents.missing_commit * (save is None)
                )
        contents = self.inspect((path,)) if path != root else Contents((path,), [], {})
        return Candidate(root, contents, defect="it is the folder itself" if path == root else contents.damage)

    def _seen(self, saves: Sequence[Save]) -> Iterator[Candidate]:
        for save in saves:
            found = self.inspect(paths_of(save))
            # An older time is that of a version that was put back, or one that this node's mount still shows.
            if not os.path.lexists(found.entries[0]) or (
                save.is_reused and 0 < found.modified_ns < self._oldest_ns(save)
            ):
                continue
            times = [file.modified_ns > save.modified_ns > 0 for file in found.files.values()]
            is_attacked = self.has_lost_a_node or any(
                it.key > save.key and set(it.entries) & set(save.entries[:1])
                for it in self._ledger
                if it.job == save.job
            )
            mixed = "some of its files are of a later save" if is_attacked and any(times) and not all(times) else ""
            missing = next(
                (f"{os.path.basename(it)} is missing" for it in found.entries if not os.path.lexists(it)), ""
            )
            uncommitted = found.missing_commit if "DCP metadata" in save.holds else ""
            proof = found.damage or mixed
            is_as_seen = not (times and all(times))
            yield Candidate(
                save.folder,
                found,
                save if is_as_seen else None,
                save.job == self._job,
                proof or missing or uncommitted,
                bool(proof),
            )

    def _oldest_ns(self, save: Save) -> int:
        """What an earlier version of its files is no newer than."""
        before = [it.modified_ns for it in self._ledger[: self._ledger.index(save)] if it.name == save.name]
        files = self._undo.get(save.key, {}).values()
        return 1 + max([*before, *(file.before[1] for file in files if file.before)], default=0)

    def _unseen_since(self, newest: Save, series: Sequence[list[Entries]]) -> Iterator[Candidate]:
        """Later saves of its series, as by a node that was lost or a helper process."""
        name, seen = names.parse(newest.name), {path for save in self._ledger for path in paths_of(save)}
        depth = None if name.has_counter else 1  # further numbers in a name may be a rank's
        for one in (one for one in series if name.order and names.parse(one[0][0]).series == name.series):
            for place, entries in enumerate(one):
                if names.parse(entries[0]).order[:depth] <= name.order[:depth]:
                    break
                changed_ns = self.inspect(entries).modified_ns or os.lstat(entries[0]).st_mtime_ns
                if seen.isdisjoint(entries) and changed_ns >= newest.modified_ns > 0:
                    candidate = self.by_name(entries, one[place + 1 :])
                    yield dataclasses.replace(candidate, is_ours=True, is_torn=bool(candidate.defect))

    def _found(self, survey: Survey, series: list[list[Entries]], earlier: Sequence[Save]) -> Iterator[Candidate]:
        """What this job was not seen to write."""
        top_ns = {one[0]: self.inspect(one[0]).modified_ns for one in series}
        changed = [one for one in series if self._job and top_ns[one[0]] > (self._folder.first_ns or 0)]
        pointed = [
            one[place:]
            for pointer in survey.found.pointers
            for one in series
            for place, entries in enumerate(one)
            if names.parse(entries[0]).order and any(map(pointer.names_it, entries))
        ]
        recorded = {path for save in self._ledger for path in paths_of(save, all_entries=True)}
        newest_ns = max((save.modified_ns for save in self._ledger), default=0)
        is_current = all(ns <= newest_ns or entries[0] in recorded for entries, ns in top_ns.items())
        if pointed:
            chosen = pointed[:1]
        else:
            if is_current and not changed:
                yield from (it for it in self._seen(earlier) if it.is_torn or not it.defect)
            chosen = discover.likeliest(changed or series, self.inspect)
        aliases = [one for one in chosen if discover.is_alias(one[0][0])]
        numbered = sorted((one for one in chosen if one not in aliases), key=lambda one: -top_ns.get(one[0], 0))
        unnumbered = [one for one in aliases if not names.parse(one[0][0]).order]
        if (len(numbered) > 1 or len(unnumbered) > 1) and not changed:
            tops = some_of(os.path.relpath(one[0][0], self._folder.root) for one in chosen)
            survey.refusal = f"{self._folder.root} holds several kinds of checkpoint ({tops}); {_ADVICE}"
            return
        # last.ckpt is a pointer by way of a copy. Any other such name counts only if it was saved last.
        aliases.sort(key=lambda one: -top_ns[one[0]])
        ahead = [
            one
            for one in aliases
            if names.parse(one[0][0]).is_last or not numbered or top_ns[one[0]] >= top_ns[numbered[0][0]]
        ]
        for one in (*(one[:1] for one in ahead), *numbered[:1]):
            yield from (self.by_name(entries, one[place + 1 :]) for place, entries in enumerate(one[:_MAX_JUDGED]))

    def _conclude(self, survey: Survey) -> None:
        """What stands between the script and the first whole checkpoint either goes, or stops the job."""
        first = survey.whole[0] if survey.whole else None
        ahead = survey.judged[: survey.judged.index(first)] if first else survey.judged
        survey.refusal = "" if first else survey.refusal
        if survey.rival or survey.torn:
            survey.refusal = ""
            return
        has_had_one = (
            self._folder.first_ns or len(ahead) > 1 or any(it.is_checkpoint and it.is_settled for it in self._ledger)
        )
        if doubtful := next((it for it in ahead if not (it.is_torn or it.save)), None):
            survey.refusal, survey.whole = (
                f"the newest checkpoint, {doubtful.path}, may be incomplete: {doubtful.defect}; {_ADVICE}",
                [],
            )
        elif ahead and not first and has_had_one:
            problem = f"no whole checkpoint is left, though there was one ({ahead[0].name}: {ahead[0].defect})"
            survey.refusal = (
                f"{problem}; restore one, or train from the start with --checkpoint-dir and --resume-from=none"
            )
        else:
            keep = first.contents if first else None
            for it in (it for it in ahead if it.is_torn and not any(map(repairs.is_being_written, it.contents.files))):
                survey.repairs += repairs.withdrawing(it.contents, f"torn: {it.defect}", keep)
            survey.repairs += repairs.for_pointers(self._folder.root, survey.found, keep)


def paths_of(save: Save, all_entries: bool = False) -> Entries:
    """A numbered save does not depend on last.pt or best.pt, which the next one overwrites."""
    is_numbered = bool(names.parse(save.name).order)
    own = [
        name
        for name in save.entries
        if all_entries
        or name == save.name
        or ((names.parse(name).order or not is_numbered) and not names.parse(name).is_extra)
    ]
    return tuple(os.path.join(save.folder, name) for name in own)


def _age_of_what_is_kept(file: File) -> tuple[bool, int]:
    return not file.kept, file.before[1] if file.before else 0
