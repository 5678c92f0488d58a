"""Text that came from a rank, a peer or the user, made safe to show."""

from __future__ import annotations

import os
import re
import select
from contextlib import suppress

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop colours, and spell out whatever else a terminal would obey. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))


def say(text: str) -> None:
    """Print a line on stderr, from a process that has no Reporter. The line is dropped if nobody reads."""
    with suppress(OSError):
        if select.select([], [2], [], 1)[1]:
            os.write(2, f"ftrun: {printable(text)}\n".encode())


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
