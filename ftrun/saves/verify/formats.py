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
import time
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO

from ftrun.saves.verify import pickles

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_PICKLE_BYTES = 8 << 20
_MAX_JSON_BYTES = 100 << 20
_MAX_CACHED_FILES = 1 << 15
_HEAD_BYTES = 1 << 16
_AT_REST_S = 2.0
_SAMPLES, _SAMPLE_BYTES = 4, 2048


class Kind(enum.Enum):
    TENSORS = enum.auto()  # begins like a format that we can check
    BLANK = enum.auto()  # empty, or zeros where a power cut left no data
    OTHER = enum.auto()


@dataclass(frozen=True)
class FileContent:
    """What the bytes of one file show."""

    kind: Kind
    defect: str | None = None
    digest: str = ""  # the same on every node, and another once the file has been saved anew
    refers_to: frozenset[str] = frozenset()  # files beside it
    has_weights: bool = False
    has_optimizer: bool = False


@dataclass(frozen=True)
class ExaminedFile:
    """One version of a file, as the Reader found it."""

    content: FileContent
    size_bytes: int
    modified_ns: int

    @property
    def version(self) -> tuple[int, int]:
        return self.size_bytes, self.modified_ns


class Reader:
    """Reads each version of a file once. Raises OSError for one that it cannot read."""

    def __init__(self) -> None:
        self.reads = 0  # shows that a slow mount still answers
        self._files: dict[tuple[str, int, int, int], ExaminedFile] = {}

    def read(self, path: str, fresh: bool = True) -> ExaminedFile:
        """Examine a file. Without `fresh`, a file that stat shows unchanged is not opened.

        Opening a file, unlike stat, makes NFS fetch fresh attributes.
        """
        self.reads += 1
        if not fresh and (known := self._files.get(_key(path, os.stat(path)))):
            return known
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may be a FIFO
        try:
            status = os.fstat(descriptor)
            if known := self._files.get(_key(path, status)):
                return known
            content = FileContent(Kind.OTHER)
            if stat.S_ISREG(status.st_mode):
                with open(descriptor, "rb", closefd=False) as file:
                    content = _examine(file, os.path.basename(path), status.st_size)
                    content = content if content.digest else replace(content, digest=_sampled(file, status.st_size))
        finally:
            os.close(descriptor)
        found = ExaminedFile(content, status.st_size, status.st_mtime_ns)
        # A writer may finish within one tick of the file system's clock.
        if not content.defect and (content.kind is Kind.TENSORS or time.time() - status.st_mtime > _AT_REST_S):
            if len(self._files) >= _MAX_CACHED_FILES:
                self._files.clear()
            self._files[_key(path, status)] = found
        return found


def _key(path: str, status: os.stat_result) -> tuple[str, int, int, int]:
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def _sampled(file: BinaryIO, size_bytes: int) -> str:
    """For formats without checksums: a digest of blocks that are spread over the file."""
    places = {size_bytes * index // _SAMPLES for index in range(_SAMPLES)}
    blocks = (os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in sorted(places))
    return hashlib.sha256(b"%d" % size_bytes + b"".join(blocks)).hexdigest()


def _examine(file: BinaryIO, name: str, size_bytes: int) -> FileContent:
    head = file.read(64)
    file.seek(max(size_bytes - 22, 0))
    tail = file.read(22)
    file.seek(0)
    if not head.strip(b"\0"):
        return FileContent(Kind.BLANK, "holds no data" if head else "is empty")
    if name.endswith(".distcp"):  # many zips end to end, unless it is compressed
        return _tensors(cut=head.startswith(b"PK") and not tail.startswith(b"PK\5\6"))
    if name.endswith(".json"):
        return _json(file, name, size_bytes)
    if name.endswith(".metadata"):
        return _dcp_metadata(file, tail)
    if head[8:9] == b"{" or name.endswith(".safetensors"):
        return _safetensors(file, size_bytes)
    if b"PK\3\4".startswith(head[:4]):
        content = _zip(file)
        if content.digest:
            return content
    elif head[0] == 0x80 and _LEGACY_MAGIC in head[:32]:
        content = _legacy(file, size_bytes)
    elif head[0] == 0x80 and head[1:2] in b"\2\3\4\5":
        content = _tensors(cut=not tail.endswith(b"."))
    else:
        return FileContent(Kind.OTHER)
    file.seek(0)  # the state's pickle comes first, so even a file that is cut tells what it was to be
    return _with_signs_in(file.read(_HEAD_BYTES), content)


def _tensors(cut: bool) -> FileContent:
    """The content of a file of tensors, which is whole unless `cut`."""
    return FileContent(Kind.TENSORS, "is cut short" if cut else None)


def _cut_if_unparsable(parse: Callable[..., FileContent]) -> Callable[..., FileContent]:
    """A decorator that reports a file as cut short if its parser fails. Errors in reading are still raised."""

    @functools.wraps(parse)
    def guarded(*arguments: object) -> FileContent:
        try:
            return parse(*arguments)
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):  # zipfile passes a read error off as a bad file
                raise error.__context__ from None
        except (ValueError, LookupError, TypeError, EOFError, RuntimeError, OverflowError, struct.error, zlib.error):
            pass
        return _tensors(cut=True)

    return guarded


