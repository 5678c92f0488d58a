"""The record in a checkpoint folder, by which the next job judges as this one does."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ftrun.journal.places import index_folder
from ftrun.ledger import Ledger

HOME = ".ftrun"
FORMAT_VERSION = 1
RECORD_FILE = "saves.json"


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


def outside_home(root: Path) -> Path:
    """For what a script could trip over inside the folder."""
    key = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:24]
    return index_folder(os.environ) / ".folders" / key


def kept_homes(root: Path) -> tuple[Path, Path]:
    return root / HOME / "kept", outside_home(root) / "kept"


def kept_name(name: str, version: tuple[int, int]) -> str:
    """Named after the version, so that files of two saves can never pass for one."""
    return f"_{os.path.basename(name)[-48:]}.{zlib.crc32(os.fsencode(name)):08x}-{version[0]}-{version[1]}.kept"


def find_kept(homes: Sequence[Path], name: str, version: tuple[int, int]) -> Path | None:
    return next(filter(os.path.exists, (home / kept_name(name, version) for home in homes)), None)
