"""How to tell the Checkpointer's own saves. `ftrun.snapshots.staging` writes them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ftrun.saves.names import HOME

CLAIM = "used-by-a-checkpointer"
METADATA = ".metadata"
BEGUN = ".begun-"  # and the snapshot's id: in a step-N that is written in place
NAME = re.compile(r"step-(\d+)(?:-v(\d+))?")


def is_claimed(root: str) -> bool:
    """Whether a Checkpointer saves in this folder. If so, any other weights in it are exports."""
    return os.path.exists(os.path.join(root, HOME, CLAIM))


def is_own_name(name: str) -> bool:
    return bool(NAME.fullmatch(name))


def is_unfinished(path: Path) -> bool:
    """Whether this save was being written in place and was never committed. The Checkpointer clears those away."""
    names = names_in(path)
    return METADATA not in names and any(name.startswith(BEGUN) for name in names)


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_committed(path: str) -> bool:
    return is_own_name(os.path.basename(path)) and not is_unfinished(Path(path))


def owns(root: str, path: str) -> bool:
    """Whether this path is, or lies in, one of the Checkpointer's saves in the folder `root`."""
    return is_own_name(os.path.relpath(path, root).partition("/")[0]) and is_claimed(root)
