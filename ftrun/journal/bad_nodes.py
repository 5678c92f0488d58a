"""Which nodes were at fault in a user's recent jobs. Each node writes a file of its own, so none needs a lock."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.journal.control_files import Time
from ftrun.journal.places import index_folder

FORMAT_VERSION = 1
KEPT_DAYS = 7


class Mark(msgspec.Struct, frozen=True, kw_only=True):
    """The stored note that a node was at fault. It counts for KEPT_DAYS."""

    format: int = FORMAT_VERSION
    node: str
    reason: str
    at: Time


class BadNodes:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.folder = index_folder(environ) / ".bad-nodes"

    def mark(self, node: str, reason: str) -> None:
        """Note that this node was at fault. Raises OSError."""
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        staged = self.folder / f".staged-{os.urandom(4).hex()}"
        staged.write_bytes(msgspec.json.encode(Mark(node=node, reason=reason, at=time.time())))
        staged.replace(self._path(node))

    def find(self, node: str) -> Mark | None:
        return _read(self._path(node))

    def all(self) -> list[Mark]:
        return list(filter(None, map(_read, sorted(self.folder.glob("*.json")))))

    def forget(self, node: str) -> None:
        """Take this node off the list. Raises OSError."""
        self._path(node).unlink()

    def _path(self, node: str) -> Path:
        return self.folder / f"{quote(node, safe='', errors='replace')}.json"


def _read(path: Path) -> Mark | None:
    with suppress(OSError, *MALFORMED):
        mark = msgspec.json.decode(path.read_bytes(), type=Mark)
        if mark.format == FORMAT_VERSION and time.time() - mark.at < KEPT_DAYS * 86400:
            return mark
    return None
