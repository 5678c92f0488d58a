"""Where ftrun keeps what it knows of a user's jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path


def index_folder(environ: Mapping[str, str]) -> Path:
    """The folder that holds each agent's log folder, or a link to it. It is under home, which a login node sees too."""
    home = environ.get("HOME") or os.path.expanduser("~")
    return Path(environ.get("XDG_STATE_HOME") or Path(home, ".local", "state")).absolute() / "ftrun"
