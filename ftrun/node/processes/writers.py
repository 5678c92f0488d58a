"""Is a process in the middle of writing a checkpoint?"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ftrun.node.processes.tree import PROC_IS_OURS

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)([._-]\w+)*$")
_IN_FOLDER = re.compile(r"\.(bin|pkl|tar|tmp|temp|part|partial|metadata)$")
_LOG = re.compile(r"\.(log|txt|out|err|csv|tsv|jsonl|wandb|lock|db|sqlite)$|tfevents|\(deleted\)$")
_RECENT_S = 2.0


def checkpoint_being_written(pids: Iterable[int], checkpoint_dir: Path | None) -> str | None:
    """The path of a checkpoint file that one of these processes has open for writing, if there is one."""
    folder = os.path.realpath(checkpoint_dir) if checkpoint_dir else None
    for pid in pids if PROC_IS_OURS else ():
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if path := _saving(f"/proc/{pid}/fd/{fd}", folder):
                        return path
    return None


def _saving(link: str, folder: str | None) -> str | None:
    path = os.readlink(link)
    inside = folder is not None and path.startswith(folder.rstrip("/") + "/")
    by_name = _CHECKPOINT.search(path) or (inside and _IN_FOLDER.search(path))
    # Only a file in the checkpoint folder or with a checkpoint's suffix counts, and never a log or our own scratch.
    if not (inside or by_name) or "/.ftrun-scratch-" in path or _LOG.search(os.path.basename(path)):
        return None
    if not os.lstat(link).st_mode & 0o200:  # the link's own mode tells how the file was opened
        return None
    # A file of unknown kind may stay open for the whole run.
    return path if by_name or time.time() - os.stat(link).st_mtime < _RECENT_S else None


def bytes_written(pids: Iterable[int]) -> int:
    """How many bytes these processes have written, including the children that they have waited for."""
    total = 0
    for pid in pids if PROC_IS_OURS else ():
        with suppress(OSError, IndexError), open(f"/proc/{pid}/io") as counts:
            total += int(counts.read().split()[3])
    return total
