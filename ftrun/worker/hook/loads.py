"""Telling the agent what this rank loads, so that it knows whether the script has resumed, and from which step."""

from __future__ import annotations

import os
import re
from typing import Any

from . import audits, libraries
from .agent_socket import AgentSocket
from .files import TENSORS

_MAX_LOADS = 64
_CODE = (".py", ".pyc", ".so", ".yaml", ".yml", ".toml", ".log", ".lock")
_STATE = r"(?i)(ckpt|checkpoint|snapshot|resume|state|weights)[^/]*$|model[^/]*\.(pt|pth|bin|pkl|npz|npy|h5|joblib)$"


class LoadWatch:
    """Reports each file that the script loads tensors from, or that it reads and whose name suggests a checkpoint."""

    def __init__(self, agent: AgentSocket) -> None:
        self._agent = agent
        self._expected = os.environ.get("FTRUN_RESUME_FROM", "")
        self._loads: set[str] = set()

    def start(self) -> None:
        audits.listen({libraries.LOAD_EVENT: self._load, **({"open": self._open} if self._expected else {})})

    def _open(self, file: Any, _mode: object, flags: int) -> None:
        is_read = flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_APPEND | os.O_DIRECTORY)
        if is_read and not isinstance(file, int):
            path = os.fsdecode(file)
            if not path.endswith(_CODE) and "site-packages" not in path and self._may_be_state(os.path.abspath(path)):
                self._load(path)

    def _may_be_state(self, path: str) -> bool:
        is_beside_it = path.endswith(TENSORS) and path.startswith(os.path.join(os.path.dirname(self._expected), ""))
        return path == self._expected or is_beside_it or bool(re.search(_STATE, path) and not path.startswith("/sys"))

    def _load(self, file: Any) -> None:
        """Without a name, it is state from a buffer."""
        path = os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else ""
        is_wanted = len(self._loads) < _MAX_LOADS or (self._expected and path.startswith(self._expected))
        if is_wanted and path not in self._loads and self._agent.is_ours:
            self._loads.add(path)
            self._agent.send({"type": "loaded", "path": path})
