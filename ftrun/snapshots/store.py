"""The slots of one node's ranks, and how the snapshots in them are written to disk."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ftrun.snapshots.autosaves import Autosaves
from ftrun.snapshots.packing import manifest_of
from ftrun.snapshots.slot import SLOTS_PER_RANK, Header, Occasion, Slot
from ftrun.snapshots.staging import Staging


class Part(list[tuple[Slot, Header]]):
    """What one node has of one snapshot, by rank."""

    @property
    def header(self) -> Header:
        return self[0][1]

    @property
    def size_bytes(self) -> int:
        return sum(header.size_bytes for _, header in self)


class SlotStore:
    """The slots that an agent holds, two for each rank. They are made when they are first asked for."""

    def __init__(self) -> None:
        self._slots: dict[int, list[Slot]] = {}

    def __iter__(self) -> Iterator[Slot]:
        return (slot for slots in self._slots.values() for slot in slots)

    def of(self, rank: int) -> list[Slot]:
        if rank not in self._slots:
            self._slots[rank] = [Slot() for _ in range(SLOTS_PER_RANK)]
        return self._slots[rank]

    def parts(self) -> list[Part]:
        """The snapshots in these slots, the newest first, whether all ranks have their share in them or not."""
        held = ((rank, slot, slot.header()) for rank, slots in sorted(self._slots.items()) for slot in slots)
        return merged([Part([(slot, header)]) for rank, slot, header in held if header and header.rank == rank])

    def keep_only(self, step: int | None) -> None:
        """Drop every snapshot but the one of this step. The new generation will train the later steps again."""
        if step is None:
            self.release()
        for slot in self:
            slot.mark_busy(False)
            if (header := slot.header()) and header.step != step:
                slot.forget()

    def release(self) -> None:
        for slot in self:
            slot.close()
        self._slots = {}


def borrow(part: Part) -> Part:
    """A copy of the part with descriptors of its own, for a thread that may outlast the slots.

    The descriptors are closed when the last reference to them goes.
    """
    borrowed = Part((Slot(os.dup(slot.fd)), header) for slot, header in part)
    for slot, _ in borrowed:
        weakref.finalize(slot, os.close, slot.fd)
    return borrowed


def merged(*lists: Sequence[Part]) -> list[Part]:
    """Join the parts that belong to the same snapshot. The newest comes first."""
    by_id: dict[str, Part] = {}
    for part in itertools.chain(*lists):
        by_id.setdefault(part.header.id, Part()).extend(part)
    return sorted(by_id.values(), key=lambda part: part.header.step, reverse=True)


def write_newest(parts: Sequence[Part], staging: Staging | None, occasion: Occasion) -> Path | None:
    """Write this node's part of its newest snapshot, and return the checkpoint if that has completed it.

    Another node may lack that snapshot, so unless it gets committed, the one before it is written too.
    """
    for part in parts:
        if staging and not part.header.is_autosave:
            is_there, path = _write_shards(part, staging, occasion)
        else:
            is_there, path = _write_autosave(part, occasion)
        if is_there:
            return path
    return None


def _write_autosave(part: Part, occasion: Occasion) -> tuple[bool, Path | None]:
    """Write a part of an autosave. Returns whether the save is now on disk, and its path if this call committed it."""
    autosaves = Autosaves(Path(manifest_of(*part[0]).run.folder))
    if autosaves.has_reached(*part[0]):
        return True, None
    try:
        path = autosaves.add(part, keeps_older=occasion == "failure")
    except OSError:
        if autosaves.has_reached(*part[0], or_later=True):  # another node has just committed, and cleared up
            return True, None
        raise
    return path is not None, path


def _write_shards(part: Part, staging: Staging, occasion: Occasion) -> tuple[bool, Path | None]:
    """The same as `_write_autosave`, for a Checkpointer's snapshot."""
    first = replace(part.header, occasion=occasion)
    if staging.has_reached(first):
        return True, None
    try:
        for slot, header in part:
            staging.add_slot(slot, replace(header, occasion=occasion))
    except FileNotFoundError:
        if staging.has_reached(first):  # our ranks had written their part, and another node has just committed
            return True, None
        raise
    path = staging.commit(first)
    return path is not None, path