@_cut_if_unparsable
def _zip(file: BinaryIO) -> FileContent:
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if min(entry.header_offset for entry in entries) != 0:  # the directory of a zip inside the cut one
            return _tensors(cut=True)
        records = {entry.filename.partition("/")[2]: entry for entry in entries}
        index = records.get("data.pkl")
        pickled = archive.read(index) if index and _is_quick_to_read(index) else b""
    # When an exception or a signal handler interrupts torch.save, it still closes the archive properly.
    storages = sum(name.startswith("data/") for name in records)
    only_bookkeeping = "version" in records and records.keys() <= {"version", "byteorder", ".data/serialization_id"}
    if only_bookkeeping or pickles.refers_to_storage(pickled, storages):
        return FileContent(Kind.TENSORS, "was closed before all of its tensors were written")
    checksums = [(entry.CRC, entry.file_size) for entry in entries if not entry.filename.endswith("serialization_id")]
    digest = hashlib.sha256(repr(checksums).encode()).hexdigest() if entries[0].CRC else ""
    return _with_signs_in(pickled, FileContent(Kind.TENSORS, None, digest))


def _with_signs_in(pickled: bytes, content: FileContent) -> FileContent:
    """Return the content with what these bytes show of weights and an optimizer."""
    return replace(
        content,
        has_weights=content.has_weights or pickles.has_weights(pickled),
        has_optimizer=content.has_optimizer or pickles.has_optimizer(pickled),
    )


def _is_quick_to_read(entry: zipfile.ZipInfo) -> bool:
    usual = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # torch reads no others
    return usual and entry.CRC != 0 and max(entry.file_size, entry.compress_size) <= _MAX_PICKLE_BYTES


@_cut_if_unparsable
def _legacy(file: BinaryIO, size_bytes: int) -> FileContent:
    return _tensors(cut=size_bytes < pickles.legacy_size_bytes(file, size_bytes))


@_cut_if_unparsable
def _safetensors(file: BinaryIO, size_bytes: int) -> FileContent:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_JSON_BYTES:
        return FileContent(Kind.OTHER)
    header = dict(json.loads(file.read(header_bytes)))
    ends = (tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__")
    content = _tensors(cut=size_bytes != 8 + header_bytes + max(ends, default=0))
    return _with_signs_in(" ".join(header).encode(errors="replace"), content)


@_cut_if_unparsable
def _json(file: BinaryIO, name: str, size_bytes: int) -> FileContent:
    if size_bytes > _MAX_JSON_BYTES:
        return FileContent(Kind.OTHER)
    parsed, _end = json.JSONDecoder().raw_decode(file.read().decode("utf-8-sig").lstrip())  # JSON lines pass too
    shards = dict(dict(parsed).get("weight_map", {})).values() if name.endswith(".index.json") else ()
    return FileContent(Kind.TENSORS, refers_to=frozenset(map(str, shards)))


def _dcp_metadata(file: BinaryIO, tail: bytes) -> FileContent:
    if not tail.endswith(b"."):
        return _tensors(cut=True)
    pickled = file.read(_MAX_JSON_BYTES)
    shards = re.findall(rb"__\d+_\d+\.distcp", pickled)  # without any prefix that their names have
    referred = frozenset(shard.decode() for shard in shards)
    return FileContent(Kind.TENSORS, refers_to=referred, has_weights=True, has_optimizer=pickles.has_optimizer(pickled))
