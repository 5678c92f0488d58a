"""How the Checkpointer's snapshots become checkpoints. The writers, ranks or agents, never talk to each other.

Each puts its shards, complete and synced, into the snapshot's folder under `.ftrun/saving-JOB-GENERATION/`. Whoever
then finds them all there renames that folder to `step-N`. No writer ever makes the `saving-` folder again, so renaming
it for the next generation fences off everyone who is left of the last.

Where a folder cannot be renamed, the shards go straight into `step-N`, and an empty file of the same name stands for
each in the snapshot's folder. Whoever finds those all there adds `.metadata`, without which it is no checkpoint.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftrun.saves.checkpointers import BEGUN, CLAIM, METADATA, NAME, is_own_name, is_unfinished, names_in
from ftrun.saves.files.notes import backdate, make_home
from ftrun.saves.names import HOME
from ftrun.snapshots.slot import Header, Slot

MARKER = ".checkpointer"  # holds "STEP ID", and the occasion unless regular; only a folder with one is ever deleted
_IN_PLACE = "in-place"  # in the saving- folder, so that all writers go about it alike
_CANNOT_RENAME = (errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL)  # gcsfuse: EMFILE
_LAG_S, _POLL_S = 10.0, 0.05
_STAGING = re.compile(r"saving-([0-9a-f]{8})-(\d+)")

Content = bytes | Callable[[int], object]  # of a file, or what writes it to a descriptor


@dataclass(frozen=True, order=True)
class Committed:
    """A checkpoint that a Checkpointer has committed. These sort from the oldest to the newest."""

    step: int
    version: int  # counts the saves of one step
    id: str
    path: Path
    is_regular: bool


class Fenced(OSError):
    """This writer's `saving-` folder is gone, so it may no longer save."""

    def __init__(self) -> None:
        why = "a later generation or another job has taken over the folder, it was removed, or not all nodes share it"
        super().__init__(errno.ESTALE, why)


def shard_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def own_checkpoints(root: Path) -> list[Committed]:
    """The checkpoints that a Checkpointer wrote and that still have the name it gave them, the newest first."""
    return sorted(filter(None, map(read_saved, _step_folders(root))), reverse=True)


def read_saved(path: Path) -> Committed | None:
    if name := NAME.fullmatch(path.name):
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            step, id_, *occasion = (path / MARKER).read_text(errors="replace").split()
            if step == name[1] and (path / METADATA).exists():
                return Committed(int(step), int(name[2] or 0), id_, path, is_regular=not occasion)
    return None


def can_rename_folders(place: Path) -> bool:
    trial = place / f".ftrun-trial-{os.urandom(8).hex()}"
    renamed = trial.with_suffix(".renamed")
    trial.mkdir()
    try:
        _write(trial / "file", b"")  # an object store may rename only a folder that is empty
        trial.rename(renamed)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        return False
    finally:
        for path in (trial, renamed):
            shutil.rmtree(path, ignore_errors=True)
    return True


