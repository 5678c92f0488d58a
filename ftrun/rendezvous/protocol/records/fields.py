"""The base class of all records, and the types that limit the size of their fields."""

from __future__ import annotations

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_LINE_CHARS = 1000
MAX_DETAIL_CHARS = 12_000
MAX_LISTED = 64
MAX_RANKS_PER_NODE = 4096

Line = Annotated[str, Meta(max_length=MAX_LINE_CHARS)]
Detail = Annotated[str, Meta(max_length=MAX_DETAIL_CHARS)]
Word = Annotated[str, Meta(max_length=255, pattern=r"\A[^\x00]*\Z")]  # may reach a rank's environment
MemberId = Annotated[str, Meta(max_length=128, pattern=r"\A[^\x00]*\Z")]  # jobs and rosters are named after one
Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Nproc = Annotated[int, Meta(ge=1, le=MAX_RANKS_PER_NODE)]
Generation = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 before the first
Port = Annotated[int, Meta(ge=0, le=65535)]
ExitCode = Annotated[int, Meta(ge=0, le=255)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The base of all records. A field that has its default is left out of the stored form."""


def line(text: str) -> str:
    """Text cut down to fit a Line."""
    text = _encodable(text)
    return text if len(text) <= MAX_LINE_CHARS else text[: MAX_LINE_CHARS - 3] + "..."


def detail(text: str) -> str:
    """Text cut down to fit a Detail. The middle goes: a traceback says most at its ends."""
    text, half = _encodable(text), MAX_DETAIL_CHARS // 2 - 10
    return text if len(text) <= MAX_DETAIL_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # file names can hold lone surrogates
