"""Setting files aside in the folder's .ftrun/. Every move in here is safe for several nodes to make at once."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from ftrun.saves.files.notes import backdate, make_home

NUMBERED_HOME = ".ftrun-0"  # for a folder whose every entry is sorted by number
_CLAIM_SILENCE_S = 5.0
_CLAIM_POLL_S = 0.02


def masked(name: str) -> str:
    """A name that neither `epoch-*` nor `*.pt` matches, even in a recursive glob."""
    return f"_{name[:240]}.kept"


def copy_durably(source: str | Path, target: Path) -> None:
    status = os.stat(source)
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())
    os.chmod(target, status.st_mode & 0o777)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def rename(source: Path, target: Path) -> None:
    """Move a file or folder.

    Mounts of object stores cannot rename. There it is copied, and the source goes only once the copy is whole.
    """
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV):
            raise
        target.unlink(missing_ok=True)  # a copy would write through it, into a hard link that keeps it
        shutil.move(source, target, copy_function=lambda old, new: copy_durably(old, Path(new)))


def identity(path: Path) -> tuple[int, int, int] | None:
    """The inode, size and time of what is at this path, or None if nothing is."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Aside:
    """One node's batch of moves, into a new folder of its own so that nothing can be overwritten."""

    def __init__(self, root: Path, home: Path) -> None:
        self.root = root
        self.moved: list[Path] = []  # where each went
        self._home = home
        self._batch = home / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"

    @property
    def place(self) -> str:
        return str(self._batch)

    def move(self, name: str) -> bool:
        """Set this entry of the folder aside. Returns False if another node was first."""
        if not os.path.lexists(self.root / name):
            return False
        try:
            rename(self.root / name, self._destination(name))
        except OSError as error:
            # Without rename, another node may have taken the files from under this node's copying.
            if error.errno not in (errno.ENOENT, errno.ESTALE) and not isinstance(error, shutil.Error):
                raise
            return False
        return True

    def take_in(self, name: str, source: Path) -> Path:
        """Set aside a version of `name` that ftrun has kept at `source`. Returns where it is now."""
        rename(source, destination := self._destination(name))
        return destination

    def replace(self, name: str, seen: tuple[int, int, int] | None, write: Callable[[Path], object]) -> bool:
        """Set aside the version `seen`, and put a new one there in one step. False if another node was first."""
        path = self.root / name
        make_home(self.root, self._home)
        claim = self._home / f"making-{zlib.crc32(repr((name, seen and seen[1:])).encode()):08x}"
        staged = claim / os.urandom(8).hex()
        try:
            claim.mkdir()
        except FileExistsError:
            self._wait_for(claim)
        try:
            if identity(path) != seen:
                return False
            claim.mkdir(exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            write(staged)
            if identity(path) != seen:
                return False
            if seen:
                self._keep_in_place(name)
            rename(staged, path)
        except (FileNotFoundError, FileExistsError):
            if identity(path) == seen:
                raise
            return False
        finally:
            if identity(path) != seen:
                shutil.rmtree(claim, ignore_errors=True)
            else:
                staged.unlink(missing_ok=True)
        return True

    def _keep_in_place(self, name: str) -> None:
        try:
            os.link(self.root / name, self._destination(name), follow_symlinks=False)
        except OSError:  # a file system without hard links
            self.move(name)

    @staticmethod
    def _wait_for(claim: Path) -> None:
        """Wait while another node, which made the `claim` folder, is still writing its copy there."""
        progress, deadline = None, float("inf")
        with contextlib.suppress(FileNotFoundError):
            while time.monotonic() < deadline:
                sizes = [file.lstat().st_size for file in claim.iterdir()]
                if sizes != progress:
                    progress, deadline = sizes, time.monotonic() + _CLAIM_SILENCE_S
                time.sleep(_CLAIM_POLL_S)

    def _destination(self, name: str) -> Path:
        make_home(self.root, self._home)
        destination = (self._batch / name).with_name(masked(Path(name).name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        while os.path.lexists(destination):
            destination = destination.with_name(f"{destination.name}~")
        self.moved.append(destination)
        return destination

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._batch.rmdir()  # only if other nodes made every move
        backdate(self._home)
