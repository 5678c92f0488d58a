"""Links and small text files that name the newest checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ftrun.checkpoint import names
from ftrun.checkpoint.series import Candidate, Entry

_TEXT = re.compile(r"(latest|last)([-_](checkpoint|ckpt))?(\.txt)?|latest_checkpointed_iteration\.txt")
_LINK = re.compile(r"(.*[-_.])?(latest|last)([-_.].*)?")
_MAX_TEXT_BYTES = 4096


@dataclass(frozen=True)
class Pointer:
    entry: Entry
    target: str  # as it is written there

    def names_it(self, candidate: Candidate) -> bool:
        if self._is_number:
            return candidate.order[-1:] == (int(self.target),)
        return any(os.path.basename(entry.path) == self._target_name for entry in candidate.entries)

    def belongs_to(self, series: set[str], root: str) -> bool:
        """False for one that the user aimed at something else, such as a pretrained model."""
        if not self.target or self._is_number:
            return bool(series)
        folder = os.path.dirname(os.path.join(root, self.entry.path))
        path = os.path.join(folder, self.target.rstrip("/"))
        if os.path.exists(path) and not os.path.samefile(os.path.dirname(path), folder):
            return False
        name = names.parse(self._target_name)
        if name.series in series:
            return True
        is_cut = any(whole.startswith(self._target_name.lower()) for whole in series)
        return not os.path.exists(path) and (is_cut or self.entry.is_link or bool(name.order))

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
    def number(self) -> int | None:
        return int(self.target) if self._is_number else None

    @property
    def _is_number(self) -> bool:
        return not self.entry.is_link and bool(re.fullmatch("[0-9]{1,18}", self.target))

    @property
    def _target_name(self) -> str:
        return os.path.basename(self.target.rstrip("/"))


def find_pointers(root: str, entries: Iterable[Entry]) -> list[Pointer]:
    found = []
    for entry in entries:
        if entry.name.order:
            continue
        name, path = os.path.basename(entry.path), os.path.join(root, entry.path)
        try:
            if entry.is_link and _LINK.fullmatch(name):
                found.append(Pointer(entry, os.readlink(path)))
            elif _TEXT.fullmatch(name) and os.path.isfile(path) and os.path.getsize(path) <= _MAX_TEXT_BYTES:
                with open(path, "rb") as file:
                    text = os.fsdecode(file.read()).strip("\0 \r\n")
                if text.isprintable():
                    found.append(Pointer(entry, text))
        except FileNotFoundError:
            continue
    return found
