"""Keeping the files of the last complete save while the script overwrites or deletes them.

A hard link, made just before the script's own call, costs no write: the rank then gives the name a new file, and the
old one lives on here. Where ftrun hears of no such call, or there are no hard links, it copies instead.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ftrun.checkpoint.inspect.contents import versions_of
from ftrun.checkpoint.inspect.listing import scan_dir
from ftrun.checkpoint.inspect.safe_versions import FIRST_FORMAT_COPY
from ftrun.checkpoint.notes import backdate, make_home
from ftrun.checkpoint.record import HOME, FileSet, find_kept, kept_homes, kept_name
from ftrun.checkpoint.repair.aside import Aside, copy_durably, rename

_ROOM_MARGIN = 1.2  # a save may be larger than the one before


class Kept:
    """With `prefers_outside`, versions are kept beside ftrun's logs if hard links reach there."""

    def __init__(self, root: Path, prefers_outside: bool) -> None:
        self._root, self._homes = root, kept_homes(root)
        self._inside, self._outside = self._homes
        self._folder = self._inside  # until can_link has chosen
        self._choices = [self._outside, self._inside] if prefers_outside else [self._inside]

    @property
    def is_in_folder(self) -> bool:
        return bool(scan_dir(str(self._inside)))

    def leave_folder(self) -> bool:
        """The script lists its folder. False if nothing can be kept from now on."""
        self._choices, self._folder = [self._outside], self._outside
        self._make_folder()
        for found in scan_dir(str(self._inside)):
            with suppress(OSError):
                os.rename(found.path, self._outside / found.name)
        self._prune(self._inside, set())
        is_one_file_system = self._outside.stat().st_dev == self._root.stat().st_dev
        self._prune(self._outside, None)
        return is_one_file_system

    def has_room(self, names: Iterable[str], times: int = 1) -> bool:
        """For so many more of these files."""
        size_bytes = 0
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(self._root / name)
                size_bytes += min(status.st_size, status.st_blocks * 512 or status.st_size)
        return shutil.disk_usage(self._root).free >= _ROOM_MARGIN * times * size_bytes

    def link(self, name: str, in_place: bool, version: tuple[int, int] | None = None) -> int | None:
        """Keep the file that is there now, if it is that version. Returns its inode, if it was kept.

        A write `in_place` would go through the link, unless the rank may give the name a new file first.
        """
        path = self._root / name
        try:
            status = path.lstat()  # before the link: FUSE shows the new count late
        except FileNotFoundError:
            return None
        now = status.st_size, status.st_mtime_ns
        kept = find_kept(self._homes, name, now) or self._folder / kept_name(name, now)
        has_other_names = status.st_nlink > 1 + kept.exists()  # the script may count on writing through those
        if path.is_symlink() or now != (version or now):
            return None
        if in_place and (has_other_names or status.st_uid != os.geteuid()):
            return None
        self._make_folder()
        with suppress(FileExistsError):
            os.link(path, kept)
        return status.st_ino

    def copy(self, files: Mapping[str, tuple[int, int]]) -> None:
        """It gives up without a word when the next save overtakes it."""
        for name, version in files.items():
            kept, source = self._folder / kept_name(name, version), self._root / name
            if kept.exists() and not kept.samefile(source):
                continue
            self._make_folder()
            draft = kept.with_suffix(".copying")
            try:
                copy_durably(source, draft)
                if versions_of({name: str(source)}) != {name: version}:
                    return
                rename(draft, kept)
            except FileNotFoundError:
                return
            finally:
                draft.unlink(missing_ok=True)
                backdate(self._root / HOME)

    def can_link(self, name: str) -> bool:
        for folder in self._choices:
            self._folder, trial = folder, folder / f"trial-{os.urandom(4).hex()}"
            with suppress(OSError):
                self._make_folder()
                os.link(self._root / name, trial)
                trial.unlink()
                return True
        return False

    def set_aside(self, saved: FileSet, aside: Aside) -> bool:
        """Keep for good what has been displaced of this save."""
        live = versions_of({name: str(self._root / name) for name in saved.files})
        gone = {name: version for name, version in saved.files.items() if live.get(name) != version}
        kept = {name: path for name, version in gone.items() if (path := find_kept(self._homes, name, version))}
        for name, path in kept.items():
            aside.take_in(name, path)
        return bool(kept)

    def prune(self, sets: Iterable[FileSet]) -> None:
        """Drop every version but theirs."""
        wanted = {Path(kept_name(name, version)).stem for saved in sets for name, version in saved.files.items()}
        for home in self._homes:
            self._prune(home, wanted)

    def _prune(self, home: Path, wanted: set[str] | None) -> None:
        """With None, only a folder that is empty goes."""
        for found in scan_dir(str(home)):
            if wanted is not None and Path(found.name).stem not in wanted:
                Path(found.path).unlink(missing_ok=True)
        with suppress(OSError):
            home.rmdir()
            backdate(home.parent)
            home.parent.rmdir()

    def drop_first_format_copies(self, saved: FileSet) -> None:
        """Those of a save that has now been completed anew."""
        for found in scan_dir(str(self._root / HOME)):
            if found.name.startswith(FIRST_FORMAT_COPY):
                if os.path.exists(os.path.join(found.path, f"_{os.path.basename(saved.name)}.kept")):
                    shutil.rmtree(found.path, ignore_errors=True)

    def _make_folder(self) -> None:
        if self._folder == self._outside:
            self._folder.parents[2].mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
        elif not self._folder.exists():
            make_home(self._root, self._root / HOME)
            self._folder.mkdir(exist_ok=True)
            backdate(self._root / HOME)
