"""What one candidate holds, and what is wrong with it taken by itself."""

from __future__ import annotations

import enum
import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ftrun.checkpoint.inspect import layouts, names
from ftrun.checkpoint.inspect.formats import Content, File, Kind, Reader
from ftrun.checkpoint.inspect.layouts import Layout
from ftrun.checkpoint.inspect.listing import scan_dir
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.pickles import ABSENT
from ftrun.checkpoint.inspect.series import Candidate

TENSOR_SUFFIXES = (*names.SUFFIXES, ".distcp", ".metadata")
_DCP_SUFFIXES = (".distcp", ".metadata")
_MAX_DEPTH = 3
_MAX_SIDE_FILES, _MAX_SIDE_KINDS, _MAX_SIDE_JSON_BYTES = 64, 12, 1 << 16
_SAME_SAVE_S = 2.0
_SLOW_OPEN_S, _READERS = 0.002, 32
_DESCRIPTION = re.compile(r"(trainer_state|[^/]*\.index|[^/]*(meta|metadata|state))\.json")
_DONE_MARK = re.compile(r"(?i)[._]?(done|complete|completed|success)(\.txt)?")
_SHARD = re.compile(r"[^/]*(__\d+_\d+\.distcp)$")

Versions = dict[str, tuple[int, int]]  # size and time of modification, by path inside the checkpoint folder


class Weight(enum.IntEnum):
    ODD = 0  # in a side file: it counts only against earlier saves that lack the flaw
    EARLY = 1  # as in a save that has only begun, but also in an export: proof only for a save that was under way
    UNCOMMITTED = 2  # its format's commit marker is missing
    EMPTY = 3  # a state file is
    CUT = 4


@dataclass(frozen=True)
class Flaw:
    weight: Weight
    part: str  # by which two saves have the same flaw
    text: str
    file: str = ""


