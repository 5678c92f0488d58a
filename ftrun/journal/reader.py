"""Reading a journal back, as far as it can be read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.journal.events import FILE_NAME, FORMAT_VERSION, Event
from ftrun.words import plural

MAX_LINE_BYTES = 1 << 20


class _Any(msgspec.Struct):
    """The two fields that every line has, for telling why a line cannot be read."""

    format: int
    event: str


_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_KNOWN = {kind.__struct_config__.tag for kind in get_args(Event)}


def read_journal(folder: Path, gaps: list[str]) -> Iterator[Event]:
    """Yield the events of the journal in this folder. At its end, what could not be read is added to `gaps`."""
    path, trouble = folder / FILE_NAME, Counter[str]()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            while row := file.readline(MAX_LINE_BYTES):
                try:
                    event: Event | None = _decoder.decode(row)
                except MALFORMED:
                    event = None
                if event is None or not (event.format and event.at):
                    trouble[_why_unreadable(row)] += 1
                else:
                    trouble["of a newer format read as far as possible; upgrade ftrun"] += event.format > FORMAT_VERSION
                    yield event
    except OSError as error:
        gaps.append(f"{path} cannot be read: {error.strerror}")
    gaps += [f"{path}: {plural(count, 'line')} {why}" for why, count in trouble.items() if why and count]


def _why_unreadable(row: bytes) -> str:
    try:
        head = msgspec.json.decode(row, type=_Any)
    except MALFORMED:
        return "" if row.isspace() else "damaged and skipped" if row.endswith(b"\n") else "cut short"
    if head.format > FORMAT_VERSION:
        return f"of the newer format {head.format} skipped; upgrade ftrun"
    return "damaged and skipped" if head.event in _KNOWN else ""
