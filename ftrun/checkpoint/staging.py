"""How snapshots become checkpoints, with no word between the writers, who may be ranks or agents.

Each puts its shards, complete and synced, into the snapshot's folder under `.ftrun/saving-JOB-GENERATION/`. Whoever
then finds them all there renames that folder to `step-N`. No writer ever makes the `saving-` folder again, so renaming
it for the next generation fences off everyone who is left of the last.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftrun.checkpoint.aside import HOME, backdate, make_home
from ftrun.checkpoint.slot import Header, Slot

MARKER = ".checkpointer"  # holds "STEP ID"; only a folder with one is ever deleted
_CLAIM = "used-by-a-checkpointer"
_METADATA = ".metadata"
_NAME = re.compile(r"step-(\d+)(?:-v(\d+))?")
_STAGING = re.compile(r"saving-([0-9a-f]{8})-(\d+)")


@dataclass(frozen=True, order=True)
class Saved:
    step: int
    version: int  # counts the saves of one step
    id: str
    path: Path


def shard_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def own_checkpoints(root: Path) -> list[Saved]:
    """Those that a Checkpointer wrote and that still have the name it gave them, newest first."""
    found = []
    for path in root.iterdir() if root.is_dir() else ():
        if (name := _NAME.fullmatch(path.name)) and not path.is_symlink():
            with suppress(FileNotFoundError, NotADirectoryError):
                step, _, id_ = (path / MARKER).read_text(errors="replace").partition(" ")
                if step == name[1]:
                    found.append(Saved(int(step), int(name[2] or 0), id_, path))
    return sorted(found, reverse=True)


def is_claimed(root: str) -> bool:
    """A Checkpointer trains in this folder, so any other weights in it are exports."""
    return os.path.exists(os.path.join(root, HOME, _CLAIM))


def is_own_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class Staging:
    def __init__(self, root: Path, job: str, generation: int) -> None:
        self.root, self._job, self._generation = root, f"{zlib.crc32(job.encode()):08x}", generation
        self._path = root / HOME / f"saving-{self._job}-{generation}"

    def fence(self) -> None:
        """Take over from this job's earlier generations. It makes nothing where no Checkpointer has been."""
        for path, job, generation in self._others():
            if job == self._job and generation < self._generation:
                with suppress(FileNotFoundError):  # another node was first
                    path.rename(self._path)

    def open(self) -> None:
        """By one rank, before any writes. Clears away what earlier writers left unfinished."""
        self.root.mkdir(parents=True, exist_ok=True)
        make_home(self.root, self.root / HOME)
        others = self._others()
        if any(job == self._job and generation > self._generation for _, job, generation in others):
            raise self._fenced()
        self._path.mkdir(exist_ok=True)
        for path, _, _ in others:
            self._discard(path)
        self.tidy()
        backdate(self.root / HOME)

    def claim(self) -> None:
        with suppress(OSError):  # a full disk is reported at the first save
            (self.root / HOME / _CLAIM).touch()
            backdate(self.root / HOME)

    def tidy(self, but: str | None = None) -> None:
        """Only while nobody writes any snapshot but that one."""
        for path in self._path.iterdir():
            if not (but and path.name.startswith(but)):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def add_slot(self, slot: Slot, header: Header) -> None:
        self.add(header, lambda fd: slot.copy_shard(header, fd), slot.metadata(header))

    def add(self, header: Header, write_shard: Callable[[int], object], metadata: bytes) -> None:
        folder = self._path / header.id
        try:
            folder.mkdir(exist_ok=True)
        except FileNotFoundError:
            raise self._fenced() from None
        if metadata:
            self._put(folder / MARKER, lambda fd: write_at(fd, f"{header.step} {header.id}".encode(), 0))
            self._put(folder / _METADATA, lambda fd: write_at(fd, metadata, 0))
        self._put(folder / shard_name(header.rank), write_shard)  # last, so that all shards means everything

    def commit(self, header: Header) -> Path | None:
        """The new checkpoint; None if shards are still to come, or another writer was first."""
        folder = self._path / header.id
        try:
            if not set(os.listdir(folder)) >= {shard_name(rank) for rank in range(header.world_size)}:
                return None
            os.utime(folder / _METADATA)  # a shard that is newer than it would pass for a torn overwrite
            _sync(folder)
            target = self._free_name(header.step)
            folder.rename(target)
        except OSError:
            if folder.exists():
                raise
            return None
        _sync(self.root)
        self._thin_out(header)
        return target

    def has_reached(self, header: Header) -> bool:
        return any(each.id == header.id or each.step > header.step for each in own_checkpoints(self.root))

    def _free_name(self, step: int) -> Path:
        names = filter(None, map(_NAME.fullmatch, os.listdir(self.root)))
        taken = [int(name[2] or 0) for name in names if int(name[1]) == step]
        return self.root / (f"step-{step}-v{max(taken) + 1}" if taken else f"step-{step}")

    def _thin_out(self, header: Header) -> None:
        kept: set[int] = set()
        for saved in own_checkpoints(self.root):
            if saved.step > header.step:
                continue
            if saved.step in kept or len(kept) >= header.keep:
                self._discard(saved.path)
            else:
                kept.add(saved.step)

    def _discard(self, path: Path) -> None:
        """Out of sight in one step, so that a death halfway leaves nothing torn."""
        doomed = self._path / f"old-{os.urandom(8).hex()}"
        with suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def _put(self, target: Path, write: Callable[[int], object]) -> None:
        if target.exists():
            return
        draft = self._path / f"{target.parent.name}-{os.urandom(8).hex()}"
        try:
            with open(draft, "xb", buffering=0) as file:
                write(file.fileno())
                os.fsync(file.fileno())
            draft.rename(target)
        finally:
            draft.unlink(missing_ok=True)

    def _others(self) -> list[tuple[Path, str, int]]:
        home = self.root / HOME
        names = filter(None, map(_STAGING.fullmatch, os.listdir(home) if home.is_dir() else ()))
        return [(home / name[0], name[1], int(name[2])) for name in names if name[0] != self._path.name]

    def _fenced(self) -> OSError:
        return OSError(errno.ESTALE, "a later generation or another job has taken over the folder, or it was removed")


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    left = memoryview(data)
    while left:
        written = os.pwrite(fd, left, offset)
        left, offset = left[written:], offset + written


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(fd)
