"""What one checkpoint holds, and what its own files show to be wrong with it."""

from __future__ import annotations

import hashlib
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ftrun.saves import names
from ftrun.saves.verify import layouts
from ftrun.saves.verify.formats import ExaminedFile, FileContent, Kind, Reader

_SLOW_OPEN_S, _READERS = 0.002, 32
_SHARD = re.compile(r"[^/]*(__\d+_\d+\.distcp)$")
_DESCRIPTIONS = ("trainer_state.json", ".index.json")


@dataclass(frozen=True)
class Contents:
    """The files of one checkpoint, as `inspect` has read them. Paths are absolute."""

    entries: tuple[str, ...]  # files and folders, the main one first
    paths: Sequence[str]  # of all files in those
    files: Mapping[str, ExaminedFile]  # the ones that hold state, which were read
    is_marked_unfinished: bool = False
    any_format: bool = False  # a file in a format that we do not know counts as whole, unless it is empty

    @cached_property
    def layout(self) -> layouts.FrameworkLayout | None:
        return layouts.recognise(os.path.basename(self.entries[0]), self._inner_paths)

    @property
    def has_tensors(self) -> bool:
        known = (file for path, file in self.files.items() if not path.endswith(".json"))
        return any(file.size_bytes if self.any_format else file.content.kind is Kind.TENSORS for file in known)

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizer_shown)

    @property
    def optimizer_shown(self) -> set[str]:
        """The ways in which the files show an optimizer: "by name", "by content", both or neither."""
        by_name = any(names.parse(path).is_optimizer for path in self.files)
        by_content = by_name or any(file.content.has_optimizer for file in self.files.values())
        return {how for how, is_shown in (("by name", by_name), ("by content", by_content)) if is_shown}

    @property
    def has_weights(self) -> bool:
        kinds = (os.path.basename(path) for path in self.files if path.endswith(names.TENSOR_SUFFIXES))
        return any("model" in name or not (names.parse(name).is_companion or "args" in name) for name in kinds)

    @property
    def modified_ns(self) -> int:
        return max((file.modified_ns for file in self.files.values()), default=0)

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(file.content.digest for file in self.files.values()).encode()).hexdigest()[:16]

    @cached_property
    def damage(self) -> str:
        """Names a state file that is cut short or a shard that is missing, or else "". Either proves the save torn."""
        return next(self._broken_files(), "") or next(self._missing_shards(), "")

    @cached_property
    def missing_commit(self) -> str:
        """Says that what the format writes last is missing, or else "".

        That proves the save torn, unless the saves before it lack the same.
        """
        listed, layout = self._inner_paths, self.layout
        committed = {os.path.dirname(name) for name in listed if name.endswith(".metadata")}
        for folder in sorted({os.path.dirname(name) for name in listed if name.endswith(".distcp")} - committed):
            return f"it has no {os.path.join(folder, '.metadata')}"
        if self.is_marked_unfinished or (layout and layouts.first_match(layout.unfinished_if or "/", listed)):
            return "it is still marked as unfinished"
        if layout and layout.commit_marker and not layouts.first_match(layout.commit_marker[0], listed):
            return f"it has no {layout.commit_marker[1]}"
        return "" if self.has_tensors else "it holds no checkpoint file"

    @property
    def missing_end(self) -> str:
        """Says that a file which the layout has at its end is missing, or else "".

        An export lacks that file too, so this counts only against a save that was under way.
        """
        needed = self.layout.ends_with if self.layout else None
        return f"it has no {needed[1]}" if needed and not layouts.first_match(needed[0], self._inner_paths) else ""

    @cached_property
    def _inner_paths(self) -> list[str]:
        main = self.entries[0]
        return [path[len(main) + 1 :] for path in self.paths if path.startswith(f"{main}/")]

    def _broken_files(self) -> Iterator[str]:
        for path, file in self.files.items():
            if defect := defect_of(path, file):
                yield f"{'it' if self.paths == [*self.entries[:1]] else os.path.basename(path)} {defect}"

    def _missing_shards(self) -> Iterator[str]:
        present = {_SHARD.sub(r"\1", path) for path, file in self.files.items() if file.size_bytes}
        for path, file in self.files.items():
            shards = (os.path.join(os.path.dirname(path), shard) for shard in sorted(file.content.refers_to))
            yield from (f"{os.path.basename(shard)} is missing or empty" for shard in shards if shard not in present)
        parsed = [names.parse(path) for path in self.files]
        for (_, total), count in Counter((name.series, name.shards) for name in parsed if name.shards).items():
            if count < total:
                yield f"it has {count} of {total} shards"
        ranks = {name.rank for entry in self.entries if (name := names.parse(entry)).rank is not None}
        yield from (f"the file of rank {rank} is missing" for rank in range(max(ranks, default=0)) if rank not in ranks)


