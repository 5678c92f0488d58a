"""Undoing a move, at the user's request."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftrun.saves.files.aside import NUMBERED_HOME, Aside, rename
from ftrun.saves.names import HOME
from ftrun.saves.verify.contents import scan_dir


@dataclass(frozen=True)
class SetAside:
    """A file or folder that ftrun has moved away. `batch` names the folder of the moves that were made with it."""

    name: str  # where it was
    path: Path  # where it is
    batch: str


def list_set_aside(root: Path) -> list[SetAside]:
    """All that ftrun has set aside in this folder, the newest batch first."""
    inner = [Path(found.path) / HOME for found in scan_dir(str(root)) if found.name.startswith("checkpoint_")]
    batches = [
        Path(found.path)
        for home in (root / HOME, root / NUMBERED_HOME, *inner)
        for found in scan_dir(str(home))
        if found.name.startswith(("set-aside-", "safe-copy-")) and found.is_dir(follow_symlinks=False)
    ]
    batches.sort(key=lambda batch: (batch.name[:25], batch.stat().st_mtime_ns), reverse=True)
    return [item for batch in batches for item in _items(batch, batch)]


def _items(batch: Path, folder: Path) -> Iterator[SetAside]:
    for found in sorted(scan_dir(str(folder)), key=lambda found: found.name):
        name = found.name.rstrip("~")
        if name.startswith("_") and name.endswith(".kept"):
            yield SetAside(str(folder.relative_to(batch) / name[1:-5]), Path(found.path), batch.name)
        elif found.is_dir(follow_symlinks=False):
            yield from _items(batch, Path(found.path))


def restore(root: Path, item: SetAside, aside: Aside) -> str:
    """Move an item back, and return a sentence for the user. Whatever has taken its place is set aside in turn."""
    target = root / item.name
    was_taken = aside.move(item.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    rename(item.path, target)
    for folder in item.path.parents:
        if folder == root or any(folder.iterdir()):
            break
        folder.rmdir()
    return f"restored {item.name}" + (f"; what stood there is now in {aside.place}" if was_taken else "")