@dataclass(frozen=True)
class Contents:
    candidate: Candidate
    layout: Layout | None
    paths: Mapping[str, str]  # where each file is, by its path inside the checkpoint folder
    files: Mapping[str, File]  # the ones that were read, by the same
    any_format: bool = False
    is_marked_unfinished: bool = False

    @cached_property
    def has_tensors(self) -> bool:
        if self.any_format:
            return any(file.size_bytes for file in self.files.values())
        return any(f.content.kind is Kind.TENSORS and not name.endswith(".json") for name, f in self.files.items())

    @cached_property
    def has_optimizer(self) -> bool:
        return any(
            file.content.has_optimizer or names.parse(self.inner(name)).is_optimizer
            for name, file in self.files.items()
        )

    @property
    def has_weights(self) -> bool:
        return any(file.content.has_weights for file in self.files.values())

    @property
    def saved_at(self) -> float:
        return max((file.modified_ns for file in self.files.values()), default=0) / 1e9

    @property
    def versions(self) -> Versions:
        return {name: file.version for name, file in self.files.items()}

    @property
    def counters(self) -> tuple[int, ...]:
        """The epoch and step that are stored in it."""
        main = self.files.get(self.candidate.name) or self.files.get(f"{self.candidate.name}/meta.pt")
        return main.content.counters if main else ()

    def lead_over(self, other: Contents) -> int | None:
        """By the counters that both hold: positive if it is the later one. None if they share none."""
        pairs = zip(self.counters, other.counters, strict=False)
        leads = [ours - theirs for ours, theirs in pairs if ABSENT not in (ours, theirs)]
        return next(filter(None, leads), 0) if leads else None

    def inner(self, name: str) -> str:
        """A file's path inside the checkpoint."""
        return inner_name(self.candidate, name)

    def part_of(self, name: str) -> str:
        """A file's name with ranks and numbers taken out."""
        folder, base = os.path.split(self.inner(name))
        parsed = names.parse(base)
        if self.any_format and not self.candidate.main.is_dir and not parsed.is_companion:
            return "main file"
        return re.sub(r"\d+", "#", os.path.join(folder, parsed.series))

    def parts(self, unchanged: Versions | None = None) -> dict[str, int]:
        """How many files of each kind it has, leaving out any that are still as in `unchanged`."""
        marks = [name for name in self.paths if _DONE_MARK.fullmatch(os.path.basename(name))]
        written = [name for name, version in self.versions.items() if (unchanged or {}).get(name) != version]
        return dict(Counter(map(self.part_of, written + marks)))

    def side_files(self, written_with_it: bool = False) -> tuple[str, ...]:
        """The kinds of its other files that are not empty or cut, such as progress.json."""
        others = {name: path for name, path in self.paths.items() if name not in self.files}
        visible = {name: others[name] for name in sorted(others) if "/." not in name}
        until_ns = (self.saved_at + _SAME_SAVE_S) * 1e9 if written_with_it else float("inf")  # not a later score
        present = [
            name
            for name, (size_bytes, modified_ns) in versions_of(dict(list(visible.items())[:_MAX_SIDE_FILES])).items()
            if size_bytes and modified_ns <= until_ns and not _is_cut_json(others[name], size_bytes)
        ]
        kinds = dict.fromkeys(re.sub(r"\d+", "#", self.inner(name))[-80:] for name in present)
        return tuple(kinds)[:_MAX_SIDE_KINDS]

    @cached_property
    def flaws(self) -> list[Flaw]:
        """The weightiest first."""
        flaws = [*self._broken_files(), *self._missing_shards(), *self._missing_marks()]
        return sorted(flaws, key=lambda flaw: -flaw.weight)

    def _broken_files(self) -> Iterator[Flaw]:
        for name, file in self.files.items():
            inner, kind, defect = self.inner(name), file.content.kind, file.content.defect
            is_state = holds_state(inner) or not self.candidate.main.is_dir
            must_be_known = not self.any_format and inner.endswith(names.SURE_SUFFIXES)
            if kind is Kind.BLANK and (inner.endswith(".distcp") or (file.size_bytes and not must_be_known)):
                continue  # a rank with nothing to save writes an empty shard, and raw numbers may begin with zeros
            text = f"{inner if len(self.paths) > 1 or self.candidate.main.is_dir else 'it'} {defect}"
            if defect and is_state:
                yield Flaw(Weight.EMPTY if kind is Kind.BLANK else Weight.CUT, self.part_of(name), text, name)
            elif defect:
                yield Flaw(Weight.ODD, self.part_of(name), text, name)
            elif kind is Kind.OTHER and must_be_known:
                yield Flaw(Weight.ODD, self.part_of(name), f"{inner} is in no checkpoint format", name)

    def _missing_shards(self) -> Iterator[Flaw]:
        present = {_SHARD.sub(r"\1", name) for name, file in self.files.items() if file.size_bytes}
        for name, file in self.files.items():
            shards = (os.path.join(os.path.dirname(name), shard) for shard in sorted(file.content.refers_to))
            if missing := next((shard for shard in shards if shard not in present), None):
                yield Flaw(Weight.CUT, self.part_of(name), f"{self.inner(missing)} is missing or empty")
        parsed = (names.parse(self.inner(name)) for name in self.files)
        for (series, total), count in Counter((name.series, name.shards) for name in parsed if name.shards).items():
            if count < total:
                yield Flaw(Weight.EARLY, series, f"it has {count} of {total} shards")

    def _missing_marks(self) -> Iterator[Flaw]:
        listed, layout = [self.inner(name) for name in self.paths], self.layout
        with_metadata = {os.path.dirname(name) for name in listed if name.endswith(".metadata")}
        for folder in sorted({os.path.dirname(name) for name in listed if name.endswith(".distcp")} - with_metadata):
            yield Flaw(Weight.UNCOMMITTED, ".metadata", f"it has no {os.path.join(folder, '.metadata')}")
        if self.is_marked_unfinished:
            yield Flaw(Weight.UNCOMMITTED, "unfinished", "it is still marked as unfinished")
        if not self.has_tensors:
            yield Flaw(Weight.EARLY, "tensors", "it holds no checkpoint file")
        if layout is None:
            return
        if layout.unfinished_if and (mark := layouts.first_match(layout.unfinished_if, listed)):
            yield Flaw(Weight.UNCOMMITTED, "unfinished", f"it still has {mark}")
        for weight, needed in ((Weight.UNCOMMITTED, layout.commit_marker), (Weight.EARLY, layout.ends_with)):
            if needed and not layouts.first_match(needed[0], listed):
                yield Flaw(weight, needed[1], f"it has no {needed[1]}")


def _is_cut_json(path: str, size_bytes: int) -> bool:
    if path.endswith(".json") and size_bytes <= _MAX_SIDE_JSON_BYTES:
        with suppress(FileNotFoundError, ValueError, RecursionError), open(path, "rb") as file:
            json.load(file)
            return False
        return True
    return False


