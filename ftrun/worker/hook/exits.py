"""Telling that the script has ended through `sys.exit`, and with what code.

Python has no hook for that, and `atexit` comes too late: it runs only after all threads have ended, and one that never
does is what keeps a failed rank alive. So the functions that exit are wrapped. A bare `raise SystemExit` shows no
code; main_thread.py notices that the script has left.
"""

from __future__ import annotations

import _thread
import builtins
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Witness:
    """Rides on a SystemExit, and is freed with it. If no frame is left by then, nobody has caught the exception."""

    def __init__(self, tell: Callable[[], None]) -> None:
        self._tell = tell

    def __del__(self, current_frame: Any = sys._getframe, is_finalizing: Any = sys.is_finalizing) -> None:
        if current_frame().f_back is None and not is_finalizing():
            self._tell()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pool's worker may send its exception to another process


class _Exit:
    """Stands in for one of the functions. It is no function itself, since a class would make a method of that."""

    def __init__(self, module: ModuleType, name: str, on_exit: Callable[[int, bool], None]) -> None:
        self._real_exit, self._on_exit, self._main_thread = getattr(module, name), on_exit, _thread.get_ident()
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name

    def __call__(self, *arguments: Any, **options: Any) -> None:
        try:
            self._real_exit(*arguments, **options)
        except SystemExit as error:
            code = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
            gives_reason = isinstance(error.code, str) and error.__context__ is None
            if _thread.get_ident() == self._main_thread:
                vars(error)["_ftrun"] = _Witness(functools.partial(self._on_exit, code, gives_reason))
            raise

    def __reduce__(self) -> str:
        return self.__name__


def watch_exit(on_exit: Callable[[int, bool], None]) -> None:
    """`on_exit` gets the code, and whether the script gave a reason of its own in place of an error."""
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        setattr(module, name, _Exit(module, name, on_exit))
