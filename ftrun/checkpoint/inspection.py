"""What one candidate holds, and what is wrong with it taken by itself."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ftrun.checkpoint import layouts, names
from ftrun.checkpoint.formats import Content, File, Kind, Reader
from ftrun.checkpoint.layouts import Layout
from ftrun.checkpoint.pickles import ABSENT
from ftrun.checkpoint.series import Candidate, scan_dir

_MAX_DEPTH = 3
_TENSOR_SUFFIXES = (*names.SUFFIXES, ".distcp", ".metadata")
_DESCRIPTION = re.compile(r"(trainer_state|[^/]*\.index|[^/]*(meta|metadata|state))\.json")
_MARKER = re.compile(r"(?i)[._]?(done|complete|completed|success)(\.txt)?")


@dataclass
class Inspection:
    candidate: Candidate
    layout: Layout
    listed: list[str]  # every file in it
    files: dict[str, File]  # the ones that were read
    damage: str | None = None  # a file is cut
    lack: str | None = None  # a file is missing, which for an older checkpoint may be on purpose
    has_tensors: bool = False
    parts: set[str] = field(default_factory=set)  # its files' names, with ranks and numbers taken out
    ranks: dict[str, list[int]] = field(default_factory=dict)  # by part

    @property
    def is_whole(self) -> bool:
        return self.has_tensors and not self.damage and not self.lack

    @property
    def saved_at(self) -> float:
        return max((file.modified_ns for file in self.files.values()), default=0) / 1e9

    @property
    def counters(self) -> tuple[int, ...]:
        main = self.files.get(os.path.basename(self.candidate.name))
        return main.content.counters if main else ()

    @property
    def counter_kinds(self) -> set[int]:
        """Files that hold different ones are different kinds of file, such as an export and a whole state."""
        return {index for index, number in enumerate(self.counters) if number != ABSENT}

    def lead_over(self, other: Inspection) -> int | None:
        """By the counters that both hold: positive if it is the later one. None if they share none."""
        leads = [
            self.counters[index] - other.counters[index] for index in sorted(self.counter_kinds & other.counter_kinds)
        ]
        return next(filter(None, leads), 0) if leads else None

    @property
    def versions(self) -> dict[str, tuple[int, int]]:
        return {name: (file.size_bytes, file.modified_ns) for name, file in self.files.items()}


def locate(root: str, candidate: Candidate) -> dict[str, str]:
    """The full path of each of its files, by the name that it has inside the checkpoint."""
    paths: dict[str, str] = {}
    for entry in candidate.entries:
        path, name = os.path.join(root, entry.path), os.path.basename(entry.path)
        if entry.is_dir:
            _walk(path, "" if entry is candidate.main else f"{name}/", _MAX_DEPTH, paths)
        else:
            paths[name] = path
    return paths


def _walk(folder: str, prefix: str, depth: int, paths: dict[str, str]) -> None:
    for found in scan_dir(folder):
        if not found.is_dir():
            paths[prefix + found.name] = found.path
        elif depth > 1 and not found.name.startswith("."):
            _walk(found.path, f"{prefix}{found.name}/", depth - 1, paths)


def inspect(candidate: Candidate, paths: dict[str, str], reader: Reader, any_format: bool) -> Inspection:
    """With `any_format`, a file in a format that we do not know counts as whole unless it is empty."""
    is_dir = candidate.main.is_dir
    layout = layouts.recognise(os.path.basename(candidate.name), paths) if is_dir else layouts.PLAIN_FILES
    found = Inspection(candidate, layout or layouts.PLAIN_FOLDER, list(paths), {})
    for name, path in sorted(paths.items()):
        holds_tensors = not is_dir or name.endswith(_TENSOR_SUFFIXES)
        if holds_tensors or _DESCRIPTION.fullmatch(name):
            file = found.files[name] = _read(reader, path)
            found.has_tensors |= holds_tensors and file.content.kind is Kind.TENSORS
            if defect := _defect(name, file, is_dir, any_format):
                found.damage = found.damage or (f"{name} {defect}" if len(paths) > 1 or is_dir else f"it {defect}")
    if any_format and paths and not found.has_tensors:
        found.files = found.files or {name: _read(reader, path) for name, path in paths.items()}
        found.has_tensors = True
    found.has_tensors |= is_dir and layout is not None
    _list_parts(found, names_vary=any_format and not is_dir)
    found.damage = found.damage or _missing_shard(found)
    found.lack = found.layout.lacks(paths)
    return found


def _read(reader: Reader, path: str) -> File:
    try:
        return reader.read(path)
    except FileNotFoundError:
        return File(Content(Kind.BLANK, "is a dangling link" if os.path.islink(path) else "is gone"), 0, 0)


def _defect(name: str, file: File, in_folder: bool, any_format: bool) -> str | None:
    kind = file.content.kind
    if name.endswith(".distcp") and kind is Kind.BLANK:
        return None  # a rank with nothing to save writes an empty shard, which the metadata does not name
    must_be_known = not any_format and (not in_folder or name.endswith(names.SURE_SUFFIXES))
    if kind is Kind.OTHER and must_be_known:
        return "is in no checkpoint format"
    if kind is Kind.BLANK and file.size_bytes and not must_be_known:
        return None  # raw numbers may well begin with zeros
    return file.content.defect


def _list_parts(found: Inspection, names_vary: bool) -> None:
    ranks = defaultdict(list)
    for entry in found.candidate.entries:
        if entry.is_dir and entry.name.rank is not None:
            ranks[entry.name.series].append(entry.name.rank)
    for path in (*found.files, *filter(_MARKER.fullmatch, found.listed)):
        folder, name = os.path.split(path)
        parsed = names.parse(name)
        part = re.sub(r"\d+", "#", os.path.join(folder, parsed.series))
        found.parts.add("main file" if names_vary and not parsed.is_companion else part)
        if parsed.rank is not None:
            ranks[part].append(parsed.rank)
    found.ranks = {part: sorted(numbers) for part, numbers in ranks.items()}


def _missing_shard(found: Inspection) -> str | None:
    for name, file in found.files.items():
        folder = os.path.dirname(name)
        for shard in sorted(file.content.refers_to):
            there = found.files.get(os.path.join(folder, shard))
            if not there or not there.size_bytes:
                return f"{os.path.join(folder, shard)} is missing or empty"
    with_metadata = {os.path.dirname(name) for name in found.files if name.endswith(".metadata")}
    for name in found.files:
        if name.endswith(".distcp") and os.path.dirname(name) not in with_metadata:
            return f"it has no {os.path.join(os.path.dirname(name), '.metadata')}"
    parsed = (names.parse(name) for name in found.files)
    for (_, total), count in Counter((name.series, name.shards) for name in parsed if name.shards).items():
        if count < total:
            return f"it has {count} of {total} shards"
    return None