def holds_state(inner: str) -> bool:
    """Of a file in a checkpoint's folder: one that a resume is sure to need, unlike pending.bin or samples.pt."""
    name = names.parse(os.path.basename(inner))
    if inner.endswith(_DCP_SUFFIXES) or inner == "trainer_state.json":
        return True
    if not inner.endswith(names.SUFFIXES) or name.likelihood is Likelihood.OTHER:
        return False
    return inner.endswith(names.SURE_SUFFIXES) or name.likelihood is Likelihood.CHECKPOINT or name.is_companion


def inner_name(candidate: Candidate, name: str) -> str:
    if candidate.main.is_dir and name.startswith(f"{candidate.name}/"):
        return name[len(candidate.name) + 1 :]
    return name.removeprefix(os.path.join(os.path.dirname(candidate.name), ""))


def unfinished_mark(candidate: Candidate) -> str:
    """NeMo's, beside the save."""
    return f"{candidate.name.removesuffix('.ckpt')}-unfinished"


def locate(root: str, candidate: Candidate) -> dict[str, str]:
    paths: dict[str, str] = {}
    for entry in candidate.entries:
        if entry.is_dir:
            _walk(root, entry.path, _MAX_DEPTH, paths)
        elif os.path.lexists(path := os.path.join(root, entry.path)):
            paths[entry.path] = path
    return paths


def _walk(root: str, folder: str, depth: int, paths: dict[str, str]) -> None:
    for found in scan_dir(os.path.join(root, folder)):
        if not found.is_dir():
            paths[f"{folder}/{found.name}"] = found.path
        elif depth > 1 and not found.name.startswith("."):
            _walk(root, f"{folder}/{found.name}", depth - 1, paths)


def versions_of(paths: Mapping[str, str]) -> Versions:
    versions = {}
    for name, path in paths.items():
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        versions[name] = status.st_size, status.st_mtime_ns
    return versions


class Inspector:
    """With `any_format`, a file in a format that we do not know counts as whole unless it is empty."""

    def __init__(self, root: str, any_format: bool) -> None:
        self.root, self.any_format = root, any_format
        self.reader = Reader()

    def inspect(self, candidate: Candidate, fresh: bool, paths: Mapping[str, str] | None = None) -> Contents:
        """`paths` is for a version whose files lie elsewhere."""
        paths = locate(self.root, candidate) if paths is None else paths
        inner = {name: inner_name(candidate, name) for name in sorted(paths)}
        wanted, layout = list(inner), None
        if candidate.main.is_dir:
            layout = layouts.recognise(os.path.basename(candidate.name), inner.values())
            known = [name for name in inner if name.endswith(TENSOR_SUFFIXES) or _DESCRIPTION.fullmatch(inner[name])]
            wanted = wanted if self.any_format and not known else known
        files = self._read_all({name: paths[name] for name in wanted}, fresh)
        is_marked = os.path.lexists(os.path.join(self.root, unfinished_mark(candidate)))
        return Contents(candidate, layout, paths, files, self.any_format, is_marked)

    def _read_all(self, paths: dict[str, str], fresh: bool) -> dict[str, File]:
        files: dict[str, File] = {}
        errors: list[OSError] = []
        waiting = list(paths)

        def read_next() -> bool:
            try:
                name = waiting.pop()
                files[name] = self._read(name, paths[name], fresh)
            except IndexError:
                return False
            except OSError as error:
                errors.append(error)
            return not errors

        def read_rest() -> None:
            while read_next():
                pass

        # On a mount where each open is a round trip, many go at once. Such threads must not hold up our exit.
        began = time.monotonic()
        while read_next():
            if len(waiting) > 2 and time.monotonic() - began > _SLOW_OPEN_S * (len(files) + 5):
                readers = [threading.Thread(target=read_rest, daemon=True) for _ in waiting[:_READERS]]
                for reader in readers:
                    reader.start()
                for reader in readers:
                    reader.join()
        if errors:
            raise errors[0]
        return {name: files[name] for name in paths}

    def _read(self, name: str, path: str, fresh: bool) -> File:
        try:
            return self.reader.read(path, fresh, os.path.basename(name))
        except FileNotFoundError:
            return File(Content(Kind.BLANK, "is a dangling link" if os.path.islink(path) else "is gone"), 0, 0)
