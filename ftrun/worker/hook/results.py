"""Telling the agent what a program that has not trained does to its files, and holding back a repeat of its results.

See `ftrun.agent.reruns.results` for what is made of it.
"""

from __future__ import annotations

import builtins
import fcntl
import functools
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from . import audits, libraries
from .agent_socket import AgentSocket
from .places import UsersFiles

STDOUT = "/dev/stdout"
_MAX_FILES = 1024
_LOGGERS = ("logging", "loguru", "absl", "faulthandler")


def _pattern(path: str) -> str:
    """A script may number the files in which it keeps its place."""
    return re.sub(r"\d+", "#", path)


class ResultWatch:
    """`results` has the files that earlier generations appended results to, with the sizes that they reached.

    `written` has all that they wrote. A script that reads any of it is taken to go on from where it was.
    """

    def __init__(self, agent: AgentSocket, users: UsersFiles, results: Mapping[str, int], written: Sequence[str]):
        self._agent, self._users, self._results = agent, users, dict(results)
        self._earlier = set(map(_pattern, written))
        self._told: dict[str, str] = {}  # the last word on each path
        self._written_twice: set[str] = set()
        self._patterns: dict[str, int] = {}

    def start(self) -> None:
        audits.listen({"open": self._open, "os.rename": self._rename, libraries.WRITE_EVENT: self._write})
        if self._results:
            builtins.open = io.open = self._gating(io.open)
        if STDOUT in self._results:
            self._gate(sys.stdout.buffer, STDOUT)
        if stat.S_ISREG(os.fstat(1).st_mode) and fcntl.fcntl(1, fcntl.F_GETFL) & os.O_APPEND:  # a wrapper script's >>
            self._append(path := os.readlink("/proc/self/fd/1"))
            self._gate(sys.stdout.buffer, path)

    def _open(self, file: Any, mode: str | None, flags: int) -> None:
        if libraries.steps or isinstance(file, int) or (path := os.path.abspath(os.fsdecode(file))) not in self._users:
            return
        caller = audits.caller().f_globals
        if flags & os.O_APPEND:
            if not caller.get("__name__", "").startswith(_LOGGERS):
                self._append(path)
            if mode is None and path in self._results:  # `os.open` returns nothing that could be held back later
                self._ask_to_repeat(path)
        elif flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_TRUNC:
            self._write(path)
        elif caller.get("__package__") != __package__ and os.path.getsize(path):
            self._read(path)

    def _rename(self, _source: Any, target: Any, *_: object) -> None:
        self._write(target)

    def _append(self, path: str) -> None:
        self._tell(path, "appends", os.path.getsize(path) if os.path.exists(path) else 0)

    def _write(self, file: Any) -> None:
        if not libraries.steps and (path := os.path.abspath(os.fsdecode(file))) in self._users:
            if path in self._told:
                self._written_twice.add(path)
            elif (count := self._patterns.get(pattern := _pattern(path), 0)) < 4:  # enough of a series to know it by
                self._patterns[pattern] = count + 1
            else:
                return
            self._tell(path, "writes")

    def _read(self, path: str) -> None:
        if self._told.get(path) in ("writes", "fetched"):
            if path not in self._written_twice:  # as a download is: reading that again later shows no resuming
                self._tell(path, "fetched")
        elif self._earlier and _pattern(path) in self._earlier:
            self._earlier.clear()
            self._agent.tell({"type": "noted", "what": "reads back"})

    def _tell(self, path: str, how: Literal["appends", "writes", "fetched"], size_bytes: int = 0) -> None:
        if self._told.get(path) != how and len(self._told) < _MAX_FILES:
            self._told[path] = how
            self._agent.tell({"type": "touched", "path": path, "how": how, "size_bytes": size_bytes})

    def _gating(self, real_open: Callable[..., Any]) -> Any:
        """A script may open its results first and read its place afterwards, so only the first write can tell."""

        @functools.wraps(real_open)
        def open(*arguments: Any, **options: Any) -> Any:
            file = real_open(*arguments, **options)
            if "a" in getattr(file, "mode", "") and not isinstance(file.name, int):
                self._gate(file, os.path.abspath(os.fsdecode(file.name)))
            return file

        return staticmethod(open) if sys.version_info >= (3, 10) else open  # a class may keep it as an attribute

    def _gate(self, file: Any, path: str) -> None:
        if path not in self._results:
            return

        def before(method: str, check: Callable[[str], None]) -> None:
            def call(*arguments: Any) -> Any:
                check(path)
                # The file must not go on holding itself, as a script may leave its closing to the last reference.
                for name in ("write", "seek"):
                    vars(file).pop(name, None)
                return getattr(file, method)(*arguments)

            setattr(file, method, call)

        before("write", self._ask_to_repeat)
        if file.readable():
            before("seek", self._read)

    def _ask_to_repeat(self, path: str) -> None:
        if path not in self._results:
            return
        is_emptied = path != STDOUT and (not os.path.exists(path) or os.path.getsize(path) < self._results[path])
        if not (libraries.steps or is_emptied) and self._agent.ask({"type": "repeating", "path": path}).get("refused"):
            os._exit(1)
        self._results.pop(path, None)
