"""A framework's save in slots, and how its files are put together again.

Each rank's slot holds some runs of numbers, called blobs, and a manifest. The manifest describes the files which that
rank would have written, as bytes and the names of blobs. Another rank may hold a blob, since the ranks share the work
of copying what they all have. Blobs that no file uses go into a folder beside the save, with an index of all blobs.
"""

from __future__ import annotations

import os
import shutil
import stat
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.snapshots.slot import HEADER_BYTES, Facts, Header, Run, Slot, copy_bytes

SCRATCH_PLACES = (Path("/dev/shm"), Path("/tmp"))  # a framework needs a folder to save in, with one name on all nodes
BESIDE = "ftrun-state"  # the folder for what the framework's own files lack
INDEX = f"{BESIDE}/index"

Pieces = list[tuple[bytes, str]]  # of a file: some bytes, and then the blob of that name, unless that is empty
Index = dict[str, tuple[str, int]]  # for each blob, its file and its offset there


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's description of its slot: which files it would have written, and where the blobs lie."""

    run: Run
    step: int  # the framework's own; the header's counts on through all of the script's calls
    name: str  # of the file or folder that the framework saved
    files: dict[str, Pieces]  # each path begins with that name, or with BESIDE
    blobs: dict[str, tuple[int, int]] = {}  # in this slot: offsets and sizes
    facts: Facts = Facts()


def manifest_of(slot: Slot, header: Header) -> Manifest:
    """Read a slot's manifest. Raises OSError if it is damaged, or names a file outside the save."""
    try:
        manifest = msgspec.msgpack.decode(slot.metadata(header), type=Manifest)
    except MALFORMED as error:
        raise OSError(f"the snapshot's manifest is damaged ({error})") from None
    paths = [Path(name).parts for name in manifest.files]
    is_inside = all(parts[:1] in ((manifest.name,), (BESIDE,)) and ".." not in parts for parts in paths)
    if not is_inside or manifest.name in ("", ".", "..") or "/" in manifest.name:
        raise OSError("the snapshot names a file outside its folder")
    return manifest


def files_in(folder: Path, name: str) -> dict[str, os.stat_result]:
    """The files of the save with this name, by their paths relative to `folder`."""
    top = folder / name
    return {str(path.relative_to(folder)): path.stat() for path in (top, *top.rglob("*")) if path.is_file()}


class Layout:
    """All files of one snapshot, from the manifests of all its ranks."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self.blobs = {name: (rank, *place) for rank, it in enumerate(manifests) for name, place in it.blobs.items()}
        # With the rank that writes each. If several have a file of one name, it is the first's.
        self.files: dict[str, tuple[int, Pieces]] = {}
        for rank, manifest in reversed(list(enumerate(manifests))):
            self.files |= {path: (rank, pieces) for path, pieces in manifest.files.items()}
        used = {blob for _, pieces in self.files.values() for _, blob in pieces if blob}
        if used - self.blobs.keys():
            raise OSError(f"the snapshot lacks {min(used - self.blobs.keys())}")
        for rank, manifest in enumerate(manifests):
            if unused := [(b"", blob) for blob in manifest.blobs if blob not in used]:
                self.files[f"{BESIDE}/tensors-{rank}"] = rank, unused
        self.files[INDEX] = 0, [(msgspec.msgpack.encode(self._index()), "")]

    def _index(self) -> Index:
        index: Index = {}
        for path, (_, pieces) in self.files.items():
            offset = 0
            for data, blob in pieces:
                index[blob] = path, offset + len(data)
                offset += len(data) + self.size_of(blob)
        return index

    def size_of(self, blob: str) -> int:
        return self.blobs[blob][2] if blob else 0

    def sizes(self) -> dict[str, int]:
        files = self.files.items()
        return {path: sum(len(data) + self.size_of(blob) for data, blob in pieces) for path, (_, pieces) in files}

    def write(self, slots: Mapping[int, Slot], folder: Path) -> None:
        """Write all the files into `folder`. `slots` must have every rank's slot."""
        for path, (_, pieces) in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / path, "xb") as file:
                for data, blob in pieces:
                    file.write(data)
                    file.flush()
                    if blob:
                        rank, offset, size_bytes = self.blobs[blob]
                        copy_bytes(slots[rank].fd, HEADER_BYTES + offset, size_bytes, file.fileno())
                os.fsync(file.fileno())


def scratch_name(job: str, generation: int) -> str:
    return f".ftrun-scratch-{zlib.crc32(job.encode()):08x}-{generation}"


def make_scratch(folder: Path) -> None:
    """Make a private scratch folder. Other users can guess its name, so one that is not ours is refused."""
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to somebody else")


def remove_scratch(job: str, generation: int) -> None:
    for place in SCRATCH_PLACES:
        with suppress(OSError):
            if (folder := place / scratch_name(job, generation)).lstat().st_uid == os.geteuid():
                shutil.rmtree(folder, ignore_errors=True)
