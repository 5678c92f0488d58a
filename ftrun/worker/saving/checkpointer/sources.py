"""The two places that a state comes back from."""

from __future__ import annotations

import mmap
import os
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from ftrun.errors import UsageError
from ftrun.snapshots.slot import HEADER_BYTES, Header, Slot
from ftrun.snapshots.staging import shard_name
from ftrun.worker.saving.checkpointer.layout import Chunk, chunks_of, unpickled
from ftrun.worker.saving.checkpointer.state import contents, outline_key
from ftrun.worker.saving.digests import local
from ftrun.worker.saving.image import view
from ftrun.worker.saving.peers import Peers

Move = tuple[Chunk, int, int, list[int]]  # its owner, its offset there, and the other ranks that need it
_RANKS_COMPARED = 8


class Disk:
    """A checkpoint, from a world of any size."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path, self._rank = path, rank
        self._places = FileSystemReader(path).read_metadata().storage_data
        self.world_size = len({place.relative_path for place in self._places.values()})

    def outline(self) -> dict[str, Any]:
        return self._outline_of(self._rank % self.world_size)

    def differing(self, names: list[str]) -> list[str]:
        """Those parts of the state that were not the same on all ranks."""
        states = [self._outline_of(rank)["state"] for rank in range(min(self.world_size, _RANKS_COMPARED))]
        return [name for name in names if len({contents(state.get(name), self._read) for state in states}) > 1]

    def _outline_of(self, rank: int) -> dict[str, Any]:
        return dict(unpickled(self._read(MetadataIndex(outline_key(rank)))))

    def _read(self, index: MetadataIndex) -> bytes:
        place = self._places[index]
        with open(self._path / place.relative_path, "rb") as shard:
            shard.seek(place.offset)
            return shard.read(place.length)

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        """Each rank reads by itself. In torch 2.6, `dcp.load` cannot be told to do without collectives."""
        planner, storage_reader = DefaultLoadPlanner(flatten_state_dict=False), FileSystemReader(self._path)
        metadata = storage_reader.read_metadata()
        planner.set_up_planner(targets, metadata, True)
        storage_reader.set_up_storage_reader(metadata, True)
        storage_reader.read_data(planner.create_local_plan(), planner).wait()


class Memory:
    """A snapshot of this same world. Each rank reads its own slot, and sends others what it saved for them."""

    def __init__(self, slot: Slot, header: Header, peers: Peers) -> None:
        self._slot, self._peers = slot, peers
        metadata: Any = pickle.loads(slot.metadata(header)) if peers.rank == 0 else Metadata({})
        self._places, self._saved = metadata.storage_data, metadata.state_dict_metadata

    def outline(self) -> dict[str, Any]:
        place = self._peers.ask_first(outline_key(self._peers.rank), self._find)
        return dict(unpickled(os.pread(self._slot.fd, place.length, HEADER_BYTES + place.offset)))

    def _find(self, keys: list[str]) -> list[Any]:
        return [self._places[MetadataIndex(key)] for key in keys]

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        peers, memory = self._peers, mmap.mmap(self._slot.fd, 0)
        wanted = [chunk for chunk in chunks_of(targets) if chunk.size_bytes]
        for chunk, owner, offset, takers in peers.ask_first(wanted, self._moves):
            if owner == peers.rank:
                numbers = view(memory, chunk.numbers_at(offset), chunk.dtype, chunk.shape)
            else:
                numbers = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu")
            if takers:
                peers.hand_over(numbers.view(-1).view(torch.uint8), owner, takers)
            if chunk.key in targets:
                local(targets[chunk.key]).copy_(numbers)

    def _moves(self, wanted: list[list[Chunk]]) -> list[list[Move]]:
        """For each rank, in one order for all."""
        needers: dict[Chunk, list[int]] = defaultdict(list)
        for rank, chunks in enumerate(wanted):
            for chunk in chunks:
                needers[chunk].append(rank)
        owners = {shard_name(rank): rank for rank in range(len(wanted))}
        moves: list[list[Move]] = [[] for _ in wanted]
        for chunk, ranks in needers.items():
            place = self._places.get(chunk.index)
            if place is None or self._saved[chunk.key].properties.dtype != chunk.dtype or not self._has(chunk):
                raise UsageError(f"{chunk.key} is not sharded or typed as it is in the snapshot")
            owner = owners[place.relative_path]
            takers = [rank for rank in ranks if rank != owner]
            for rank in (owner, *takers):
                moves[rank].append((chunk, owner, place.offset, takers))
        return moves

    def _has(self, chunk: Chunk) -> bool:
        return any(
            (saved.offsets, saved.sizes) == (chunk.offsets, chunk.shape) for saved in self._saved[chunk.key].chunks
        )
