"""Where ftrun keeps what it knows of a user's jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path


def index_folder(environ: Mapping[str, str]) -> Path:
    """Holds each agent's log folder, or a link to it. On a cluster, home is what the login node sees too."""
    home = environ.get("HOME") or os.path.expanduser("~")
    return Path(environ.get("XDG_STATE_HOME") or Path(home, ".local", "state")).absolute() / "ftrun"
