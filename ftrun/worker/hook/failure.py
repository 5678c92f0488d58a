"""Reporting an uncaught exception at once, since the process may hang in its exit handlers and never die of it."""

from __future__ import annotations

import _thread
import atexit
import opcode
import os
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING

from . import steps
from .agent_socket import AgentSocket
from .collectives import Collectives
from .places import is_installed, is_pythons_or_ours
from .probe import Probe

if TYPE_CHECKING:
    from .messages import Raised

_MAX_CHARS = 8000
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_FILE_VARIABLES = ("f", "filename", "file", "path", "checkpoint_file", "checkpoint_id", "storage_reader")


class FailureReporter:
    """Sends the agent the script's uncaught exception, once, from whichever thread sees it first."""

    def __init__(self, agent: AgentSocket, probe: Probe) -> None:
        self._agent, self._probe = agent, probe
        self._reported = False
        self._reporting = _thread.RLock()
        self._next_hook = sys.excepthook
        sys.excepthook = self._excepthook
        atexit.register(self.check)

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        at, trace = time.time(), _without_our_frames(trace)
        error.__traceback__ = trace
        try:
            # After Ctrl-C every rank would print where it happened to be. The journal keeps that.
            if not (kind is KeyboardInterrupt and self._agent.is_ours):
                self._next_hook(kind, error, trace)
        finally:
            self.check(at)

    def check(self, at: float | None = None) -> None:
        """Python notes the exception before it calls any hook, so this works even if the script replaced ours."""
        error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        if error is None or not has_raised() or self._probe.has_succeeded or not self._agent.is_ours:
            return
        with self._reporting:  # the main thread must not exit while the probe's is still at it
            if not self._reported:
                self._reported = True
                self._probe.report_failure()
                self._agent.send(describe(error, trace, at))


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """As it would be without ftrun. An error that began in ftrun's own code keeps those frames."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    first = files.index("<ftrun>") + 1 if "<ftrun>" in files else 0  # what starts a script that we have compiled
    last = max((place for place, file in enumerate(files) if not file.startswith(_OURS)), default=0)
    kept = [
        it
        for place, it in enumerate(entries)
        if place >= first and (place > last or not files[place].startswith(_OURS))
    ]
    for entry in reversed(kept):
        entry.tb_next, trace = trace, entry
    return trace


def describe(error: BaseException, trace: TracebackType | None, at: float | None = None) -> Raised:
    import traceback

    summary = traceback.format_exception_only(type(error), error)
    text = "".join(traceback.format_exception(type(error), error, trace))
    in_source = isinstance(error, SyntaxError) and not str(error.filename).startswith("<")
    return {
        "type": "raised",
        "summary": _plain(next((row for row in summary if not row.startswith(" ")), summary[-1])),
        "traceback": _plain(text),
        "at": at or time.time(),
        "cannot_start": in_source or isinstance(error, ImportError) or _is_misuse_of_ftrun(error),
        "failed_import": isinstance(error, ImportError),
        "files": _files_at_hand(error),
        "interrupted": isinstance(error, KeyboardInterrupt),
        "raised_by": _own_raise(trace),
        "steps": steps.ticks,
        "steps_before": steps.steps_before(),
        "collectives": sum(group["entered"] for group in Collectives().groups()) % 2**31,
    }


def _own_raise(trace: TracebackType | None) -> str:
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None:
        return ""
    code = trace.tb_frame.f_code
    is_own = not (is_installed(code.co_filename) or is_pythons_or_ours(code.co_filename))
    is_raise = opcode.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return f"line {trace.tb_lineno} of {os.path.basename(code.co_filename)}" if is_own and is_raise else ""


def has_raised() -> bool:
    """Consoles, test runners and C extensions note the exceptions that they survive in the same place."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if trace is None:  # the script did not compile
        return isinstance(error, SyntaxError) and error.filename in (
            sys.argv[0],
            os.path.join(os.getcwd(), sys.argv[0]),
        )
    frame = trace.tb_frame
    return error is not None and frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _files_at_hand(error: BaseException) -> list[str]:
    """The files that the loader was given: those that the innermost frame to know of any names."""
    cause: BaseException | None = error
    for _ in range(4):
        frames, trace = [], cause.__traceback__ if cause else None
        while trace:
            frames.append(trace.tb_frame)
            trace = trace.tb_next
        for depth, frame in enumerate(reversed(frames)):
            if depth and "-packages" not in frame.f_code.co_filename:
                break  # the script's own variables may name the checkpoint long after it was loaded
            values = [frame.f_locals[name] for name in _FILE_VARIABLES if name in frame.f_locals]
            if files := [path for path in map(_path_of, values) if path]:
                return files
        cause = cause and (cause.__cause__ or cause.__context__)
    return []


def _path_of(value: object) -> str:
    try:
        named = value if isinstance(value, (str, os.PathLike)) else getattr(value, "path", None) or value.name  # type: ignore[attr-defined]
        return _plain(os.path.realpath(named)) if os.path.exists(os.fspath(named)) else ""
    except Exception:  # it may be anything
        return ""


def _plain(text: str) -> str:
    if len(text) > _MAX_CHARS:
        text = f"{text[: _MAX_CHARS // 2]}\n[...]\n{text[-_MAX_CHARS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _is_misuse_of_ftrun(error: BaseException) -> bool:
    return (type(error).__module__, type(error).__name__) == ("ftrun.errors", "UsageError")
