"""Making the folder show one agreed checkpoint as its newest."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from ftrun.checkpoint import overwritten
from ftrun.checkpoint.aside import Aside, copy_durably, identity
from ftrun.checkpoint.inspection import Inspection
from ftrun.checkpoint.pointers import Pointer
from ftrun.checkpoint.scan import Overwritten, Scan
from ftrun.checkpoint.series import Candidate


def pointer_defect(pointer: Pointer, newest: Inspection | None) -> str | None:
    if newest and pointer.names_it(newest.candidate):
        return None
    return f"it names {pointer.target}, which is not the newest whole checkpoint" if pointer.target else "it is empty"


def lag(rolling: Overwritten, newest: Inspection | None) -> str | None:
    """A whole last.ckpt that a crash left one save behind."""
    found = rolling.found
    is_copy = newest and overwritten.is_last(found.candidate.main) and len(found.files) == len(newest.files) == 1
    if newest and is_copy and found.counter_kinds == newest.counter_kinds and found.counters < newest.counters:
        return f"it is older than {newest.candidate.name}"
    return None


class SettlingPass:
    """One pass over one scan. Each action yields a sentence."""

    def __init__(self, root: Path, scan: Scan, keep: str | None, aside: Aside) -> None:
        self._root = root
        self._scan = scan
        self._keep = keep
        self._aside = aside
        self._keeps_overwritten = bool(scan.overwritten and scan.overwritten.found.candidate.name == keep)
        whole = scan.numbered.whole
        self._kept = next((found for found in whole if self._keeps_overwritten or found.candidate.name == keep), None)
        replaceable = [pointer.entry for pointer in scan.pointers]
        replaceable += scan.overwritten.found.candidate.entries if scan.overwritten else ()
        self._seen = {entry.path: identity(root / entry.path) for entry in replaceable}

    def carry_out(self) -> Iterator[str]:
        torn = {found.candidate: reason for found, reason in self._scan.torn}
        newer = [candidate for candidate in self._newer() if candidate not in torn]
        # Pointers go first: what is set aside below is the evidence that they are wrong.
        if self._scan.overwritten:
            # Megatron's latest_train_state.pt outranks its tracker, and may be a save ahead of it.
            uncommitted = self._kept and self._kept.layout.committed_by and self._newer()
            yield from self._mend_overwritten(self._scan.overwritten, went_back=bool(newer or uncommitted))
        for pointer in self._scan.pointers:
            if defect := pointer_defect(pointer, self._kept):
                yield from self._mend_pointer(pointer, defect)
        for candidate in newer:
            yield from self._set_aside(candidate, self._why_newer)
        for candidate, reason in torn.items():
            yield from self._set_aside(candidate, f"torn: {reason}")

    @property
    def _why_newer(self) -> str:
        return f"newer than the agreed checkpoint, {self._keep}" if self._keep else "no checkpoint was agreed"

    def _newer(self) -> list[Candidate]:
        numbered = self._scan.numbered
        if self._kept:
            return list(numbered.candidates[: numbered.candidates.index(self._kept.candidate)])
        return [found.candidate for found in numbered.whole]

    def _set_aside(self, candidate: Candidate, why: str) -> Iterator[str]:
        if moved := [entry.path for entry in candidate.entries if self._aside.move(entry.path)]:
            more = f" and {len(moved) - 1} more of its files" if len(moved) > 1 else ""
            yield f"set aside {moved[0]}{more} ({why}) in {self._aside.place}"

    def _mend_pointer(self, pointer: Pointer, defect: str) -> Iterator[str]:
        if not self._kept:
            yield from self._set_aside(Candidate((pointer.entry,)), defect)
            return
        name, target = pointer.entry.path, pointer.target_for(self._kept.candidate)

        def write(staged: Path) -> None:
            if pointer.entry.is_link:
                staged.symlink_to(target)
            else:
                staged.write_bytes(os.fsencode(target))

        if self._aside.replace(name, self._seen[name], write):
            yield f"set aside {name} ({defect}) in {self._aside.place}, and made it name {target}"

    def _mend_overwritten(self, rolling: Overwritten, went_back: bool) -> Iterator[str]:
        candidate, kept = rolling.found.candidate, self._kept
        if self._keeps_overwritten:
            if rolling.defect:
                yield from self._put_back(rolling)
            return
        why = f"torn: {rolling.defect}" if rolling.defect else lag(rolling, kept)
        lead = rolling.found.lead_over(kept) if kept else None
        is_newer = went_back if lead is None else lead > 0
        if not why and (rolling.usable or is_newer):
            why = self._why_newer
        if not why:
            return
        if not kept or kept.candidate.main.is_dir or candidate.main.is_dir or len(candidate.entries) > 1:
            yield from self._set_aside(candidate, why)
            return
        # Not a link: the script's next save would write through it, into the numbered checkpoint.
        write = functools.partial(copy_durably, self._root / kept.candidate.name)
        if self._aside.replace(candidate.name, self._seen[candidate.name], write):
            yield f"set aside {candidate.name} ({why}) in {self._aside.place}, and made it again"

    def _put_back(self, rolling: Overwritten) -> Iterator[str]:
        assert rolling.usable
        folder = os.path.dirname(rolling.found.candidate.name)
        for entry in rolling.found.candidate.entries:
            if os.path.basename(entry.path) not in rolling.paths:
                yield from self._set_aside(Candidate((entry,)), "it belongs to a torn save")
        for file, copy in rolling.paths.items():
            name = os.path.join(folder, file)
            seen = self._seen.get(name)
            is_back = seen and seen[1:] == rolling.usable.versions[file]
            if not is_back and self._aside.replace(name, seen, functools.partial(copy_durably, copy)):
                yield f"set aside {name} (torn: {rolling.defect}) in {self._aside.place}, and put its safe copy back"
