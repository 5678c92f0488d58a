"""Making an agent's log folder."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ftrun.journal.places import index_folder


def make_log_folder(log_dir: Path | None, run_id: str, environ: Mapping[str, str]) -> Path | None:
    """Make a new `<log dir>/<run id>_<random>`, as torchrun does.

    Raises OSError if the user's `log_dir` is unusable.
    """
    if log_dir == Path(os.devnull):
        return None
    prefix = re.sub(r"[^\w.+=@-]", "-", run_id, flags=re.ASCII)[:100].lstrip(".") + "_"
    index = index_folder(environ)
    with suppress(OSError):
        index.mkdir(0o700, parents=True, exist_ok=True)
    if log_dir is None:
        with suppress(OSError):
            return Path(tempfile.mkdtemp(prefix=prefix, dir=index))
        return Path(tempfile.mkdtemp(prefix=f"ftrun_{prefix}"))
    log_dir.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=log_dir)).absolute()
    with suppress(OSError):
        (index / folder.name).symlink_to(folder)
    return folder
