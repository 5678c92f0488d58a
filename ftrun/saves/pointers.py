"""Links and small text files that name a checkpoint, such as DeepSpeed's `latest` and Megatron's tracker."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from ftrun.saves import names

_TEXT = re.compile(r"(latest|last)([-_](checkpoint|ckpt))?(\.txt)?|latest_checkpointed_iteration\.txt")
_LINK = re.compile(r"(.*[-_.])?(latest|last)([-_.].*)?")
_MAX_TEXT_BYTES = 4096


@dataclass(frozen=True)
class Pointer:
    """A link or a text file that names a checkpoint, by its name or by its number."""

    path: str
    target: str  # as it is written there
    is_link: bool

    def names_it(self, entry: str) -> bool:
        if self.target.isdecimal() and not self.is_link:
            return names.parse(entry).order[-1:] == (int(self.target[:18]),)
        return os.path.basename(entry) == os.path.basename(self.target.rstrip("/"))

    def is_cut_from(self, entry: str) -> bool:
        """Whether the pointer holds only the beginning of the text that would name this entry."""
        whole = self.target_for(entry)
        return not self.is_link and whole != self.target and whole.startswith(self.target)

    def target_for(self, entry: str) -> str:
        """The text that would make this pointer name the entry, in the form that the pointer already uses."""
        if self.is_link:
            return os.path.relpath(entry, os.path.dirname(self.path))
        if self.target.isdecimal() or self.path.endswith("iteration.txt"):
            return str(names.parse(entry).order[-1])
        return os.path.join(os.path.dirname(self.target.rstrip("/")), os.path.basename(entry))


def may_be_pointer(name: str, is_link: bool) -> bool:
    return bool((_LINK if is_link else _TEXT).fullmatch(name))


def read_pointers(paths: Iterable[str]) -> Iterator[Pointer]:
    """Read the pointers at these paths, except any that leads to another folder, such as to a pretrained model."""
    for path in paths:
        with suppress(FileNotFoundError, IsADirectoryError):
            if is_link := os.path.islink(path):
                target = os.readlink(path)
            else:
                with open(path, "rb") as file:
                    target = os.fsdecode(file.read(_MAX_TEXT_BYTES)).removeprefix("\ufeff").strip("\0 \t\r\n")
            folder, named = os.path.dirname(path), os.path.join(os.path.dirname(path), target.rstrip("/"))
            is_inside = names.lies_in(os.path.realpath(named), os.path.realpath(folder))
            if target.isprintable() and (is_inside or not os.path.exists(named)):
                yield Pointer(path, target, is_link)
