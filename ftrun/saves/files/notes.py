"""Where ftrun keeps its own small files about a checkpoint folder: who owns it, and what was seen there."""

from __future__ import annotations

import errno
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.journal.places import index_folder
from ftrun.saves.names import HOME
from ftrun.saves.verify.contents import scan_dir

FORMAT_VERSION = 1
_LONG_AGO = 400_000_000  # 1982: a zip file can hold no date before 1980
_MAX_BYTES = 16 << 20
_MOUNT_FAILED = errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN


class FolderNote(msgspec.Struct, kw_only=True):
    """The base of each small JSON file that ftrun stores about a folder."""

    format: int = FORMAT_VERSION


N = TypeVar("N", bound=FolderNote)


def outside_home(subject: str) -> Path:
    """The place beside ftrun's logs for the notes on a folder, where the script cannot trip over them."""
    return index_folder(os.environ) / ".folders" / hashlib.sha256(os.fsencode(subject)).hexdigest()[:24]


def make_home(root: Path, home: Path) -> None:
    """Make ftrun's own folder inside `root`. Raises OSError if it is a link that leads elsewhere."""
    home.mkdir(exist_ok=True)
    if not home.resolve().is_relative_to(root.resolve()):
        raise OSError(errno.EXDEV, "it leads out of the checkpoint folder; remove the link", str(home))


def backdate(home: Path) -> None:
    """Give ftrun's own folder an old date, as some scripts resume from whichever entry changed last."""
    with suppress(OSError):
        os.utime(home, (_LONG_AGO, _LONG_AGO))


class Notes:
    """Reads and writes the notes on one checkpoint folder.

    They are written to the folder's .ftrun/, or beside ftrun's logs if the script could trip over that. Both places are
    read.
    """

    def __init__(self, root: Path, in_folder: bool) -> None:
        self.inside, self.outside = root / HOME, outside_home(os.path.realpath(root))
        self.in_folder = in_folder

    def find(self, name: str) -> Path | None:
        return next(filter(os.path.exists, (self.inside / name, self.outside / name)), None)

    def names(self, prefix: str) -> list[str]:
        found = {it.name for home in (self.inside, self.outside) for it in scan_dir(str(home))}
        return sorted(name for name in found if name.startswith(prefix))

    def read(self, name: str, kind: type[N]) -> N | None:
        """Return the note, or None if it is missing, damaged or of another format.

        Raises OSError if the mount has failed.
        """
        for home in (self.inside, self.outside):
            try:
                with open(os.open(home / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    note = msgspec.json.decode(file.read(_MAX_BYTES), type=kind)
            except (OSError, *MALFORMED) as error:
                if home is self.inside and getattr(error, "errno", None) in _MOUNT_FAILED:
                    raise
                continue
            if note.format == FORMAT_VERSION:
                return note
        return None

    def write(self, name: str, note: FolderNote) -> None:
        """Write a note. This never creates the user's folder.

        It writes in place, because some mounts cannot rename and NFS shows a replaced file late.
        """
        in_folder = self.in_folder and self.inside.parent.is_dir() and not self.inside.is_symlink()
        home, other = (self.inside, self.outside) if in_folder else (self.outside, self.inside)
        is_new = not (home / name).exists()
        if not in_folder:
            home.parents[1].mkdir(0o700, parents=True, exist_ok=True)
        home.mkdir(parents=not in_folder, exist_ok=True)
        with open(os.open(home / name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            # Padded and not truncated, so that a reader never finds it empty.
            file.write(msgspec.json.encode(note).ljust(os.fstat(file.fileno()).st_size))
        if is_new:
            self._remove(other / name)
            backdate(self.inside)

    def leave_folder(self, stays: str = "") -> None:
        """Move all notes but `stays` out of the folder.

        The script lists it, and may take anything there for a checkpoint.
        """
        self.in_folder = False
        for note in scan_dir(str(self.inside)):
            if note.name.endswith(".json") and note.name != stays:
                with suppress(OSError):
                    self.outside.mkdir(0o700, parents=True, exist_ok=True)
                    (self.outside / note.name).write_bytes(Path(note.path).read_bytes())
                self._remove(Path(note.path))

    def remove(self, name: str) -> None:
        for home in (self.inside, self.outside):
            self._remove(home / name)
        backdate(self.inside)

    @staticmethod
    def _remove(path: Path) -> None:
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # only if that was the last thing in it
