"""Starting all that the agent needs in order to tell whether this script may be run again, and how."""

from __future__ import annotations

import binascii
import json
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import audits, libraries
from .agent_socket import AgentSocket
from .places import UsersFiles
from .results import ResultWatch
from .sources import SourceWatch


def start(agent: AgentSocket) -> None:
    briefing: dict[str, Any] = {}
    if path := os.environ.pop("_FTRUN_BRIEFING", ""):
        with open(path) as file:
            briefing = json.load(file)
    pinned = {path: binascii.a2b_base64(text) for path, text in briefing.get("pinned", {}).items()}
    if pinned:
        from .pinning import pin

        pin(pinned)
    users = UsersFiles()
    SourceWatch(agent, users, pinned).start()
    if not os.environ.pop("_FTRUN_MAY_REPEAT", ""):
        _watch_for_an_end_on_purpose(agent)
        _watch_input(lambda: agent.tell({"type": "noted", "what": "input"}), users)
        with suppress(OSError):  # stdout may be closed
            results, places, row = briefing.get("results", {}), briefing.get("places", []), briefing.get("row", "")
            ResultWatch(agent, users, results, places, row).start()


def _watch_for_an_end_on_purpose(agent: AgentSocket) -> None:
    audits.listen(
        {
            libraries.TESTS_EVENT: lambda: agent.tell({"type": "noted", "what": "tests"}),
            libraries.QUIT_EVENT: lambda: agent.tell({"type": "noted", "what": "quit"}),
            "pdb.Pdb": libraries.watch_libraries,  # no import need have followed the debugger's
        }
    )


def _watch_input(on_read: Callable[[], None], users: UsersFiles) -> None:
    """A pipe can be read only once."""

    def is_pipe(file: Any) -> bool:
        mode = os.stat(file).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    def opened(file: Any, _mode: object, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            return
        is_given = file == 0 or (not isinstance(file, int) and os.path.abspath(os.fsdecode(file)) in users.named)
        if (is_given or file == "/dev/stdin") and is_pipe(file):
            on_read()

    def watch(method: str) -> None:
        def read(*arguments: Any) -> Any:
            if got := getattr(type(raw), method)(raw, *arguments):
                vars(raw).pop(method, None)
                on_read()
            return got

        setattr(raw, method, read)

    audits.listen({"open": opened})
    with suppress(OSError, AttributeError):
        if is_pipe(0):
            raw: Any = sys.stdin.buffer.raw  # type: ignore[union-attr]
            watch("readinto")
            watch("readall")