class Staging:
    """One generation's `saving-` folder. Each writer calls `add` with its shard, and then tries to `commit`."""

    def __init__(self, root: Path, job: str, generation: int) -> None:
        self.root, self._job, self._generation = root, f"{zlib.crc32(job.encode()):08x}", generation
        self._path = root / HOME / f"saving-{self._job}-{generation}"

    def fence(self) -> None:
        """Take over from this job's earlier generations. It makes nothing where no Checkpointer has been."""
        for path, job, generation in self._others():
            if job == self._job and generation < self._generation:
                if (path / _IN_PLACE).exists():
                    self._begin_in_place()
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    with suppress(FileNotFoundError):  # another node was first
                        path.rename(self._path)

    def open(self) -> bool:
        """Make the folder, and clear away what earlier writers left unfinished.

        One rank of the job that owns the folder calls this, before anything is written. It returns whether checkpoints
        are written in place.
        """
        home = self.root / HOME
        self.root.mkdir(parents=True, exist_ok=True)
        make_home(self.root, home)
        others = self._others()
        if any(job == self._job and generation > self._generation for _, job, generation in others):
            raise Fenced
        self._path.mkdir(exist_ok=True)
        if not can_rename_folders(self._path):
            self._begin_in_place()
        for path, _, _ in others:
            self._discard(path)
        self.tidy()
        with suppress(OSError):  # it is there already, or the disk is full, which the first save reports
            _write(home / CLAIM, b"")
        backdate(home)
        return self._in_place

    def await_open(self, in_place: bool) -> None:
        """Wait until this rank's mount shows what `open` has made. If it never does, the rank's saves report that."""
        wanted, deadline = self._path / _IN_PLACE if in_place else self._path, time.monotonic() + _LAG_S
        while not wanted.exists() and time.monotonic() < deadline:
            for folder in (self.root.parent, self.root, self._path.parent, self._path):
                names_in(folder)  # makes NFS forget that a name was missing
            time.sleep(_POLL_S)

    def tidy(self, but: Header | None = None) -> None:
        """Remove what is left of unfinished saves, except the one in `but`. Nobody may be writing any other."""
        if not self._path.exists():
            raise Fenced
        for path in self._path.iterdir():
            if path.name != _IN_PLACE and not (but and path.name.startswith(but.id)):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        for path in _step_folders(self.root) if self._in_place else ():
            # Its writers choose their folder by those of the same step, which must look the same to all of them.
            is_same_step = but and path.name.partition("-v")[0] == f"step-{but.step}"
            if not is_same_step and is_unfinished(path):
                self._discard(path)

    def add_slot(self, slot: Slot, header: Header) -> None:
        self.add(header, lambda fd: slot.copy_shard(header, fd), slot.metadata(header))

    def add(self, header: Header, write_shard: Callable[[int], object], metadata: bytes) -> None:
        folder, shard = self._path / header.id, shard_name(header.rank)
        try:
            folder.mkdir(exist_ok=True)
        except FileNotFoundError:
            raise Fenced from None
        if (folder / shard).exists():
            return
        in_place = self._in_place
        put = _write_anew if in_place else self._put
        target = self._reserve(header) if in_place else folder
        if metadata:
            marker = f"{header.step} {header.id} {header.occasion}".removesuffix(" regular")
            put(target / MARKER, marker.encode())
            put(folder / METADATA, metadata)
        put(target / shard, write_shard)  # last, so that all shards means everything
        if in_place:
            _write(folder / shard, b"")

    def commit(self, header: Header) -> Path | None:
        """Make the snapshot a checkpoint if all its shards are there, and delete those that it makes needless.

        Returns the new checkpoint, or None if shards are still to come or another writer was first.
        """
        folder = self._path / header.id
        try:
            if not _has_all_shards(os.listdir(folder), header):
                return None
            target = self._commit_in_place(header) if self._in_place else self._commit_by_rename(header)
        except OSError:
            if folder.exists():
                raise
            return None
        if target:
            sync_folder(self.root)
            for saved in _outdated(own_checkpoints(self.root), header):
                self._discard(saved.path)
        return target

    def await_commit(self, header: Header) -> Path | None:
        """Wait for the checkpoint to appear, once all writers are done, and commit it if nobody has.

        On a mount that lags, it may be that no writer saw all the others' shards.
        """
        deadline = time.monotonic() + _LAG_S
        while True:
            found = next((saved.path for saved in own_checkpoints(self.root) if saved.id == header.id), None)
            if (found := found or self.commit(header)) or time.monotonic() > deadline:
                return found
            time.sleep(_POLL_S)

    def has_reached(self, header: Header) -> bool:
        """Whether this snapshot is on disk, or a later one of the same ranks.

        It goes by ids and not by steps, since a higher step may be from before a rollback.
        """
        return any(
            checkpoint.id[:-8] == header.id[:-8] and checkpoint.id >= header.id
            for checkpoint in own_checkpoints(self.root)
        )

    @property
    def _in_place(self) -> bool:
        return (self._path / _IN_PLACE).exists()

    def _begin_in_place(self) -> None:
        self._path.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            _write(self._path / _IN_PLACE, b"")

    def _commit_by_rename(self, header: Header) -> Path:
        folder = self._path / header.id
        with suppress(OSError):
            os.utime(folder / METADATA)  # last, as DCP leaves it
        sync_folder(folder)
        versions = self._versions(header.step)
        return folder.rename(self._name(header.step, max(versions, default=-1) + 1))

    def _commit_in_place(self, header: Header) -> Path | None:
        target, metadata = self._place_of(header), (self._path / header.id / METADATA).read_bytes()
        names = names_in(target)
        if METADATA in names or not _has_all_shards(names, header):  # an uploader may have taken it away
            return None
        sync_folder(target)
        try:
            self._put(target / METADATA, metadata)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            with suppress(FileExistsError):  # another writer is at it
                _write(target / METADATA, metadata)  # an object store shows all of a file or none
        sync_folder(target)
        return target

    def _place_of(self, header: Header) -> Path:
        """The folder for a save in place. All its writers come to the same one, in whichever order they ask."""
        version = max(self._versions(header.step), default=0)
        names = names_in(self._name(header.step, version))
        is_taken = bool(names) and f"{BEGUN}{header.id}" not in names
        return self._name(header.step, version + is_taken)

    def _reserve(self, header: Header) -> Path:
        target = self._place_of(header)
        target.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            _write(target / f"{BEGUN}{header.id}", b"")
        return target

    def _versions(self, step: int) -> list[int]:
        names = filter(None, map(NAME.fullmatch, os.listdir(self.root)))
        return [int(name[2] or 0) for name in names if int(name[1]) == step]

    def _name(self, step: int, version: int) -> Path:
        return self.root / (f"step-{step}-v{version}" if version else f"step-{step}")

    def _discard(self, path: Path) -> None:
        """Delete a checkpoint.

        It first stops being one in a single step, so that a death halfway leaves nothing that looks whole.
        """
        if self._in_place:
            with suppress(OSError):  # a bucket may forbid deleting, or another writer was first
                (path / METADATA).unlink(missing_ok=True)
                for shard in path.glob("*.distcp"):  # before the file that says whose they are
                    shard.unlink()
                shutil.rmtree(path)
            return
        doomed = self._path / f"old-{os.urandom(8).hex()}"
        with suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def _put(self, target: Path, content: Content) -> None:
        if target.exists():
            return
        draft = self._path / f"{target.parent.name}-{os.urandom(8).hex()}"
        try:
            _write(draft, content)
            draft.rename(target)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _others(self) -> list[tuple[Path, str, int]]:
        home = self.root / HOME
        names = filter(None, map(_STAGING.fullmatch, names_in(home)))
        return [(home / name[0], name[1], int(name[2])) for name in names if name[0] != self._path.name]