def defect_of(path: str, file: ExaminedFile) -> str:
    """What is wrong with this file, or "".

    A blank file can be sound: a rank with nothing to save writes an empty shard, and raw numbers may begin with zeros.
    """
    may_be_blank = path.endswith(".distcp") or (file.size_bytes and not path.endswith(names.SURE_SUFFIXES))
    return "" if file.content.kind is Kind.BLANK and may_be_blank else file.content.defect or ""


def scan_dir(path: str) -> list[os.DirEntry[str]]:
    """List a folder. A missing one is empty, but unlike glob this raises on a folder that it cannot read."""
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


def version_of(path: str) -> tuple[int, int] | None:
    """The file's size and time of modification, or None if it is not there."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None


def files_in(entry: str, depth: int = names.DEEPEST) -> Iterator[str]:
    """Yield the files in this folder, down to `depth`. If the entry is a file, yield just that."""
    if not os.path.isdir(entry):
        yield from [entry] * os.path.lexists(entry)
        return
    for found in sorted(scan_dir(entry), key=lambda found: found.name):
        if not found.is_dir():
            yield found.path
        elif depth > 1 and not found.name.startswith("."):
            yield from files_in(found.path, depth - 1)


def inspect(reader: Reader, entries: Sequence[str], fresh: bool, any_format: bool = False) -> Contents:
    """List the files of one checkpoint, and read those that hold state."""
    paths = [path for entry in entries for path in files_in(entry)]
    wanted = [path for path in paths if path in entries or names.holds_state(path) or path.endswith(_DESCRIPTIONS)]
    files = _read_all(reader, wanted or paths[: _READERS * any_format], fresh)
    return Contents(tuple(entries), paths, files, os.path.lexists(unfinished_mark(entries[0])), any_format)


def unfinished_mark(entry: str) -> str:
    """The path of the marker that NeMo puts beside a save until it is complete."""
    return f"{entry.removesuffix('.ckpt')}-unfinished"


def _read_all(reader: Reader, paths: list[str], fresh: bool) -> dict[str, ExaminedFile]:
    files: dict[str, ExaminedFile] = {}
    errors: list[OSError] = []
    waiting = list(paths)

    def read_next() -> bool:
        try:
            path = waiting.pop()
        except IndexError:
            return False
        try:
            files[path] = reader.read(path, fresh)
        except FileNotFoundError:
            files[path] = ExaminedFile(
                FileContent(Kind.BLANK, "is a dangling link" if os.path.islink(path) else "is gone"), 0, 0
            )
        except OSError as error:
            errors.append(error)
        return not errors

    # On a mount where each open is a round trip, many go at once. Unlike a pool's, these threads do not hold up our
    # exit when the mount has stalled.
    began = time.monotonic()
    while read_next():
        if len(waiting) > 2 and time.monotonic() - began > _SLOW_OPEN_S * (len(files) + 5):
            threads = [
                threading.Thread(target=all, args=[iter(read_next, False)], daemon=True) for _ in range(_READERS)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    if errors:
        raise errors[0]
    return {path: files[path] for path in paths}
