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
from typing import Any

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
    """Keeps a restarted program from appending its results a second time.

    `results` has the files that earlier generations appended results to, with the sizes that they reached. `places` has
    those files and all that they kept writing. A script that reads one of them, or checks that it is there, is taken to
    go on from where it was. `row` tells printed results from other output.
    """

    def __init__(
        self, agent: AgentSocket, users: UsersFiles, results: Mapping[str, int], places: Sequence[str], row: str
    ) -> None:
        self._agent, self._users, self._results, self._row = agent, users, dict(results), row.encode()
        self._places = set(map(_pattern, places))
        self._appended: set[str] = set()  # files that this rank has opened for appending
        self._writes: dict[str, int] = {}  # how often each `_pattern` of a path was written
        self._told: set[bytes] = set()  # paths that were reported, as the script spells them but without digits

    def start(self) -> None:
        """Listens for writes, and holds back any that would repeat an earlier generation's results."""
        audits.listen({"open": self._open, "os.rename": self._rename, libraries.WRITE_EVENT: self._write})
        if self._results:
            builtins.open = io.open = self._gating(io.open)
            self._watch_checks()
        if STDOUT in self._results:
            self._gate(sys.stdout.buffer, STDOUT)
        is_appending_stdout = stat.S_ISREG(os.fstat(1).st_mode) and fcntl.fcntl(1, fcntl.F_GETFL) & os.O_APPEND
        if is_appending_stdout:  # as under a wrapper script's >>
            path = os.readlink("/proc/self/fd/1")
            self._append(path)
            self._gate(sys.stdout.buffer, path)

    def _open(self, file: Any, mode: str | None, flags: int) -> None:
        is_read = not flags & (os.O_APPEND | os.O_TRUNC) and flags & os.O_ACCMODE != os.O_WRONLY
        if libraries.steps or isinstance(file, int) or (is_read and not self._places):
            return
        if not (is_read or flags & os.O_APPEND):
            self._write(file)
            return
        if (path := os.path.abspath(os.fsdecode(file))) not in self._users:
            return
        caller = audits.caller().f_globals
        if flags & os.O_APPEND:
            if not caller.get("__name__", "").startswith(_LOGGERS):
                self._append(path)
            if mode is None and path in self._results:  # `os.open` returns nothing that could be held back later
                self._ask_to_repeat(path)
        elif caller.get("__package__") != __package__:
            self._read(path)

    def _rename(self, _source: Any, target: Any, *_: object) -> None:
        self._write(target)

    def _append(self, path: str) -> None:
        if path not in self._appended and len(self._appended) < _MAX_FILES:
            if not self._appended:
                self._writes.clear()  # what came before the first result was the set-up
                self._told.clear()
            self._appended.add(path)
            size_bytes = os.path.getsize(path) if os.path.exists(path) else 0
            self._agent.tell({"type": "touched", "path": path, "how": "appends", "size_bytes": size_bytes})

    def _write(self, file: Any, _state: object = None) -> None:
        """A cache or a download is written once. A script's place is written again and again."""
        if libraries.steps or (spelling := os.fsencode(file).translate(None, b"0123456789")) in self._told:
            return
        if (path := os.path.abspath(os.fsdecode(file))) not in self._users:
            return
        if (pattern := _pattern(path)) in self._writes or len(self._writes) < _MAX_FILES:
            self._writes[pattern] = self._writes.get(pattern, 0) + 1
            if self._writes[pattern] == 2:
                self._told.add(spelling)
                self._agent.tell({"type": "touched", "path": path, "how": "keeps writing", "size_bytes": 0})

    def _read(self, path: str) -> None:
        pattern = _pattern(path)
        if pattern in self._places and pattern not in self._writes and os.path.isfile(path) and os.path.getsize(path):
            self._places.clear()
            self._agent.tell({"type": "noted", "what": "reads back"})

    def _watch_checks(self) -> None:
        """For a script that skips each output that is there already. Such a check has no audit event."""

        def watching(exists: Callable[..., bool]) -> Callable[..., bool]:
            @functools.wraps(exists)
            def check(file: Any, **options: Any) -> bool:
                is_there = exists(file, **options)
                path = os.path.abspath(os.fsdecode(file)) if is_there and not isinstance(file, int) else ""
                if _pattern(os.path.basename(path)) != os.path.basename(path) and path not in self._results:
                    self._read(path)
                return is_there

            return check

        import pathlib

        holders: tuple[Any, ...] = os.path, pathlib.Path
        for holder in holders:
            holder.exists = watching(holder.exists)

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
                if path == STDOUT and not re.match(self._row, bytes(arguments[0]).partition(b"\n")[0]):
                    return getattr(type(file), method)(file, *arguments)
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
