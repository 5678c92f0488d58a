"""Reading and writing the variables of a function that is running."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

_HAS_LIVE_LOCALS = sys.version_info >= (3, 13)  # before that, `f_locals` is a copy that the frame keeps


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    kept = frame.f_locals
    found = dict(kept)
    _let_go(kept)
    return found


def set_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    kept = frame.f_locals
    kept.update(values)
    if not _HAS_LIVE_LOCALS:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    _let_go(kept)


def _let_go(kept: dict[str, Any]) -> None:
    """The frame's copy would keep a step's activations alive. Under a debugger, Python writes that copy back."""
    if not _HAS_LIVE_LOCALS and sys.gettrace() is None:
        kept.clear()
