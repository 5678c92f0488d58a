"""Links and small text files that name a checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.listing import Entry
from ftrun.checkpoint.inspect.series import Candidate, Series

_TEXT = re.compile(r"(latest|last)([-_](checkpoint|ckpt))?(\.txt)?|latest_checkpointed_iteration\.txt")
_LINK = re.compile(r"(.*[-_.])?(latest|last)([-_.].*)?")
_MAX_TEXT_BYTES = 4096


@dataclass(frozen=True)
class Pointer:
    entry: Entry
    target: str  # as it is written there

    def names_it(self, candidate: Candidate) -> bool:
        if os.path.dirname(self.entry.path) not in ("", os.path.dirname(candidate.name)):
            return False
        if self._is_number:
            return candidate.order[-1:] == (int(self.target),)
        return any(os.path.basename(name) == self._target_name for name in candidate.names)

    def is_cut(self, series: Series) -> bool:
        """It names nothing, and holds only the beginning of a save's name."""
        if self.entry.is_link or any(map(self.names_it, series.candidates)):
            return False
        return any(self.target_for(candidate).startswith(self.target) for candidate in series.candidates[:3])

    def target_for(self, candidate: Candidate) -> str:
        """In the same form as before."""
        if self._is_number or self.entry.path.endswith("iteration.txt"):
            return str(candidate.order[-1])
        series = names.parse(self._target_name).series
        entry = next((entry for entry in candidate.entries if entry.name.series == series), candidate.main)
        if self.entry.is_link:
            return os.path.relpath(entry.path, os.path.dirname(self.entry.path) or ".")
        return os.path.join(os.path.dirname(self.target.rstrip("/")), os.path.basename(entry.path))

    @property
    def _is_number(self) -> bool:
        return not self.entry.is_link and bool(re.fullmatch("[0-9]{1,18}", self.target))

    @property
    def _target_name(self) -> str:
        return os.path.basename(self.target.rstrip("/"))


def may_be_pointer(name: str) -> bool:
    return bool(_TEXT.fullmatch(os.path.basename(name)))


def find_pointers(root: str, entries: Iterable[Entry]) -> list[Pointer]:
    """Leaves out any that the user aimed at something in another folder, such as a pretrained model."""
    found = []
    for entry in entries:
        if entry.name.order:
            continue
        name, path = os.path.basename(entry.path), os.path.join(root, entry.path)
        try:
            if entry.is_link and _LINK.fullmatch(name):
                target = os.readlink(path)
            elif _TEXT.fullmatch(name) and os.path.isfile(path) and os.path.getsize(path) <= _MAX_TEXT_BYTES:
                with open(path, "rb") as file:
                    target = os.fsdecode(file.read()).removeprefix("\ufeff").strip("\0 \t\r\n")
            else:
                continue
            if target.isprintable() and not _leads_elsewhere(os.path.dirname(path), target):
                found.append(Pointer(entry, target))
        except FileNotFoundError:
            continue
    return found


def _leads_elsewhere(folder: str, target: str) -> bool:
    path = os.path.join(folder, target.rstrip("/"))
    if not target or not os.path.exists(path):
        return False
    return os.path.commonpath([os.path.realpath(os.path.dirname(path)), real := os.path.realpath(folder)]) != real
