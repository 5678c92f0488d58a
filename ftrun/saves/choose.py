"""Choosing the checkpoint to resume from, and finding what must be repaired first. Nothing here changes a file.

The order of preference is: this job's own saves; what a pointer names; the last job's saves, if nothing has been
saved since; and only then what the names in the folder suggest. If those suggest more than one thing, nothing is
chosen, and the user is asked.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ftrun.ledger import Key, Save, shortfall
from ftrun.saves import checkpointers, discover, names
from ftrun.saves.discover import Entries
from ftrun.saves.files import repairs
from ftrun.saves.files.repairs import Repair, Torn
from ftrun.saves.folder import Folder
from ftrun.saves.judge import Candidate, Judge, Witnessed, paths_of
from ftrun.saves.owner import Owner
from ftrun.saves.verify.contents import Contents
from ftrun.words import some_of

LISTED, _MAX_JUDGED = 3, 32
AFRESH = "none"  # as --resume-from
_ADVICE = "choose with --resume-from or --checkpoint-pattern, or start afresh with --resume-from=none"
Series = list[Entries]  # the newest first


@dataclass
class Survey:
    """The outcome of one look at a folder."""

    ledger: tuple[Save, ...]
    found: discover.Found
    rival: Owner | None  # while another job owns the folder, only this job's own saves may be undone
    whole: list[Candidate] = field(default_factory=list)  # the one to resume from, and a few to fall back on
    judged: list[Candidate] = field(default_factory=list)  # those, and all that were looked at on the way
    torn: list[Torn] = field(default_factory=list)  # saves to undo. The rest of the survey may change after that
    repairs: list[Repair] = field(default_factory=list)
    refusal: str = ""  # why nothing may be launched

    @property
    def unrecognised(self) -> list[str]:
        """A few names that sound like checkpoints, if nothing in the folder was recognised as one."""
        return [] if self.judged or self.torn else sorted(self.found.others)[:LISTED]


class Chooser:
    """Takes one look at a folder, and says what to resume from. It raises OSError if it cannot look.

    It remembers what it has read, so make a new one after any change. Without `fresh`, it trusts the mount's cache.
    """

    def __init__(self, folder: Folder, seen: Witnessed, fresh: bool = True) -> None:
        self._folder, self._job, self._judge = folder, seen.job, Judge(folder, seen, fresh)
        self._ledger, self.inspect = self._judge.ledger, self._judge.inspect

    def survey(self, wait: bool = True) -> Survey:
        """Find the torn saves, the newest whole ones, and the repairs that are needed.

        With `wait`, it takes the time to find out whether another job that owns the folder is still alive.
        """
        folder = self._folder
        rival = folder.ownership.rival(self._job, wait)
        survey = Survey(self._ledger, discover.discover(folder.root, folder.naming, self.inspect), rival)
        torn = [it for it in self._judge.torn(survey.found) if it.save.job == self._job or not rival]
        survey.torn = list(filter(repairs.is_pending, torn))
        if folder.first_ns is None:
            folder.first_ns = max(map(self._newest_ns, survey.found.series), default=0)
        spoilt = {path: it.reason for it in torn for path in repairs.spoilt_by(it)}
        for candidate in self._in_order(survey, {it.save.key for it in torn}):
            if reason := next(filter(None, map(spoilt.get, (candidate.path, *candidate.contents.files))), ""):
                candidate = replace(candidate, defect=reason, is_torn=True)
            if all(candidate.path not in other.contents.entries for other in survey.judged):
                survey.judged.append(candidate)
                survey.whole += [candidate] * (not candidate.defect)
                if len(survey.whole) == LISTED:
                    break
        if survey.whole or survey.rival or survey.torn:
            survey.refusal = ""
        if not (survey.rival or survey.torn):
            self._clear_the_way(survey)
        return survey

    def resume_from_candidate(self, found: discover.Found) -> Candidate:
        """The checkpoint that --resume-from names, however the path is spelt. A pointer is followed."""
        root, wanted = self._folder.root, self._folder.resume_from
        real = os.path.join(os.path.realpath(os.path.dirname(wanted)), os.path.basename(wanted))
        path = root + real[len(real_root) :] if names.lies_in(real, real_root := os.path.realpath(root)) else wanted
        if path == root:
            return Candidate(root, Contents((path,), [], {}), defect="it is the folder itself")
        pointers = [pointer for pointer in found.pointers if pointer.path == path]
        recorded = {paths_of(save): save for save in self._ledger if save.entries}
        for entries in (*reversed(recorded), *(entries for series in found.series for entries in series)):
            if path in entries or any(pointer.names_it(entries[0]) for pointer in pointers):
                now, save = self.inspect(entries), recorded.get(entries)
                return Candidate(root, now, save, defect=now.damage or ("" if save else now.missing_commit))
        return Candidate(root, self.inspect((path,)), defect=self.inspect((path,)).damage)

    def _in_order(self, survey: Survey, torn: set[Key]) -> Iterator[Candidate]:
        """Yield the candidates to resume from, in the order of preference that the module's docstring gives."""
        folder, series, recorded = self._folder, survey.found.series, self._recorded(torn)
        if ours := [it for it in recorded if it.job == self._job]:
            yield from self._unreported_after(ours[0], series)
            # To fall back on bare weights would be to start the optimizer afresh, in silence.
            yield from self._still_there(it for it in ours if it.holds >= ours[0].holds - {"weights"})
        floor_ns, is_rolled_back = -1, bool(folder.resume_from) and folder.resume_from == self._judge.record.resume_from
        if self._job and not folder.is_named:
            if not folder.is_claimed:
                return  # what was there at the first launch was the script's own affair
            floor_ns = folder.first_ns or 0
        elif is_rolled_back:
            floor_ns = self._judge.record.floor_ns
        series = [one for one in series if self._newest_ns(one) > floor_ns or not self.inspect(one[0]).files]
        earlier = [it for it in recorded if it.job != self._job and it.modified_ns > floor_ns and folder.is_named]
        yield from self._found_by_name(survey, series, earlier)
        if is_rolled_back and folder.resume_from != AFRESH and os.path.exists(folder.resume_from):
            yield self.resume_from_candidate(survey.found)

    def _recorded(self, torn: set[Key]) -> list[Save]:
        """The complete checkpoints in the ledger: those with the fullest state first, and of those the newest."""
        folder = self._folder
        if checkpointers.is_claimed(folder.root):  # whatever else the script saves there is an export
            return []
        latest: dict[tuple[str, str, str], Save] = {}  # of the saves under one name, only the last is left
        for save in reversed(self._ledger):
            is_complete = save.is_checkpoint and save.key not in torn and not shortfall(save, self._ledger)
            if is_complete and (save.folder == folder.root or not folder.is_named):
                latest.setdefault((save.job, save.folder, save.name), save)
        wanted = (it for it in latest.values() if folder.naming.admits(paths_of(it)[0]))
        return sorted(wanted, key=lambda it: (names.parse(it.name).is_extra, "optimizer" not in it.holds))

    def _still_there(self, saves: Iterable[Save]) -> Iterator[Candidate]:
        return filter(None, map(self._judge.by_record, saves))

    def _unreported_after(self, newest: Save, series: Sequence[Series]) -> Iterator[Candidate]:
        """Yield later saves in the series of `newest` that nobody reported, as of a lost node or a helper process."""
        name, reported = names.parse(newest.name), {path for save in self._ledger for path in paths_of(save)}
        depth = None if name.has_counter else 1  # further numbers in a name may be a rank's
        for one in (one for one in series if name.order and names.parse(one[0][0]).series == name.series):
            for place, entries in enumerate(one):
                if names.parse(entries[0]).order[:depth] <= name.order[:depth]:
                    break
                # A higher number with an older time is left over from an earlier run.
                changed_ns = self.inspect(entries).modified_ns or os.lstat(entries[0]).st_mtime_ns
                if reported.isdisjoint(entries) and changed_ns >= newest.modified_ns > 0:
                    candidate = self._judge.by_name(entries, one[place + 1 :])
                    yield replace(candidate, is_ours=True, is_torn=bool(candidate.defect))

    def _found_by_name(self, survey: Survey, series: list[Series], earlier: Sequence[Save]) -> Iterator[Candidate]:
        """Yield the checkpoints that this job was not seen to write. `earlier` are those that earlier jobs recorded.

        If the names suggest several kinds of checkpoint, this yields none of them and sets `survey.refusal`.
        """
        # A series that has grown since the job began is the one that the script writes, though no hook said so.
        growing = [one for one in series if self._job and self._newest_ns(one) > (self._folder.first_ns or 0)]
        chosen = _pointed_at(survey.found, series)
        if not chosen:
            if not growing and self._is_record_current(series):
                yield from (it for it in self._still_there(earlier) if it.is_torn or not it.defect)
            chosen = discover.likeliest(growing or series, self.inspect)
        chosen.sort(key=self._newest_ns, reverse=True)
        aliases = [one for one in chosen if discover.is_alias(one[0][0])]
        numbered = [one for one in chosen if one not in aliases]
        # There are two numbered series, or two names such as last.pt, and nothing shows which the script uses.
        if not growing and (len(numbered) > 1 or sum(not names.parse(one[0][0]).order for one in aliases) > 1):
            kinds = some_of(sorted(os.path.relpath(one[0][0], self._folder.root) for one in chosen))
            survey.refusal = f"{self._folder.root} holds several kinds of checkpoint ({kinds}); {_ADVICE}"
            return
        # last.ckpt is a pointer by way of a copy. Any other such name counts only if it was saved last.
        numbered_ns = self._newest_ns(numbered[0]) if numbered else 0
        ahead = [one[:1] for one in aliases if names.parse(one[0][0]).is_last or self._newest_ns(one) >= numbered_ns]
        for one in (*ahead, *numbered[:1]):
            for place, entries in enumerate(one[:_MAX_JUDGED]):
                yield self._judge.by_name(entries, one[place + 1 :])

    def _is_record_current(self, series: Sequence[Series]) -> bool:
        """Whether the folder's record knows the newest saves.

        It does not if a run without ftrun has saved here since.
        """
        recorded = {path for save in self._ledger for path in paths_of(save, all_entries=True)}
        recorded_ns = max((save.modified_ns for save in self._ledger), default=0)
        return all(self._newest_ns(one) <= recorded_ns or one[0][0] in recorded for one in series)

    def _newest_ns(self, series: Series) -> int:
        return self.inspect(series[0]).modified_ns

    def _clear_the_way(self, survey: Survey) -> None:
        """Deal with the defective saves that are newer than the first whole one, as the script might pick them.

        Those that are proven torn get a repair in the survey. One that is only in doubt sets a refusal instead.
        """
        first = survey.whole[0] if survey.whole else None
        ahead = survey.judged[: survey.judged.index(first)] if first else survey.judged
        has_saved = any(save.is_checkpoint and save.is_settled for save in self._ledger)
        if doubtful := next((it for it in ahead if not (it.is_torn or it.save)), None):
            survey.whole = []
            survey.refusal = f"the newest checkpoint, {doubtful.path}, may be incomplete: {doubtful.defect}; {_ADVICE}"
        elif ahead and not first and (has_saved or self._folder.first_ns or len(ahead) > 1):
            # Every save is defective. Starting from zero is right only if this was the job's very first, in an empty
            # folder.
            survey.refusal = (
                f"no whole checkpoint is left, though there was one ({ahead[0].name}: {ahead[0].defect}); "
                "restore one, or train from the start with --checkpoint-dir and --resume-from=none"
            )
        else:
            keep = first.contents if first else None
            for it in (it for it in ahead if it.is_torn and not any(map(repairs.is_being_written, it.contents.files))):
                survey.repairs += repairs.withdrawing(it.contents, f"torn: {it.defect}", keep)
            numbered = next((it.contents for it in survey.whole if names.parse(it.path).order), None)
            survey.repairs += repairs.for_pointers(self._folder.root, survey.found, numbered)


def _pointed_at(found: discover.Found, series: Sequence[Series]) -> list[Series]:
    """The series in which a pointer names a save, from that save back. The list holds one series, or none."""
    return [
        one[place:]
        for pointer in found.pointers
        for one in series
        for place, entries in enumerate(one)
        if names.parse(entries[0]).order and any(map(pointer.names_it, entries))
    ][:1]
