"""Telling that the main thread has ended by `sys.exit`, and with what code. Python keeps neither."""

from __future__ import annotations

import _thread
import functools
import opcode
import sys
import time
from types import FrameType
from typing import NoReturn

_LINGERS_AFTER_S = 5.0  # exit handlers that merely take a moment get to finish
_RETURNS = {opcode.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
_SCRIPT_ROOTS = ("<module>", "_run_module_as_main")


class MainExit:
    def __init__(self) -> None:
        self._main_thread = _thread.get_ident()
        self._root: FrameType | None = None  # the script's outermost frame, which shows afterwards how it ended
        self._code = 0
        self._ended_at: float | None = None
        real_exit = sys.exit

        @functools.wraps(real_exit)
        def exit(status: object = None, /) -> NoReturn:
            if _thread.get_ident() == self._main_thread and self._ended_at is None:
                self._code = status & 0xFF if isinstance(status, int) else int(status is not None)
                self.look(sys._getframe())
            real_exit(status)  # type: ignore[arg-type]

        sys.exit = exit

    def look(self, frame: FrameType | None) -> None:
        """At the main thread's innermost frame."""
        while frame and frame.f_back:
            frame = frame.f_back
        if frame and frame.f_code.co_name in _SCRIPT_ROOTS and frame.f_globals.get("__name__") in ("__main__", "runpy"):
            self._root = frame
        elif self._root and self._ended_at is None:
            self._ended_at = time.monotonic()

    def close(self) -> None:
        """The frame holds the script's globals, whose files Python flushes only once nothing does."""
        self._root = None

    @property
    def has_exited(self) -> bool:
        """And not just returned, which leaves any threads to train on. A `sys.exit` that was caught does not count."""
        root = self._root
        return bool(root and self._ended_at and root.f_code.co_code[root.f_lasti] not in _RETURNS)

    @property
    def lingers_with(self) -> int:
        has_lingered = self._ended_at is not None and time.monotonic() - self._ended_at > _LINGERS_AFTER_S
        return self._code if has_lingered and self.has_exited else 0
