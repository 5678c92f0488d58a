"""Where the script's main thread is, as seen from the probe's."""

from __future__ import annotations

import _thread
import opcode
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .messages import Pulse

_SCRIPT_ROOTS = ("<module>", "_run_module_as_main")
_CALLING_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed.utils", "torch._ops")
_DEBUGGERS = ("bdb", "pydevd", "_pydevd_bundle.pydevd_frame")


class MainThread:
    """Tells from the main thread's stack what the script is doing: joining, being debugged, failing or leaving."""

    def __init__(self) -> None:
        self._id = _thread.get_ident()
        self._root: FrameType | None = None  # the script's outermost frame
        self.has_exited = False

    def note_root(self) -> None:
        if self._root is None:
            frames = list(self._frames())
            self._root = frames[-1] if frames and frames[-1].f_code.co_name in _SCRIPT_ROOTS else None

    def forget_root(self) -> None:
        self._root = None

    def state(self) -> Pulse:
        handler = signal.getsignal(signal.SIGTERM)
        handler_code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
        state: Pulse = {"joining": False, "closing": False, "debugged": False, "handling_signal": False}
        name = ""
        for frame in self._frames():
            module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            state["joining"] |= name == "init_process_group"
            state["closing"] |= _destroys_the_world(frame)
            state["debugged"] |= module in _DEBUGGERS and name not in ("run", "_exec", "main")
            state["handling_signal"] |= frame.f_code is handler_code
        # A script that has returned may have left the training to a thread, for which `_shutdown` then waits.
        is_alive = name in _SCRIPT_ROOTS or (name == "_shutdown" and self._has_returned())
        state["left"] = self.has_exited or not is_alive
        state["in_flight"] = _in_words(self.exception())
        return state

    def is_in_a_collective(self) -> bool:
        innermost = next(self._frames(), None)
        return innermost is not None and innermost.f_globals.get("__name__") in _CALLING_COLLECTIVES

    def exception(self) -> BaseException | None:
        """The error that it is handling, in an `except`, a `finally` or an `__exit__`."""
        handled: Any = sys._current_exceptions().get(self._id) if sys.version_info >= (3, 10) else None
        error = handled[1] if isinstance(handled, tuple) else handled  # a triple before Python 3.12
        is_failing_exit = isinstance(error, SystemExit) and error.code not in (None, 0)
        return error if isinstance(error, Exception) or is_failing_exit else None

    def _has_returned(self) -> bool:
        """And did not end by an exception, such as SystemExit."""
        root = self._root
        return root is None or opcode.opname[root.f_code.co_code[root.f_lasti]].startswith("RETURN")

    def _frames(self) -> Iterator[FrameType]:
        frame = sys._current_frames().get(self._id)
        while frame:
            yield frame
            frame = frame.f_back


def _destroys_the_world(frame: FrameType) -> bool:
    if frame.f_code.co_name != "destroy_process_group" or "GroupMember" not in frame.f_globals:
        return False
    return frame.f_locals.get("group") in (None, frame.f_globals["GroupMember"].WORLD)


def _in_words(error: BaseException | None) -> str:
    """Only its own arguments are shown: `str` would run the user's code in this thread."""
    if error is None:
        return ""
    text = next((argument for argument in error.args if isinstance(argument, str)), "")
    return f"{type(error).__name__}: {text.strip().partition(chr(10))[0][:300]}".removesuffix(": ")