def _outdated(checkpoints: list[Committed], new: Header) -> list[Committed]:
    """The checkpoints that a new one makes needless. `checkpoints` has the newest first."""
    older = [saved for saved in checkpoints if saved.step <= new.step]
    if new.occasion == "failure":
        return []
    if new.occasion == "unproven":
        # A job that never lives to its second save must not fill the disk. The oldest is the likeliest to be sound.
        return [saved for saved in older if not saved.is_regular][new.keep + 1 : -1]
    newest_of_step = {saved.step: saved for saved in reversed(older)}
    kept = sorted(newest_of_step.values())[-new.keep :]
    return [saved for saved in older if saved not in kept]


def _has_all_shards(names: list[str], header: Header) -> bool:
    return set(names) >= {shard_name(rank) for rank in range(header.world_size)}


def _step_folders(root: Path) -> list[Path]:
    return [root / name for name in names_in(root) if is_own_name(name) and not (root / name).is_symlink()]


def _write(path: Path, content: Content) -> None:
    with open(path, "xb", buffering=0) as file:
        content(file.fileno()) if callable(content) else write_at(file.fileno(), content, 0)
        os.fsync(file.fileno())


def _write_anew(path: Path, content: Content) -> None:
    """Write a file, replacing any that a rank had begun before it died."""
    path.unlink(missing_ok=True)
    _write(path, content)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    left = memoryview(data)
    while left:
        written = os.pwrite(fd, left, offset)
        left, offset = left[written:], offset + written


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(fd)
