"""Is this save whole? The answer draws on what the ranks reported, and on the files' own formats."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ftrun.ledger import MAX_ENTRIES, Key, Save, merged, peers_of, shortfall
from ftrun.saves import format_1, names
from ftrun.saves.discover import Entries, Found
from ftrun.saves.files.repairs import Torn
from ftrun.saves.folder import PART_PREFIX, Folder, Undo
from ftrun.saves.log import MISSING, FileHistory
from ftrun.saves.owner import OWNER_FILE
from ftrun.saves.verify.contents import Contents, inspect, scan_dir, version_of
from ftrun.words import some_of

_LAST_WORDS_NS = 2 * 10**9  # a job's ranks may write for so long after its owner's last beat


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


@dataclass(frozen=True)
class Witnessed:
    """What a job knows of its own saves, beyond what the folder's record says."""

    job: str = ""
    saves: Sequence[Save] = ()
    undo: Undo | None = None  # this node's files in them
    has_lost_a_node: bool = False  # whose last reports may be missing


class Judge:
    """Judges the saves in a folder, for one look. It reads each checkpoint once, and raises OSError if it cannot."""

    def __init__(self, folder: Folder, seen: Witnessed, fresh: bool) -> None:
        self._folder, self._seen = folder, seen
        self.inspect = functools.cache(
            lambda entries: inspect(folder.reader, entries, fresh, any_format=bool(folder.naming.pattern))
        )
        self.record, parts = folder.record(), folder.parts().values()
        stored = merged(self.record.saves, (save for part in parts for save in part.saves))
        self.ledger = merged(sorted((*seen.saves, *stored), key=lambda save: save.job == seen.job))
        self._undo: dict[Key, dict[str, FileHistory]] = {}
        for key, files in (*(item for part in parts for item in part.undo), *(seen.undo or {}).items()):
            for path, file in files.items():  # where several nodes have written one file, the first has its old version
                both = self._undo.setdefault(key, {}).get(path, file), file
                self._undo[key][path] = min(both, key=lambda it: (not it.kept, (it.before or MISSING)[1]))

    def torn(self, found: Found) -> Iterator[Torn]:
        """Yield the saves that fall short, from the end of the last generation back to its last whole checkpoint."""
        ledger = self.ledger
        for save in reversed([it for it in ledger if it.key[:2] == ledger[-1].key[:2]]):
            reason, files = shortfall(save, ledger) or self._doubt_on_disk(save, found), self._undo.get(save.key, {})
            if not reason and save.is_checkpoint:
                return
            # An earlier job's torn save is left alone if somebody has written to its files since.
            if reason and (save.job == self._seen.job or not self._has_been_saved_over(save, files)):
                yield Torn(save, reason, files, [it for it in ledger[: ledger.index(save)] if it.is_checkpoint])

    def by_record(self, save: Save) -> Candidate | None:
        """Judge a save that was seen to be complete, as it is now. Returns None if it is no longer there."""
        now = self._now(save)
        # An older time is that of a version that was put back, or one that this node's mount still shows.
        if not os.path.lexists(now.entries[0]) or (save.is_reused and 0 < now.modified_ns <= self._previous_ns(save)):
            return None
        is_later = [file.modified_ns > save.modified_ns > 0 for file in now.files.values()]
        # A script may touch up a finished save, so mixed times count only if another save may have gone over it.
        may_be_overwritten = self._seen.has_lost_a_node or any(
            it.job == save.job and it.key > save.key and save.name in it.entries for it in self.ledger
        )
        is_mixed = may_be_overwritten and any(is_later) and not all(is_later)
        proof = now.damage or "some of its files are of a later save" * is_mixed
        missing = next((f"{os.path.basename(it)} is missing" for it in now.entries if not os.path.lexists(it)), "")
        doubt = missing or now.missing_commit * ("DCP metadata" in save.holds)
        as_seen = None if is_later and all(is_later) else save
        return Candidate(save.folder, now, as_seen, save.job == self._seen.job, proof or doubt, bool(proof))

    def by_name(self, entries: Entries, older: Sequence[Entries]) -> Candidate:
        """Judge a save that nobody saw being written. What the `older` saves lack too is not held against it."""
        now, before = self.inspect(entries), [self.inspect(other) for other in older[:2]]
        is_ours = bool(self._seen.job) and now.modified_ns > (self._folder.first_ns or 0)
        is_usual = now.has_tensors and before and all(it.missing_commit == now.missing_commit for it in before)
        proof, doubt = now.damage or ("" if is_usual else now.missing_commit), ""
        # With no proof, it is still in doubt if it has no weights, or lacks the optimizer that the saves before it
        # have.
        lacks_optimizer = before and all(it.optimizer_shown > now.optimizer_shown for it in before)
        if not (proof or now.any_format) and (lacks_optimizer or not now.has_weights):
            file_names = [{os.path.basename(path) for path in it.files} for it in (now, *before[:1])]
            lacking = sorted(file_names[-1] - file_names[0]) if os.path.isdir(entries[0]) else []
            doubt = f"it lacks {some_of(lacking) or ('an optimizer' if now.has_weights else 'its weights')}"
        return Candidate(self._folder.root, now, None, is_ours, proof or doubt, bool(proof or (doubt and is_ours)))

    def _now(self, save: Save) -> Contents:
        """Inspect the files of this save as they are now."""
        paths = paths_of(save)
        if len(save.entries) == MAX_ENTRIES:  # the record names only the first few of many shards
            kinds = {(name.series, name.order) for name in map(names.parse, paths)}
            beside = sorted(it.path for it in scan_dir(os.path.dirname(paths[0])))
            paths += tuple(
                it
                for it in beside
                if it not in paths and ((name := names.parse(it)).series, name.order) in kinds and name.shards
            )
        return self.inspect(paths)

    def _doubt_on_disk(self, save: Save, found: Found) -> str:
        """What the files show to be wrong with a save that was under way, where its reports show nothing.

        Or else "".
        """
        if save.is_settled or not save.entries:
            return ""
        is_examined, now = save.modified_ns > 0, self._now(save)
        if save.is_reused and not is_examined:
            return "its node was lost while writing it"
        if not now.paths or peers_of(save, self.ledger):
            return "" if is_examined else now.damage
        # A job's first save has no peers. If it goes over an earlier job's, it must replace all of that.
        old = next((it for series in found.series for it in series if now.entries[0] in it), now.entries)
        old_files = [path for path in self.inspect(old).files if path.endswith(names.TENSOR_SUFFIXES)]
        if save.is_reused and save.state_files < len(old_files):
            return "it had replaced only some of the last save's files"
        return now.damage or now.missing_commit or now.missing_end

    def _has_been_saved_over(self, save: Save, files: dict[str, FileHistory]) -> bool:
        """Whether these files were written again after the job that died in this save, as by a run without ftrun."""
        notes = self._folder.notes
        signs = filter(None, map(notes.find, (OWNER_FILE, format_1.FILE, *notes.names(PART_PREFIX))))
        died_ns = max((path.stat().st_mtime_ns for path in signs), default=0) + _LAST_WORDS_NS
        paths = (*files, *self.inspect(paths_of(save)).files) if save.entries else files
        return any((version_of(path) or MISSING)[1] > died_ns for path in paths)

    def _previous_ns(self, save: Save) -> int:
        """When the last version under this save's name was written, before the save itself."""
        before = [it.modified_ns for it in self.ledger[: self.ledger.index(save)] if it.name == save.name]
        replaced = [file.before[1] for file in self._undo.get(save.key, {}).values() if file.before]
        return max([*before, *replaced], default=0)


def paths_of(save: Save, all_entries: bool = False) -> Entries:
    """The paths that a resume from this save needs or, with `all_entries`, all of its paths.

    A numbered save does not depend on last.pt or best.pt, which the next save overwrites.
    """
    is_numbered = bool(names.parse(save.name).order)

    def is_needed(name: names.Name) -> bool:
        return not name.is_extra and (bool(name.order) or not is_numbered)

    own = (it for it in save.entries if all_entries or it == save.name or is_needed(names.parse(it)))
    return tuple(os.path.join(save.folder, name) for name in own)
