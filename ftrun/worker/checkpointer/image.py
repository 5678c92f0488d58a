"""Copying a rank's state into its shard, in memory or straight on disk."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch

from ftrun.snapshots.slot import HEADER_BYTES, Slot
from ftrun.snapshots.staging import write_at
from ftrun.worker.checkpointer.layout import Chunk, Layout, local
from ftrun.worker.checkpointer.state import Flat

_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


def view(memory: mmap.mmap, chunk: Chunk, offset: int) -> torch.Tensor:
    """The chunk's numbers in a slot. It must not be empty."""
    start = HEADER_BYTES + chunk.numbers_at(offset)
    return torch.frombuffer(memory, dtype=chunk.dtype, count=chunk.shape.numel(), offset=start).view(chunk.shape)


class Image:
    """A slot, mapped into this rank."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._layout: Layout | None = None
        self._views: dict[str, torch.Tensor] = {}
        self._unpin: weakref.finalize[..., Image] | None = None

    @property
    def size_bytes(self) -> int:
        return os.fstat(self.slot.fd).st_size

    def prepare(self, layout: Layout, gpus: Sequence[torch.device]) -> None:
        self.slot.forget()
        if layout is not self._layout:
            self._format(layout, gpus)

    def fill(self, layout: Layout, flat: Flat, objects: Mapping[str, bytes]) -> None:
        for key, numbers in self._views.items():
            numbers.copy_(local(flat.tensors[key]), non_blocking=self._unpin is not None)
        for gpu in flat.gpus if self._unpin else ():
            torch.cuda.current_stream(gpu).synchronize()
        for key, data in objects.items():
            write_at(self.slot.fd, data, HEADER_BYTES + layout.rooms[key][0])

    def release(self) -> None:
        self._unmap()
        os.ftruncate(self.slot.fd, 0)

    def _unmap(self) -> None:
        if self._unpin:
            self._unpin()
        self._layout, self._views, self._unpin = None, {}, None

    def _pin(self, memory: mmap.mmap, gpu: torch.device) -> None:
        """Copies to pinned memory need not be waited for one by one. Where the driver refuses, they are."""
        whole, runtime = torch.frombuffer(memory, dtype=torch.uint8), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(gpu):
            if int(runtime.cudaHostRegister(whole.data_ptr(), len(memory), _FOR_ALL_GPUS)) == 0:
                self._unpin = weakref.finalize(self, _unpin, whole, gpu, os.getpid())
                self._unpin.atexit = False
            else:
                with suppress(RuntimeError):  # the next kernel reports the error, and so clears it
                    torch.ones(1, device=gpu)

    def _format(self, layout: Layout, gpus: Sequence[torch.device]) -> None:
        fd, size_bytes = self.slot.fd, HEADER_BYTES + layout.size_bytes + len(layout.metadata)
        self._unmap()
        os.ftruncate(fd, size_bytes)
        os.posix_fallocate(fd, 0, size_bytes)  # an error now, rather than SIGBUS in the middle of a copy
        memory = mmap.mmap(fd, size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        for offset, data in (*layout.frames(), (layout.size_bytes, layout.metadata)):
            write_at(fd, data, HEADER_BYTES + offset)
        self._views = {chunk.key: view(memory, chunk, offset) for chunk, offset in layout.chunks if chunk.size_bytes}
        if gpus:
            self._pin(memory, gpus[0])
        self._layout = layout


def _unpin(whole: torch.Tensor, gpu: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(whole.data_ptr())  # type: ignore[no-untyped-call]


def write_directly(layout: Layout, tensors: Mapping[str, torch.Tensor], objects: Mapping[str, bytes], fd: int) -> None:
    """The same bytes, with memory for one tensor at a time."""
    for offset, data in (*layout.frames(), *((layout.rooms[key][0], data) for key, data in objects.items())):
        write_at(fd, data, offset)
    for chunk, offset in layout.chunks:
        if chunk.size_bytes:
            numbers = local(tensors[chunk.key]).cpu().resolve_conj().contiguous()
            raw = (ctypes.c_char * chunk.size_bytes).from_address(numbers.data_ptr())
            write_at(fd, memoryview(raw).cast("B"), chunk.numbers_at(offset))
