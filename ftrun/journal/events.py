"""Reading a journal back, as far as it can be read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.journal.control_files import Time
from ftrun.journal.writer import FILE_NAME, FORMAT_VERSION
from ftrun.rendezvous.protocol.records import Cause, Plan, Seat
from ftrun.words import plural

MAX_LINE_BYTES = 1 << 20


class _Event(msgspec.Struct, tag_field="event", frozen=True, kw_only=True):
    format: int
    at: Time


class Started(_Event, tag="agent", frozen=True, kw_only=True):
    member: str
    node: str
    run_id: str
    command: list[str] = []
    cwd: str = ""
    slurm_job: str | None = None


class Planned(_Event, tag="plan", frozen=True, kw_only=True):
    plan: Plan


class Launched(_Event, tag="launched", frozen=True, kw_only=True):
    generation: int
    seat: Seat
    resumes_work_of: Time | None = None  # when what it resumes from was saved


class Failed(_Event, tag="failure", frozen=True, kw_only=True):
    generation: int
    cause: Cause


class FirstStep(_Event, tag="first_step", frozen=True, kw_only=True):
    generation: int
    step_at: Time


class Progressed(_Event, tag="progress", frozen=True, kw_only=True):
    generation: int
    moved_at: Time | None = None
    step: int | None = None


class Saved(_Event, tag="checkpoint", frozen=True, kw_only=True):
    name: str
    saved_at: float
    folder: str = ""


class Recovered(_Event, tag="recovery", frozen=True, kw_only=True):
    generation: int
    failed_at: Time
    detect_s: Time | None = None
    teardown_s: Time | None = None
    gpu_release_s: Time | None = None
    rendezvous_s: Time | None = None
    start_s: Time | None = None
    first_step_s: Time | None = None


class Said(_Event, tag="message", frozen=True, kw_only=True):
    text: str


class Exited(_Event, tag="exit", frozen=True, kw_only=True):
    code: int
    reason: str = ""


Event = Started | Planned | Launched | Failed | FirstStep | Progressed | Saved | Recovered | Said | Exited


class _Any(msgspec.Struct):
    format: int
    event: str


_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_KNOWN = {kind.__struct_config__.tag for kind in _Event.__subclasses__()}


def read_journal(folder: Path, gaps: list[str]) -> Iterator[Event]:
    """What cannot be read is told in `gaps`, once the journal has been read to its end."""
    path, trouble = folder / FILE_NAME, Counter[str]()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            while row := file.readline(MAX_LINE_BYTES):
                try:
                    event = _decoder.decode(row)
                except MALFORMED:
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
