"""Finding the last complete version of a save whose files have been overwritten or deleted."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftrun.checkpoint.inspect.contents import Contents, Inspector, Weight, holds_state, versions_of
from ftrun.checkpoint.inspect.listing import scan_dir
from ftrun.checkpoint.inspect.series import Candidate
from ftrun.checkpoint.record import HOME, FileSet, find_kept, kept_homes

FIRST_FORMAT_COPY = "safe-copy-"  # a folder for each copy, with each file as _NAME.kept


@dataclass(frozen=True)
class SafeVersion:
    contents: Contents
    is_stale: bool  # later saves are known to be lost, or may be


def find_safe_version(inspector: Inspector, candidate: Candidate, sets: Sequence[FileSet]) -> SafeVersion | None:
    for paths, is_stale in _places(Path(inspector.root), candidate, sets):
        contents = inspector.inspect(candidate, True, paths)
        if contents.has_tensors and not any(flaw.weight is Weight.CUT for flaw in contents.flaws):
            return SafeVersion(contents, is_stale)
    return None


def locate_set(root: Path, saved: FileSet) -> dict[str, str] | None:
    """None unless every file with state in it is to be had."""
    live = versions_of({name: str(root / name) for name in saved.files})
    changed = {name: version for name, version in saved.files.items() if live.get(name) != version}
    homes = kept_homes(root)
    kept_at = {name: str(path) for name, version in changed.items() if (path := find_kept(homes, name, version))}
    kept = versions_of(kept_at)
    paths = {name: str(root / name) for name in saved.files if name not in changed}
    for name, version in changed.items():
        if kept.get(name) == version:  # a writer may have gone through a hard link
            paths[name] = kept_at[name]
        elif name in saved.entries or holds_state(name):
            return None
    return paths


def _places(root: Path, candidate: Candidate, sets: Sequence[FileSet]) -> Iterator[tuple[dict[str, str], bool]]:
    for saved in sets:
        if saved.name in candidate.names and (paths := locate_set(root, saved)):
            yield paths, saved.superseded
    folders = (found.path for found in scan_dir(str(root / HOME)) if found.name.startswith(FIRST_FORMAT_COPY))
    place = os.path.dirname(candidate.name)
    for folder in sorted(folders, reverse=True):
        copies = {os.path.join(place, found.name[1:].removesuffix(".kept")): found.path for found in scan_dir(folder)}
        if candidate.name in copies:
            yield copies, True
