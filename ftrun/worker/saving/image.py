"""A slot of the agent's memory, mapped into this rank, and the copying of tensors into it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress

import torch

from ftrun.node.memory import available_bytes
from ftrun.snapshots.slot import HEADER_BYTES, Slot
from ftrun.worker.saving.digests import has_plain_numbers, local

MEMORY_SHARE = 0.8  # of what is free; the rest is the training's to grow into
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable

Placed = Mapping[int, torch.Tensor]  # by their offsets in a slot
_Pair = tuple[torch.Tensor, torch.Tensor]  # a view of a slot, and the tensor to copy there


def view(memory: mmap.mmap, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """A tensor whose numbers lie in the slot at that offset. The shape must not be empty."""
    with torch.inference_mode(False):  # or it could be written to only in that mode
        return torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=HEADER_BYTES + offset).view(shape)


def as_buffer(numbers: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy. The tensor must outlive them."""
    return memoryview((ctypes.c_char * numbers.nbytes).from_address(numbers.data_ptr())).cast("B")


def has_room(images: Iterable[Image], size_bytes: int, local_ranks: int) -> bool:
    """Whether the node's free memory lets each of its ranks hold so much in each of its slots."""
    more_bytes = sum(max(0, size_bytes - image.size_bytes) for image in images)
    return not more_bytes or more_bytes * local_ranks <= MEMORY_SHARE * available_bytes()


class CopiedAhead:
    """What one call of `Image.copying_ahead` has copied. It goes by the views of the slot, which `resize` replaces."""

    def __init__(self) -> None:
        self._by_view: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}

    def add(self, target: torch.Tensor, tensor: torch.Tensor, version: int) -> None:
        self._by_view[target] = tensor, version

    def holds(self, target: torch.Tensor, tensor: torch.Tensor) -> bool:
        """Not if the tensor has changed since, as by a hook of the script's."""
        copied, version = self._by_view.get(target, (None, 0))
        return copied is tensor and version == local(tensor)._version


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
    def copying_ahead(self, tensors: Placed) -> Iterator[CopiedAhead]:
        """Copies those tensors that are like the last ones at their offsets, while the `with` block takes digests.

        That empties the slot. The block must not change the tensors. Hand what it yields to `copying`.
        """
        copied, on_cpu, on_gpus = CopiedAhead(), list[_Pair](), list[_Pair]()
        has_spare_core = torch.get_num_threads() == 1  # or else the digests take them all
        for offset, tensor in tensors.items():
            own = local(tensor)
            target = self._views.get((offset, own.dtype, own.shape))
            # Any other copy might fail, or need memory of its own while the digests do.
            is_plain = has_plain_numbers(own) and own.is_contiguous() and not own.is_inference()
            if target is not None and is_plain and (has_spare_core if own.is_cpu else own.is_cuda):
                copied.add(target, tensor, own._version)
                (on_cpu if own.is_cpu else on_gpus).append((target, own))
        if on_cpu or on_gpus:
            self.slot.forget()
        with _on_another_thread(on_cpu), self._copying_pairs(on_gpus):
            yield copied

    def copying(self, tensors: Placed, copied_ahead: CopiedAhead) -> AbstractContextManager[None]:
        """Copies each tensor to its offset. A GPU does so on a stream of its own, while the `with` block runs."""
        assert self._memory
        views, self._views, pairs = self._views, {}, []
        for offset, tensor in tensors.items():
            own = local(tensor)
            key = offset, own.dtype, own.shape
            target = self._views[key] = views[key] if key in views else view(self._memory, *key)
            if not copied_ahead.holds(target, tensor):
                pairs.append((target, own))
        return self._copying_pairs(pairs)

    @contextmanager
    def _copying_pairs(self, pairs: Iterable[_Pair]) -> Iterator[None]:
        on_gpus: dict[torch.device, list[_Pair]] = defaultdict(list)
        for target, tensor in pairs:
            if tensor.is_cuda and self._unpin:
                on_gpus[tensor.device].append((target, tensor))
            else:
                target.copy_(tensor)
        try:
            for gpu, own in on_gpus.items():
                with torch.cuda.device(gpu):  # or leaving the stream would touch the script's current GPU
                    _side_stream(gpu).wait_stream(torch.cuda.current_stream())
                    with torch.cuda.stream(_side_stream(gpu)):
                        for target, tensor in own:
                            target.copy_(tensor, non_blocking=True)
            yield
        finally:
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


@contextmanager
def _on_another_thread(pairs: list[_Pair]) -> Iterator[None]:
    """One call copies all, since after each call the thread would have to wait for the interpreter's lock."""
    if not pairs:
        yield
        return
    copy = functools.partial(torch._foreach_copy_, [target for target, _ in pairs], [it for _, it in pairs])
    with ThreadPoolExecutor(1) as pool:
        try:
            finish: Callable[[], object] = pool.submit(copy).result
        except RuntimeError:  # a script may save as Python exits, when no thread can be started
            finish = copy
        yield
        finish()


@functools.cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def _unpin(whole: torch.Tensor, gpu: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(whole.data_ptr())  # type: ignore[no-untyped-call]
