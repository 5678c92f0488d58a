"""One audit hook for all of ftrun, since each costs time at every event in the process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_handlers: dict[str, list[Callable[..., None]]] = {}


def listen(handlers: dict[str, Callable[..., None]]) -> None:
    """By event. Each is called with the event's arguments."""
    if not _handlers:
        sys.addaudithook(_audit)
    for event, handler in handlers.items():
        _handlers.setdefault(event, []).append(handler)


def caller() -> FrameType:
    """For a handler: the code that caused the event, beyond the hook's stand-in for `open`."""
    frame = sys._getframe(2)
    frame = frame.f_back or frame  # Python itself runs the script
    is_stand_in = frame.f_code.co_name == "open" and frame.f_globals.get("__package__") == __package__
    return frame.f_back if is_stand_in and frame.f_back else frame


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers:
        for handler in _handlers[event]:
            try:  # noqa: SIM105  (`suppress` is slower)
                handler(*arguments)
            except Exception:  # the script's own call goes on, and says what is wrong with it
                pass
