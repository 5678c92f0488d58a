"""A framework's save in slots: each rank holds some of its files, end to end, and a manifest that tells them apart."""

from __future__ import annotations

import os
import shutil
import stat
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.snapshots.slot import HEADER_BYTES, Facts, Header, Run, Slot, copy_bytes
from ftrun.snapshots.staging import write_at

SCRATCH_PLACES = (Path("/dev/shm"), Path("/tmp"))  # a framework needs a folder to save in, with one name on all nodes


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    run: Run
    step: int  # the framework's own; the header's counts on through all of the script's calls
    name: str  # of the file or folder that the framework saved
    files: list[tuple[str, int]]  # this rank's, with their sizes; each path begins with that name
    facts: Facts = Facts()


def manifest_of(slot: Slot, header: Header) -> Manifest:
    try:
        manifest = msgspec.json.decode(slot.metadata(header), type=Manifest)
    except MALFORMED as error:
        raise OSError(f"the snapshot's manifest is damaged ({error})") from None
    paths = [Path(name).parts for name, _ in manifest.files]
    is_inside = all(parts[:1] == (manifest.name,) and ".." not in parts for parts in paths)
    if not is_inside or manifest.name in ("", ".", "..") or "/" in manifest.name:
        raise OSError("the snapshot names a file outside its folder")
    return manifest


def files_in(folder: Path, name: str) -> dict[str, os.stat_result]:
    """Of the save under that name, by their paths from the folder."""
    top = folder / name
    return {str(path.relative_to(folder)): path.stat() for path in (top, *top.rglob("*")) if path.is_file()}


def share_out(seen: Sequence[dict[str, int]]) -> list[list[tuple[str, int]]]:
    """From the sizes of the files that each rank sees, to those that it is to hold."""
    viewers: dict[str, list[int]] = {}
    for rank, sizes in enumerate(seen):
        for name in sizes:
            viewers.setdefault(name, []).append(rank)
    shares: list[list[tuple[str, int]]] = [[] for _ in seen]
    loads = [0] * len(seen)
    for name, ranks in sorted(viewers.items(), key=lambda pair: -seen[pair[1][0]][pair[0]]):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append((name, seen[rank][name]))
        loads[rank] += seen[rank][name]
    return shares


def pack(slot: Slot, folder: Path, manifest: Manifest) -> tuple[int, int]:
    """Returns the sizes of the files and of the manifest, for the header that the caller then seals."""
    slot.forget()
    os.lseek(slot.fd, HEADER_BYTES, os.SEEK_SET)
    for name, size_bytes in manifest.files:
        with open(folder / name, "rb") as file:
            copy_bytes(file.fileno(), 0, size_bytes, slot.fd)
    shard_bytes, encoded = sum(size_bytes for _, size_bytes in manifest.files), msgspec.json.encode(manifest)
    write_at(slot.fd, encoded, HEADER_BYTES + shard_bytes)
    return shard_bytes, len(encoded)


def unpack(slot: Slot, manifest: Manifest, folder: Path, sync: bool) -> None:
    offset = HEADER_BYTES
    for name, size_bytes in manifest.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "xb", buffering=0) as file:
            copy_bytes(slot.fd, offset, size_bytes, file.fileno())
            if sync:
                os.fsync(file.fileno())
        offset += size_bytes


def scratch_name(job: str, generation: int) -> str:
    return f".ftrun-scratch-{zlib.crc32(job.encode()):08x}-{generation}"


def make_scratch(folder: Path) -> None:
    """Other users can guess its name."""
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to somebody else")


def remove_scratch(job: str, generation: int) -> None:
    for place in SCRATCH_PLACES:
        with suppress(OSError):
            if (folder := place / scratch_name(job, generation)).lstat().st_uid == os.geteuid():
                shutil.rmtree(folder, ignore_errors=True)
