"""Telling that the script has ended by SystemExit, and with what code. Python has no hook for that."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def watch_exit(on_exit: Callable[[int], None]) -> None:
    """Python reads the `code` of a SystemExit that nobody caught when no frame is left, and before it joins threads."""
    attributes = gc.get_referents(vars(SystemExit))[0]
    slot, current_frame = attributes["code"], sys._getframe

    def read(error: SystemExit) -> Any:
        code = slot.__get__(error)
        if current_frame().f_back is None:
            on_exit(code & 0xFF if isinstance(code, int) else int(code is not None))
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    if sys.version_info < (3, 12):
        sys.exit = _raising_an_instance(sys.exit)


def _raising_an_instance(real_exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """An older Python makes the exception only once something catches it."""

    @functools.wraps(real_exit)
    def exit(*status: object) -> NoReturn:
        try:
            real_exit(*status)
        except SystemExit:
            raise

    return exit
