"""Keeping the old version of a file while the script overwrites or deletes it.

A hard link, made just before the script's own call, costs no write. The rank then gives the name a new file, and the
old one lives on under the link. Where a link will not do, the file is copied while the rank waits.
"""

from __future__ import annotations

import os
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

from ftrun.saves.files.aside import rename
from ftrun.saves.files.notes import Notes, backdate, make_home
from ftrun.saves.log import Version
from ftrun.saves.names import HOME, lies_in

_CHUNK_BYTES = 8 << 20


def kept_name(name: str, version: Version) -> str:
    """The file name under which to keep this version.

    It includes the version, so two saves' files are never mixed up.
    """
    return f"_{os.path.basename(name)[-48:]}.{zlib.crc32(os.fsencode(name)):08x}-{version[0]}-{version[1]}.kept"


def is_in_keeping(path: str) -> bool:
    """Whether this file is kept only until the next save is whole. A file that was set aside stays for good."""
    return os.path.basename(os.path.dirname(path)) == "kept"


def drop(kept: str) -> None:
    if is_in_keeping(kept):
        with suppress(OSError):
            os.unlink(kept)
        _tidy(Path(kept).parent)


def _tidy(home: Path) -> None:
    with suppress(OSError):
        home.rmdir()
        backdate(home.parent)
        home.parent.rmdir()


class VersionKeeper:
    """Keeps old versions for one checkpoint folder.

    They stay on its file system, so they never fill the user's home.
    """

    def __init__(self, root: str, notes: Notes) -> None:
        self._root, self._notes = root, notes
        self.is_listed = False  # by the script, which must then find nothing of ours in there

    def link(self, path: str, version: Version) -> str:
        """Keep the file by a hard link, and return the link's path. Returns "" if no link can be made."""
        for home in self._homes():
            kept = home / kept_name(os.path.relpath(path, self._root), version)
            try:
                self._make(home)
                with suppress(FileExistsError):
                    os.link(path, kept, follow_symlinks=False)
                return str(kept)
            except OSError:
                _tidy(home)
        return ""

    def copy(self, path: str, version: Version, deadline: float) -> str:
        """Keep the file by a copy, and return the copy's path.

        Returns "" if that took too long or there was no room.
        """
        home = self._homes()[-1]
        kept = home / kept_name(os.path.relpath(path, self._root), version)
        draft = kept.with_suffix(f".{os.urandom(4).hex()}")
        with suppress(OSError):
            self._make(home)
            with open(path, "rb") as source, open(draft, "wb") as target:
                while time.monotonic() < deadline and (data := source.read(_CHUNK_BYTES)):
                    target.write(data)
            shutil.copystat(path, draft)
            if draft.stat().st_size == version[0]:
                rename(draft, kept)
                return str(kept)
        drop(str(draft))
        return ""

    def move_out(self, kept: str) -> str:
        """Move a kept file out of a folder that the script lists, if possible. Returns where it is now."""
        if is_in_keeping(kept) and lies_in(kept, self._root):
            for home in self._homes():
                with suppress(OSError):
                    self._make(home)
                    os.rename(kept, moved := home / os.path.basename(kept))
                    _tidy(Path(kept).parent)
                    return str(moved)
        return kept

    def _homes(self) -> list[Path]:
        """The folders in which to keep files, the best first.

        The one beside the logs works only if hard links reach it.
        """
        inside, outside = self._notes.inside / "kept", self._notes.outside / "kept"
        if self._notes.in_folder:
            return [inside]
        return [outside, Path(self._root).parent / HOME / "kept" if self.is_listed else inside]

    def _make(self, home: Path) -> None:
        if home.parent == self._notes.outside:
            home.parent.mkdir(0o700, parents=True, exist_ok=True)
        else:
            make_home(home.parents[1], home.parent)
        home.mkdir(exist_ok=True)
        backdate(home.parent)
