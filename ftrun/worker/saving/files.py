"""Where a script stands in a file that it reads while it trains, and the way back there."""

from __future__ import annotations

import ctypes
import functools
import gc
import io
import itertools
from contextlib import suppress
from typing import Any

# What `tell` gives. Or, for a text file that is being iterated over, which refuses to tell: the bytes that it has
# taken in, and how many of their characters it has yet to hand out.
Position = int | tuple[int, int]
HIDDEN = -1


def position(file: Any) -> Position:
    with suppress(OSError):
        return int(file.tell())
    return _position_in_text(file) if type(file) is io.TextIOWrapper and _field_of_text() else HIDDEN


def go_to(file: Any, wanted: Position) -> None:
    """Raises LookupError if no line of the file ends there."""
    if isinstance(wanted, int):
        file.seek(wanted)
        return
    # The set-up may have gone to this rank's share of the file, and the file takes in its bytes in chunks from there.
    if position(file) == wanted or _reads_up_to(file, wanted):
        return
    file.seek(0)
    if not _reads_up_to(file, wanted):
        raise LookupError(f"{file.name} does not give the same lines")


def _reads_up_to(file: Any, wanted: tuple[int, int]) -> bool:
    for _ in file:
        if (taken_bytes := file.buffer.tell()) > wanted[0]:
            break
        if taken_bytes == wanted[0] and _position_in_text(file) == wanted:
            return True
    return False


def _position_in_text(file: io.TextIOWrapper[Any]) -> tuple[int, int]:
    address, used = _fields_of(file)[_field_of_text() :][:2]
    return file.buffer.tell(), len(_texts_in(file).get(address, "")) - used


@functools.cache
def _field_of_text() -> int:
    """CPython keeps a file's decoded characters in one field, and in the next how many of them it has handed out.

    A file with known lines shows which field that is. The answer is 0 if this Python has no such pair.
    """
    line, rest = "a line of some length\n", "the rest\n"
    file = io.TextIOWrapper(io.BytesIO(f"{line}{rest}".encode()), "utf-8")
    next(file)
    texts = _texts_in(file)
    pairs = [(texts.get(address), used) for address, used in itertools.pairwise(_fields_of(file))]
    return pairs.index((line + rest, len(line))) if (line + rest, len(line)) in pairs else 0


def _fields_of(value: object) -> list[int]:
    return memoryview(ctypes.string_at(id(value), type(value).__basicsize__)).cast("P").tolist()


def _texts_in(file: object) -> dict[int, str]:
    """By their addresses."""
    return {id(it): it for it in gc.get_referents(file) if type(it) is str}
