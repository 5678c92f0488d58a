"""Which candidates of a series are whole, given their neighbours and what this job has seen."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from ftrun.checkpoint import layouts, names
from ftrun.checkpoint.formats import Reader
from ftrun.checkpoint.inspection import Inspection, inspect, locate
from ftrun.checkpoint.layouts import Layout
from ftrun.checkpoint.series import Candidate

WHOLE_WANTED = 16
_ALWAYS_REREAD = 4
_MAX_REMEMBERED = 64
_FOREIGN_PROBES = 8
_SURELY_CHECKPOINT = re.compile("checkpoint|ckpt|snapshot")
_JUST_BEGUN = re.compile(r"(.*/)?(\.tmp\w*|[^/]*config\.json)")


@dataclass
class Judged:
    """One series. Each list is newest first."""

    candidates: Sequence[Candidate] = ()
    whole: list[Inspection] = field(default_factory=list)
    torn: list[tuple[Inspection, str]] = field(default_factory=list)
    thinned: list[Inspection] = field(default_factory=list)


class Judge:
    def __init__(self, root: str, any_format: bool) -> None:
        self.reader = Reader()
        self.world_size: int | None = None  # None until the job's first launch
        self.lost_parts: set[str] = set()  # what every whole checkpoint had, when none is left to show it
        self._root = root
        self._saw_several = False
        self._waived: set[str] = set()
        self._habits: set[tuple[int | None, str, tuple[int, ...]]] = set()  # world size, part, the ranks that save it
        self._any_format = any_format
        self._written_by: dict[str, int | None] = {}  # the world that ran when a name appeared
        self._inherited: dict[str, dict[str, tuple[int, int]]] = {}
        self._remembered: dict[Candidate, tuple[int, Inspection]] = {}

    def note_listing(self, paths: Collection[str]) -> None:
        self._written_by = {path: self._written_by.get(path, self.world_size) for path in paths}

    def inspect(self, candidate: Candidate) -> Inspection:
        found = inspect(candidate, locate(self._root, candidate), self.reader, self._any_format)
        found.damage = found.damage or self._interrupted_overwrite(found)
        return found

    def judge(self, candidates: Sequence[Candidate], committed: Callable[[str], int | None], reach: str) -> Judged:
        """Look at the newest few, and as far back as the one named `reach`."""
        seen: dict[int, Inspection] = {}

        def look(index: int) -> Inspection:
            if index not in seen:
                seen[index] = (self.inspect if index < _ALWAYS_REREAD else self._recall)(candidates[index])
            return seen[index]

        judged = Judged(candidates)
        if not self._are_checkpoints([look(index) for index in range(min(len(candidates), _FOREIGN_PROBES))]):
            return Judged()
        self._saw_several |= len(candidates) > 1
        layout = self._layout_of_files(candidates)
        last_needed = next((index for index, candidate in enumerate(candidates) if candidate.name == reach), 0)
        lacking: list[tuple[Inspection, str]] = []
        for index in range(len(candidates)):
            if index > last_needed and judged.whole and index >= WHOLE_WANTED + len(judged.torn):
                break
            found = look(index)
            older = [look(other) for other in range(index + 1, min(index + 3, len(candidates)))]
            lack = layout.lacks(found.listed) if layout else self._layouts_lack(found, [] if index else older)
            lack = lack or self._uncommitted(found, committed)
            lack = lack or _missing_part(found, older, (judged.whole or [seen[0]])[0], self.lost_parts)
            lack = lack or self._missing_rank(found, older[:1] + ([seen[index - 1]] if index else []))
            if found.damage:
                judged.torn.append((found, found.damage))
            elif not lack:
                judged.whole.append(found)
            elif judged.whole:
                judged.thinned.append(found)
            else:
                lacking.append((found, lack))
        # With none whole, what remains of thinned ones is still the user's trained models.
        spare = not judged.whole and (len(candidates) > 1 or bool(self.lost_parts))
        judged.thinned += [found for found, _ in lacking if spare and found.layout.thins_out]
        judged.torn += [(found, lack) for found, lack in lacking if not (spare and found.layout.thins_out)]
        return judged

    def _recall(self, candidate: Candidate) -> Inspection:
        """An older folder is read again only once it changes or comes near the top: it may have a file per rank."""
        if not candidate.main.is_dir:
            return self.inspect(candidate)
        try:
            changed_ns = os.stat(os.path.join(self._root, candidate.name)).st_ctime_ns
        except FileNotFoundError:
            return self.inspect(candidate)
        known = self._remembered.get(candidate)
        if not known or known[0] != changed_ns or not known[1].is_whole:
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            known = self._remembered[candidate] = (changed_ns, self.inspect(candidate))
        return known[1]

    def _are_checkpoints(self, newest: list[Inspection]) -> bool:
        if not newest:
            return False
        main = newest[0].candidate.main
        if self._any_format:
            return True
        if main.is_dir and main.name.sound <= names.Sound.UNKNOWN:  # run_3/ holds checkpoints, but is none
            return any(found.layout in layouts.LAYOUTS for found in newest)
        if main.is_dir and not _SURELY_CHECKPOINT.search(main.name.series):  # epoch_3/features.pt is none
            sounds = {names.parse(name).sound for found in newest for name in found.files}
            if sounds == {names.Sound.OTHER}:
                return False
        if any(found.has_tensors for found in newest):
            return not main.name.is_companion or len(newest) > 1 or not newest[0].is_whole
        # A first save that had hardly begun.
        if main.is_dir:
            begun = all(_JUST_BEGUN.fullmatch(name) for found in newest for name in found.listed)
            return begun and main.name.sound is names.Sound.CHECKPOINT
        is_empty = not any(file.size_bytes for found in newest for file in found.files.values())
        return is_empty and main.name.series.endswith(names.SURE_SUFFIXES)

    def _layout_of_files(self, candidates: Sequence[Candidate]) -> Layout | None:
        """Loose files show their layout only together: RETURNN's epoch.003.pt alone could be anyone's."""
        if candidates[0].main.is_dir:
            return None
        paths = [entry.path for candidate in candidates[:WHOLE_WANTED] for entry in candidate.entries]
        unfinished = f"{candidates[0].name.removesuffix('.pt')}.opt.pt.tmp_write"
        return layouts.recognise("", [*paths, *({unfinished} & self._written_by.keys())])

    def _layouts_lack(self, found: Inspection, older: list[Inspection]) -> str | None:
        """A script that borrows a framework's file names may leave out the same optional one every time."""
        is_habit = older and all(other.lack == found.lack and not other.damage for other in (found, *older))
        if found.lack and is_habit and not found.layout.lacks(found.listed, optional=False):
            self._waived.add(found.lack)
        return None if found.lack in self._waived else found.lack

    def _uncommitted(self, found: Inspection, committed: Callable[[str], int | None]) -> str | None:
        if not self._saw_several and layouts.has_only_begun(f"{self._root}/{found.candidate.name}", found.listed):
            return "only its weights were written"
        pointer = found.layout.committed_by
        if not pointer or not found.candidate.main.name.series.startswith("iter_"):
            return None
        number = committed(pointer)
        if number is not None and found.candidate.order > (number,):
            return f"{pointer} was never moved on to it"
        return None

    def _missing_rank(self, found: Inspection, neighbours: list[Inspection]) -> str | None:
        world = self._written_by.get(found.candidate.name)
        for part, ranks in found.ranks.items():
            expected = max(ranks[-1] + 1, world or 0)
            if len(ranks) >= expected:
                continue
            # Some scripts save on only some ranks, and then do so every time.
            peers = (other for other in neighbours if self._written_by.get(other.candidate.name) == world)
            if any(other.ranks.get(part) == ranks and not other.damage for other in peers) and not found.damage:
                self._habits.add((world, part, tuple(ranks)))
            if (world, part, tuple(ranks)) not in self._habits:
                return f"it has {part} for only {len(ranks)} of {expected} ranks"
        return None

    def _interrupted_overwrite(self, found: Inspection) -> str | None:
        """DCP would load old and new shards together. Only times show that, and a copy changes times too."""
        name = found.candidate.name
        for metadata, file in found.files.items():
            if not metadata.endswith(".metadata"):
                continue
            if self.world_size is None:
                self._inherited[name] = found.versions
            elif self._written_by.get(name) is None:
                self._inherited.setdefault(name, found.versions)
            inherited = self._inherited.get(name, {})
            for shard in sorted(os.path.join(os.path.dirname(metadata), shard) for shard in file.content.refers_to):
                written = found.files[shard]
                changed = inherited.get(shard) != (written.size_bytes, written.modified_ns)
                if changed and written.modified_ns > file.modified_ns:
                    return f"{shard} is newer than {metadata}, so an overwrite was interrupted"
        return None


def _missing_part(found: Inspection, older: list[Inspection], newest: Inspection, lost: set[str]) -> str | None:
    if not found.has_tensors:
        return "it holds no checkpoint file"
    if found.layout in (layouts.TRAINER, layouts.ACCELERATE):  # their last file vouches for the rest
        return None
    # A part that comes only now and then is optional, unless it is the optimizer: old ones are often deleted.
    wanted = set.intersection(*(other.parts for other in older)) if older else set()
    for other in (*older[:1], newest):
        wanted |= {part for part in other.parts if names.parse(part).is_optimizer}
    missing = sorted((wanted | lost) - found.parts)
    return f"it has no {missing[0]}, as its neighbours do" if missing else None
