"""Whether one file is whole, from its head and its directory alone."""

from __future__ import annotations

import enum
import functools
import hashlib
import json
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

from ftrun.checkpoint import pickles

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_PICKLE_BYTES = 8 << 20
_MAX_JSON_BYTES = 100 << 20
_MAX_CACHED_FILES = 4096
_SAMPLES, _SAMPLE_BYTES = 32, 2048


class Kind(enum.Enum):
    TENSORS = enum.auto()  # begins like a format that we can check
    BLANK = enum.auto()  # empty, or zeros where a power cut left no data
    OTHER = enum.auto()


@dataclass(frozen=True)
class Content:
    kind: Kind
    defect: str | None = None
    digest: str = ""  # where the format carries checksums
    counters: tuple[int, ...] = ()
    refers_to: frozenset[str] = frozenset()  # files beside it


@dataclass(frozen=True)
class File:
    content: Content
    size_bytes: int
    modified_ns: int


@dataclass
class Reader:
    """Reads each version of a file once. Raises OSError for one that it cannot read."""

    _cache: dict[tuple[int, ...], File] = field(default_factory=dict)

    def read(self, path: str) -> File:
        # Opening, unlike stat, makes NFS fetch fresh attributes. O_NONBLOCK is for a FIFO.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            version = (hash(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if version in self._cache:
                return self._cache[version]
            content = Content(Kind.OTHER)
            if stat.S_ISREG(status.st_mode):
                with open(descriptor, "rb", closefd=False) as file:
                    content = _examine(file, os.path.basename(path), status.st_size)
        finally:
            os.close(descriptor)
        found = File(content, status.st_size, status.st_mtime_ns)
        if content.kind is Kind.TENSORS and not content.defect:  # a writer may finish within one clock tick
            if len(self._cache) >= _MAX_CACHED_FILES:
                self._cache.clear()
            self._cache[version] = found
        return found


def sample_digest(path: str, size_bytes: int) -> str:
    """For formats without checksums: a digest of blocks spread over the file."""
    digest = hashlib.sha256(str(size_bytes).encode())
    with open(path, "rb", buffering=0) as file:
        for index in range(_SAMPLES + 1):
            file.seek(max(size_bytes - _SAMPLE_BYTES, 0) * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _examine(file: BinaryIO, name: str, size_bytes: int) -> Content:
    head = file.read(64)
    file.seek(max(size_bytes - 22, 0))
    tail = file.read(22)
    file.seek(0)
    if not head.strip(b"\0"):
        return Content(Kind.BLANK, "holds no data" if head else "is empty")
    if name.endswith(".distcp"):  # many zips end to end, unless it is compressed
        return _unless(head.startswith(b"PK") and not tail.startswith(b"PK\5\6"))
    if name.endswith(".json"):
        return _json(file, name, size_bytes)
    if name.endswith(".metadata"):
        return _dcp_metadata(file, tail)
    if head[8:9] == b"{" or name.endswith(".safetensors"):
        return _safetensors(file, size_bytes)
    if b"PK\3\4".startswith(head[:4]):
        return _zip(file)
    if head[0] == 0x80 and _LEGACY_MAGIC in head[:32]:
        return _legacy(file, size_bytes)
    if head[0] == 0x80 and head[1:2] in b"\2\3\4\5":
        return _unless(not tail.endswith(b"."))
    return Content(Kind.OTHER)


def _unless(cut: bool) -> Content:
    return Content(Kind.TENSORS, "is cut short" if cut else None)


def _cut_if_unparsable(parse: Callable[..., Content]) -> Callable[..., Content]:
    @functools.wraps(parse)
    def guarded(*arguments: object) -> Content:
        try:
            return parse(*arguments)
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):  # zipfile passes a read error off as a bad file
                raise error.__context__ from None
        except (ValueError, LookupError, TypeError, EOFError, RuntimeError, OverflowError, struct.error, zlib.error):
            pass
        return _unless(cut=True)

    return guarded


@_cut_if_unparsable
def _zip(file: BinaryIO) -> Content:
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if min(entry.header_offset for entry in entries) != 0:  # the directory of a zip inside the cut one
            return _unless(cut=True)
        records = {entry.filename.partition("/")[2]: entry for entry in entries}
        index = records.get("data.pkl")
        pickled = archive.read(index) if index and _is_quick_to_read(index) else b""
    # When an exception or a signal handler interrupts torch.save, it still closes the archive properly.
    storages = sum(name.startswith("data/") for name in records)
    only_bookkeeping = "version" in records and records.keys() <= {"version", "byteorder", ".data/serialization_id"}
    if only_bookkeeping or pickles.refers_to_storage(pickled, storages):
        return Content(Kind.TENSORS, "was closed before all of its tensors were written")
    checksums = [(entry.CRC, entry.file_size) for entry in entries if not entry.filename.endswith("serialization_id")]
    digest = hashlib.sha256(repr(checksums).encode()).hexdigest() if entries[0].CRC else ""
    return Content(Kind.TENSORS, None, digest, pickles.counters(pickled))


def _is_quick_to_read(entry: zipfile.ZipInfo) -> bool:
    usual = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # torch reads no others
    return usual and entry.CRC != 0 and max(entry.file_size, entry.compress_size) <= _MAX_PICKLE_BYTES


@_cut_if_unparsable
def _legacy(file: BinaryIO, size_bytes: int) -> Content:
    return _unless(size_bytes < pickles.legacy_size_bytes(file, size_bytes))


@_cut_if_unparsable
def _safetensors(file: BinaryIO, size_bytes: int) -> Content:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_JSON_BYTES:
        return Content(Kind.OTHER)
    header = dict(json.loads(file.read(header_bytes)))
    ends = (tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__")
    return _unless(size_bytes != 8 + header_bytes + max(ends, default=0))


@_cut_if_unparsable
def _json(file: BinaryIO, name: str, size_bytes: int) -> Content:
    if size_bytes > _MAX_JSON_BYTES:
        return Content(Kind.OTHER)
    parsed, _end = json.JSONDecoder().raw_decode(file.read().decode("utf-8-sig").lstrip())  # JSON lines pass too
    shards = dict(dict(parsed).get("weight_map", {})).values() if name.endswith(".index.json") else ()
    return Content(Kind.TENSORS, refers_to=frozenset(map(str, shards)))


def _dcp_metadata(file: BinaryIO, tail: bytes) -> Content:
    if not tail.endswith(b"."):
        return _unless(cut=True)
    shards = re.findall(rb"__\d+_\d+\.distcp", file.read(_MAX_JSON_BYTES))
    return Content(Kind.TENSORS, refers_to=frozenset(shard.decode() for shard in shards))
