"""Copying a rank's state into its DCP shard, in memory or straight on disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ftrun.snapshots.slot import Slot
from ftrun.snapshots.staging import write_at
from ftrun.worker.saving.checkpointer.layout import ShardLayout
from ftrun.worker.saving.checkpointer.state import Flat
from ftrun.worker.saving.digests import local
from ftrun.worker.saving.image import CopiedAhead, Image, Placed, as_buffer


class Shard(Image):
    """A slot that holds a shard, byte for byte."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self._layout: ShardLayout | None = None

    def prepare(self, layout: ShardLayout, gpus: Sequence[torch.device]) -> None:
        self.slot.forget()
        if layout is self._layout and self.mapped_bytes:
            return
        self.resize(layout.size_bytes + len(layout.metadata), next(iter(gpus), None))
        for offset, data in (*layout.frames(), (layout.size_bytes, layout.metadata)):
            self.write(offset, data)
        self._layout = layout

    def places_for(self, flat: Flat) -> Placed:
        """Where its layout puts the tensors."""
        chunks = self._layout.chunks if self._layout else []
        offsets = {chunk.numbers_at(offset): chunk.key for chunk, offset in chunks if chunk.size_bytes}
        return {offset: flat.tensors[key] for offset, key in offsets.items() if key in flat.tensors}

    def fill(self, flat: Flat, objects: Mapping[str, bytes], copied_ahead: CopiedAhead) -> None:
        assert self._layout
        with self.copying(self.places_for(flat), copied_ahead):
            for key, data in objects.items():
                self.write(self._layout.rooms[key][0], data)


def write_directly(
    layout: ShardLayout, tensors: Mapping[str, torch.Tensor], objects: Mapping[str, bytes], fd: int
) -> None:
    """The same bytes, with memory for one tensor at a time."""
    for offset, data in (*layout.frames(), *((layout.rooms[key][0], data) for key, data in objects.items())):
        write_at(fd, data, offset)
    for chunk, offset in layout.chunks:
        if chunk.size_bytes:
            numbers = local(tensors[chunk.key]).cpu().resolve_conj().contiguous()
            write_at(fd, as_buffer(numbers), chunk.numbers_at(offset))
