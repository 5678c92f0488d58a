"""A slot of the agent's memory, mapped into this rank, and the copying of tensors into it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch

from ftrun.node.memory import available_bytes
from ftrun.snapshots.slot import HEADER_BYTES, Slot

MEMORY_SHARE = 0.8  # of what is free; the rest is the training's to grow into
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


def view(memory: mmap.mmap, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """A tensor whose numbers lie in the slot at that offset. The shape must not be empty."""
    return torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=HEADER_BYTES + offset).view(shape)


def as_buffer(numbers: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy. The tensor must outlive them."""
    return memoryview((ctypes.c_char * numbers.nbytes).from_address(numbers.data_ptr())).cast("B")


def has_room(images: Iterable[Image], size_bytes: int, local_ranks: int) -> bool:
    """Whether the node's free memory lets each of its ranks hold so much in each of its slots."""
    more_bytes = sum(max(0, size_bytes - image.size_bytes) for image in images)
    return not more_bytes or more_bytes * local_ranks <= MEMORY_SHARE * available_bytes()


class Image:
    """One slot as this rank sees it: mapped into its memory, and pinned there if a GPU is to copy into it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._memory: mmap.mmap | None = None
        self._views: dict[tuple[int, torch.dtype, torch.Size], torch.Tensor] = {}
        self._unpin: weakref.finalize[..., Image] | None = None

    @property
    def size_bytes(self) -> int:
        return max(0, os.fstat(self.slot.fd).st_size - HEADER_BYTES)

    @property
    def mapped_bytes(self) -> int:
        return len(self._memory) - HEADER_BYTES if self._memory else 0

    def resize(self, size_bytes: int, gpu: torch.device | None) -> None:
        self.unmap()
        fd, size_bytes = self.slot.fd, HEADER_BYTES + size_bytes
        os.ftruncate(fd, size_bytes)
        os.posix_fallocate(fd, 0, size_bytes)  # an error now, rather than SIGBUS in the middle of a copy
        self._memory = mmap.mmap(fd, size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        if gpu is not None:
            self._pin(self._memory, gpu)

    def write(self, offset: int, data: bytes) -> None:
        assert self._memory
        self._memory[HEADER_BYTES + offset : HEADER_BYTES + offset + len(data)] = data

    @contextmanager
    def copying(self, tensors: Iterable[tuple[int, torch.Tensor]]) -> Iterator[None]:
        """Copies each tensor to its offset. A GPU does so on a stream of its own, while the `with` block runs."""
        assert self._memory
        on_gpus: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        views, self._views = self._views, {}
        for offset, tensor in tensors:
            key = offset, tensor.dtype, tensor.shape
            target = self._views[key] = views[key] if key in views else view(self._memory, *key)
            if not (tensor.is_cuda and self._unpin):
                target.copy_(tensor)
                continue
            on_gpus[tensor.device].append((target, tensor))
        for gpu, pairs in on_gpus.items():
            with torch.cuda.device(gpu):  # or leaving the stream would touch the script's current GPU
                _side_stream(gpu).wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(_side_stream(gpu)):
                    for target, tensor in pairs:
                        target.copy_(tensor, non_blocking=True)
        yield
        for gpu in on_gpus:
            _side_stream(gpu).synchronize()

    def release(self) -> None:
        self.unmap()
        os.ftruncate(self.slot.fd, 0)

    def unmap(self) -> None:
        if self._unpin:
            self._unpin()
        self._memory, self._views, self._unpin = None, {}, None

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


@functools.cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def _unpin(whole: torch.Tensor, gpu: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(whole.data_ptr())  # type: ignore[no-untyped-call]
