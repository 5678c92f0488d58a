"""Making a folder ready for a launch: undoing torn saves, applying --resume-from, and mending pointers.

No rank may be running anywhere.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ftrun.errors import UsageError
from ftrun.saves import discover, names
from ftrun.saves.choose import AFRESH, Chooser, Survey
from ftrun.saves.files import repairs
from ftrun.saves.files.aside import Aside
from ftrun.saves.files.repairs import Repair, Torn
from ftrun.saves.folder import Folder, FolderRecord
from ftrun.saves.judge import Candidate, paths_of
from ftrun.saves.verify.contents import Contents

UNDECODABLE = "it could not be decoded"
_ROUNDS = 4  # each repair may bring the next to light: a torn save, then a rollback, then a pointer to either


class Settler:
    """Makes the repairs that a Chooser calls for. Each method yields a sentence for each move that it makes.

    `look` makes a fresh Chooser for the folder.
    """

    def __init__(self, folder: Folder, look: Callable[[], Chooser]) -> None:
        self._folder, self._look, self._aside = folder, look, folder.aside()
        self.torn_files: list[Path] = []  # where the files of the undone saves have gone

    def settle(self, keep: str | None = None, why_not_newer: str = "") -> Iterator[str]:
        """Repair the folder until nothing is left to do.

        If `why_not_newer` gives a reason, this job's whole saves that are newer than the one called `keep` go too.
        """
        try:
            for _ in range(_ROUNDS):
                survey = (chooser := self._look()).survey()
                if survey.torn:
                    yield from self._undo(survey.torn)
                elif survey.rival:
                    return
                elif is_rolling_back(self._folder):
                    yield from self._roll_back(chooser, survey)
                elif needed := survey.repairs or self._newer_than(keep, survey, why_not_newer, chooser):
                    yield from repairs.carry_out(needed, self._aside)
                else:
                    return
        finally:
            self._aside.close()

    def undo_what_is_sure(self) -> Iterator[str]:
        """Undo the saves that are certainly torn, when a job ends.

        A first save that is only in doubt stays in place.
        """
        survey = self._look().survey(wait=False)
        sure = [it for it in survey.torn if it.save.flaw or it.save.is_reused or it.earlier]
        yield from self._undo(sure)
        if sure:
            yield from repairs.carry_out(self._look().survey(wait=False).repairs, self._aside)
            self._aside.close()

    def _undo(self, all_torn: Sequence[Torn]) -> Iterator[str]:
        for torn in all_torn:
            root = os.path.commonpath([torn.save.folder, *(path for path, it in torn.files.items() if it.kept)])
            aside = self._aside if root == self._folder.root else Aside(Path(root), Path(torn.save.folder, names.HOME))
            before = len(aside.moved)
            yield from repairs.undo(torn, aside)
            self.torn_files += aside.moved[before:] * torn.restores
            aside.close()

    def _newer_than(self, keep: str | None, survey: Survey, why: str, chooser: Chooser) -> list[Repair]:
        """The repairs that set aside the whole saves that are newer than `keep`."""
        place = next((place for place, it in enumerate(survey.whole) if it.name == keep), 0)
        may_move_found = self._folder.is_named and why == UNDECODABLE
        newer = [it for it in survey.whole[:place] if why and (it.is_ours or may_move_found)]
        going = [chooser.inspect((path,)) for it in newer if it.save for path in _aliases(it)] + [
            it.contents for it in newer
        ]
        return [repair for it in going for repair in repairs.withdrawing(it, why, survey.whole[place].contents)]

    def _roll_back(self, chooser: Chooser, survey: Survey) -> Iterator[str]:
        """Apply --resume-from: set aside what lies beyond it, and note in the record that this was done."""
        start = start_of(self._folder, chooser, survey)
        keep = start.contents if start and names.lies_in(start.path, self._folder.root) else None
        going = _beyond(keep, chooser, survey)
        needed = [repair for it in going for repair in repairs.withdrawing(it, "it lies beyond --resume-from", keep)]
        yield from repairs.carry_out(list(dict.fromkeys(needed)), self._aside)
        self._folder.fold_parts(())
        left = self._look().survey().found.series
        floor_ns = max((chooser.inspect(series[0]).modified_ns for series in left), default=0)
        saves = (start.save,) if start and start.save else ()
        self._folder.write_record(FolderRecord(saves=saves, resume_from=self._folder.resume_from, floor_ns=floor_ns))


def is_rolling_back(folder: Folder) -> bool:
    """Whether --resume-from has yet to be applied. That is done once, so a requeued job goes on from its own saves."""
    return bool(folder.resume_from) and folder.resume_from != folder.record().resume_from


def start_of(folder: Folder, chooser: Chooser, survey: Survey) -> Candidate | None:
    """What --resume-from names. Raises UsageError if a script could not start from that."""
    if folder.resume_from == AFRESH:
        return None
    start = chooser.resume_from_candidate(survey.found)
    if start.defect or not os.path.exists(start.path):
        problem = f"is not a complete checkpoint ({start.defect})" if os.path.exists(start.path) else "does not exist"
        raise UsageError(
            f"--resume-from: {folder.resume_from} {problem}; `ftctl checkpoints {folder.root}` shows what is there"
        )
    return start


def _beyond(start: Contents | None, chooser: Chooser, survey: Survey) -> list[Contents]:
    """The checkpoints that are later than `start` or, with no `start`, all of the run's.

    Another experiment's series in the same folder is left out.
    """
    series = survey.found.series
    own = [one for one in series if start and any(start.entries[0] in entries for entries in one)]
    chosen = [one for one in series if any(it.path in entries for it in survey.judged for entries in one)]
    going = [
        entries
        for one in own
        for entries in one[: next(n for n, it in enumerate(one) if start and start.entries[0] in it)]
    ]
    going += [entries for one in chosen if start is None for entries in one]
    aliases = [
        one[0]
        for one in series
        if one not in own and discover.is_alias(one[0][0]) and names.parse(one[0][0]).says_resumable
    ]
    recorded = [paths_of(save) for save in survey.ledger if save.is_checkpoint and not names.parse(save.name).is_extra]
    is_same_run = start is None or any(start.entries[0] in paths for paths in recorded)
    for entries in (*aliases, *recorded * is_same_run):
        found = chooser.inspect(entries)
        # A script that loads last.pt must land on the same save.
        is_other_last = names.parse(entries[0]).is_last and start and found.digest != start.digest
        going += [entries] * bool(start is None or is_other_last or found.modified_ns > start.modified_ns)
    return [chooser.inspect(entries) for entries in dict.fromkeys(going) if not (start and start.entries[0] in entries)]


def _aliases(candidate: Candidate) -> list[str]:
    """The paths such as last.pt that were saved along with this numbered checkpoint."""
    paths = paths_of(candidate.save, all_entries=True) if candidate.save else ()
    return [
        path
        for path in paths
        if names.parse(path).is_last and path not in candidate.contents.entries and not os.path.islink(path)
    ]
