"""Which rank saves what, and where in its shard.

A DCP shard is one `torch.save` after another. We have torch write each tensor's without the numbers, once, and a
snapshot then only copies the numbers into the gaps. Other values get some room to grow, so the layout and DCP's
metadata last for as long as the state keeps its shape.
"""

from __future__ import annotations

import functools
import inspect
import io
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo  # named in every .metadata
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from ftrun.errors import UsageError
from ftrun.snapshots.staging import shard_name
from ftrun.worker.saving.checkpointer.state import Flat
from ftrun.worker.saving.peers import Peers

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class Chunk:
    """What one rank has of one tensor."""

    key: str
    dtype: torch.dtype
    whole_shape: torch.Size
    offsets: torch.Size
    shape: torch.Size

    @property
    def size_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def index(self) -> MetadataIndex:
        return MetadataIndex(self.key, self.offsets)

    def numbers_at(self, offset: int) -> int:
        return offset + len(_frame(self.dtype, self.shape)[0])


@dataclass
class ShardLayout:
    """One rank's shard."""

    chunks: list[tuple[Chunk, int]] = field(default_factory=list)  # with their offsets
    rooms: dict[str, tuple[int, int]] = field(default_factory=dict)  # for other values: offset and length
    size_bytes: int = 0
    metadata: bytes = b""  # rank 0's only
    made_for: object = None

    def fits(self, flat: Flat, pickled: Mapping[str, bytes]) -> bool:
        if self.made_for != _signature(flat) or self.rooms.keys() != pickled.keys():
            return False
        return all(len(data) <= self.rooms[key][1] for key, data in pickled.items())

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """All that is the same in every snapshot, with its offsets."""
        for chunk, offset in self.chunks:
            head, tail = _frame(chunk.dtype, chunk.shape)
            yield offset, head
            yield offset + len(head) + chunk.size_bytes, tail
        yield self.size_bytes - len(_ending()), _ending()

    def reserve(self, size_bytes: int) -> int:
        offset = -(-self.size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self.size_bytes = offset + size_bytes
        return offset


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    save = inspect.unwrap(torch.save)  # the hook would search the value, as if the script were saving it
    save(value, buffer, _use_new_zipfile_serialization=False)  # the format that ignores what comes after it
    return buffer.getvalue()


def unpickled(data: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:  # on this rank's GPU, whichever the writer had
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def chunks_of(tensors: Mapping[str, torch.Tensor]) -> list[Chunk]:
    chunks = []
    for item in create_default_local_save_plan(dict(tensors), is_coordinator=True).items:
        data = item.tensor_data
        assert data
        if data.chunk.sizes.numel() or not data.size.numel():
            chunks.append(Chunk(item.index.fqn, data.properties.dtype, data.size, data.chunk.offsets, data.chunk.sizes))
    return chunks


def plan(flat: Flat, objects: Mapping[str, bytes], peers: Peers) -> ShardLayout:
    rooms = {key: len(data) + len(data) // 4 + 256 for key, data in objects.items()}
    layout = peers.ask_first((chunks_of(flat.tensors), flat.buffers, rooms), _lay_out)
    layout.made_for = _signature(flat)
    return layout


def _signature(flat: Flat) -> object:
    return [(key, each.dtype, each.shape, getattr(each, "placements", None)) for key, each in flat.tensors.items()]


def _lay_out(offers: list[tuple[list[Chunk], set[str], dict[str, int]]]) -> list[ShardLayout]:
    holders: dict[Chunk, list[int]] = defaultdict(list)
    for rank, (chunks, _, _) in enumerate(offers):
        for chunk in chunks:
            holders[chunk].append(rank)
    layouts = [ShardLayout() for _ in offers]
    metadata = Metadata({}, storage_data={})
    if version := getattr(filesystem, "CURRENT_DCP_VERSION", None):  # from torch 2.9
        metadata.version = version
    # What several ranks have goes to the one with the least to copy so far.
    for chunk, ranks in sorted(holders.items(), key=lambda pair: (len(pair[1]), -pair[0].size_bytes)):
        rank = ranks[0] if chunk.key in offers[ranks[0]][1] else min(ranks, key=lambda rank: layouts[rank].size_bytes)
        length = sum(map(len, _frame(chunk.dtype, chunk.shape))) + chunk.size_bytes
        offset = layouts[rank].reserve(length)
        layouts[rank].chunks.append((chunk, offset))
        _describe(chunk, metadata)
        metadata.storage_data[chunk.index] = _StorageInfo(shard_name(rank), offset, length)
    for rank, (layout, (_, _, rooms)) in enumerate(zip(layouts, offers, strict=True)):
        for key, length in rooms.items():
            layout.rooms[key] = layout.reserve(length), length
            metadata.state_dict_metadata[key] = BytesStorageMetadata()
            metadata.storage_data[MetadataIndex(key)] = _StorageInfo(shard_name(rank), *layout.rooms[key])
        layout.reserve(len(_ending()))
    metadata.planner_data = {key: tuple(key.split(".", 1)) for key in metadata.state_dict_metadata}
    layouts[0].metadata = pickle.dumps(metadata)
    return layouts


def _describe(chunk: Chunk, metadata: Metadata) -> None:
    fresh = TensorStorageMetadata(TensorProperties(chunk.dtype), chunk.whole_shape, [])
    known = metadata.state_dict_metadata.setdefault(chunk.key, fresh)
    assert isinstance(known, TensorStorageMetadata)
    if known.size != chunk.whole_shape or chunk.index in metadata.storage_data:
        raise UsageError(f"{chunk.key} differs between ranks in shape or type; make it a DTensor, or name it by rank")
    known.chunks.append(ChunkStorageMetadata(chunk.offsets, chunk.shape))


class _Gapped(io.BytesIO):
    """Notes where torch skips a tensor's numbers."""

    gap_at: int | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        self.gap_at = self.tell()
        return self.gap_at


@functools.lru_cache(maxsize=4096)
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the numbers of such a tensor."""
    stream = _Gapped()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), stream)  # never touched, so it takes no memory
    assert stream.gap_at is not None or not shape.numel()
    data, gap_at = stream.getvalue(), stream.gap_at or 0
    return data[:gap_at], data[gap_at:]


@functools.cache
def _ending() -> bytes:
    """A shard ends as a zip does, which is how one that was cut is told."""
    return b"".join(_frame(torch.uint8, torch.Size([0])))
