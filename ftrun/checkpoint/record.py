"""The record in a checkpoint folder, by which the next job judges as this one does."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

import msgspec

from ftrun.ledger import Ledger

HOME = ".ftrun"
FORMAT_VERSION = 1
RECORD_FILE = "saves.json"
KEPT_FOLDER = f"{HOME}/kept"


class Note(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION


class FileSet(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A complete save, file by file. Each file is either still in its place, or among the kept versions."""

    entries: dict[str, bool]  # whether each is a folder; the main one comes first
    series: str
    order: tuple[int, ...]  # from its name or else its counters
    saved_at: float
    files: dict[str, tuple[int, int]]  # size and time of modification
    superseded: bool = False  # a later save was completed, but is not protected yet
    deleted: bool = False  # by the script, which has not gone on training since
    unread: bool = False  # the script was restarted, and has not been seen to load it

    @property
    def name(self) -> str:
        return next(iter(self.entries))


class Record(Note, kw_only=True):
    ledger: Ledger = Ledger()
    sets: list[FileSet] = msgspec.field(default_factory=list)  # the last of each series, the newest first
    resume_from: str = ""  # the --resume-from that has been applied
    passed_over: str = ""  # the save that would have been chosen then; while it still would, the user's choice holds


def kept_path(root: Path, name: str, version: tuple[int, int]) -> Path:
    """Named after the version, so that files of two saves can never pass for one."""
    tag = f"{zlib.crc32(os.fsencode(name)):08x}-{version[0]}-{version[1]}"
    return root / KEPT_FOLDER / f"_{os.path.basename(name)[-48:]}.{tag}.kept"
