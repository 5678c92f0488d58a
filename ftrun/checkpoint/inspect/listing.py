"""The entries of a folder that may matter. It is listed again only as often as that is cheap."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import os
import re
import time
from dataclasses import dataclass

from ftrun.checkpoint.inspect import checkpointers, names
from ftrun.checkpoint.inspect.names import Likelihood, Name

INNER_FOLDER = "checkpoints"  # Accelerate's, inside its project folder
_IDLE_SHARE = 400  # the time between listings, as a multiple of what one costs
_NO_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_TELLING = re.compile(
    r"ckpt|checkpoint|snapshot|la(te)?st|epoch|step|iter|model|state|weights"
    r"|\.(pt|pth|safetensors|bin|pkl|tar|distcp|npz|h5|keras|msgpack|joblib)"
)
_MEDIA = (".png", ".jpg", ".jpeg", ".wav", ".mp4", ".log", ".csv", ".py", ".yaml", ".yml", ".jsonl", ".lock")


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # inside the folder
    name: Name
    is_dir: bool
    is_link: bool = False


def entry_at(path: str, is_dir: bool, is_link: bool = False) -> Entry:
    folder, name = os.path.split(path)
    parent = os.path.basename(folder)
    return Entry(path, names.parse(f"{parent}_{name}" if _is_split_name(parent) else name), is_dir, is_link)


def scan_dir(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


class Lister:
    def __init__(self, root: str, pattern: str | None) -> None:
        self._root, self.pattern = root, pattern
        self._segments = [segment for segment in (pattern or "").split("/") if segment not in ("", ".")]
        self._entries: dict[str, Entry] = {}
        self._expected: dict[str, None] = {}
        self._due_at = 0.0
        self.is_checkpointers = False

    def entry_name(self, path: str) -> str:
        """Of the entry that holds the file at `path`."""
        first, *rest = steps = path.split("/")
        goes_deeper = bool(rest) and (first == INNER_FOLDER or (_is_split_name(first) and path.endswith(".ckpt")))
        return "/".join(steps[: len(self._segments) or 1 + goes_deeper])

    def expect(self, name: str) -> None:
        """It is about to appear or go, so it is looked for even between listings."""
        self._expected.pop(name, None)
        self._expected[name] = None
        if len(self._expected) > 64:
            self._refresh(oldest := next(iter(self._expected)))
            del self._expected[oldest]

    def entries(self, fresh: bool) -> list[Entry]:
        if fresh or time.monotonic() >= self._due_at:
            began, cpu_s = time.monotonic(), time.thread_time()
            self._entries = {entry.path: entry for entry in self._list()}
            self.is_checkpointers = not self.pattern and checkpointers.is_claimed(self._root)
            cost_s = time.thread_time() - cpu_s + (time.monotonic() - began) / 20
            self._due_at = time.monotonic() + _IDLE_SHARE * cost_s
        else:
            for name in self._expected:
                self._refresh(name)
        if self.is_checkpointers:  # any other weights there are exports
            return [entry for entry in self._entries.values() if entry.is_dir and checkpointers.is_own_name(entry.path)]
        return list(self._entries.values())

    def matches(self, path: str) -> bool:
        steps = path.split("/")
        return len(steps) == len(self._segments) and all(map(fnmatch.fnmatchcase, steps, self._segments))

    def describe(self, path: str, is_dir: bool, is_link: bool = False) -> Entry:
        entry = entry_at(path, is_dir, is_link)
        if not self.matches(path) or entry.name.order or entry.name.rank is not None:
            return entry
        order = names.parse(path).order or tuple(map(int, re.findall(r"\d{1,18}", path)))
        return dataclasses.replace(entry, name=dataclasses.replace(entry.name, order=order))

    def _refresh(self, name: str) -> None:
        path = os.path.join(self._root, name)
        if os.path.lexists(path):
            self._entries[name] = self.describe(name, os.path.isdir(path), os.path.islink(path))
        else:
            self._entries.pop(name, None)

    def _list(self) -> list[Entry]:
        """Unlike glob, this raises on a folder that it cannot read, and follows no link out of the root."""
        top = self._list_in("", self._segments[0] if self._segments else "")
        listed, level = top, top
        for depth, segment in enumerate(self._segments[1:]):
            places = [entry.path for entry in level if _may_enter(entry, self._segments[depth])]
            level = [entry for place in places for entry in self._list_in(place, segment)]
            listed = top + level
        for entry in () if self.pattern else top:
            if _may_enter(entry, INNER_FOLDER):
                listed = listed + self._list_in(entry.path, "")
            elif _may_enter(entry, "*") and _is_split_name(entry.path):
                if files := [inner for inner in self._list_in(entry.path, "") if inner.path.endswith(".ckpt")]:
                    listed = [other for other in listed if other is not entry] + files
        return listed

    def _list_in(self, place: str, wanted: str) -> list[Entry]:
        prefix, found = os.path.join(place, ""), []
        for item in scan_dir(os.path.join(self._root, place)):
            name = item.name
            if name[0] == "." or (name.endswith(_MEDIA) and not wanted):
                continue
            shape, is_dir = os.fsencode(name).translate(_NO_DIGITS), item.is_dir()
            if _may_matter(shape, is_dir) or (wanted and fnmatch.fnmatchcase(name, wanted)):
                known, is_link = self._entries.get(prefix + name), item.is_symlink()
                is_same = known is not None and (known.is_dir, known.is_link) == (is_dir, is_link)
                found.append(known if known and is_same else self.describe(prefix + name, is_dir, is_link))
        return found


@functools.lru_cache(maxsize=4096)
def _may_matter(shape: bytes, is_dir: bool) -> bool:
    """By the name with all digits alike, so that 50,000 samples cost one parse."""
    text = os.fsdecode(shape).lower()
    if not (is_dir or _TELLING.search(text) or text.endswith("-unfinished")):
        return False
    return names.parse(text).likelihood is not Likelihood.OTHER or bool(
        re.search("best|final|lightning|ckpt|checkpoint", text)
    )


def _may_enter(entry: Entry, segment: str) -> bool:
    return entry.is_dir and not entry.is_link and fnmatch.fnmatchcase(os.path.basename(entry.path), segment)


def _is_split_name(folder: str) -> bool:
    """Lightning's file name with a metric called val/loss in it is a folder, epoch=3-val, and a file."""
    return "=" in folder and not folder.endswith(".ckpt") and names.parse(folder).has_counter
