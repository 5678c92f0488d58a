"""Digests by which two states are compared bit for bit. A tensor's is computed on the device that holds it."""

from __future__ import annotations

import ctypes
import functools
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch

ODD = "a sparse tensor or of a subclass"  # for a message
_COLUMNS = 251  # a prime, so that swapping two rows of a matrix moves numbers to other columns
_ROW_BYTES = 8 * _COLUMNS
_WIDE_ROWS, _FEW_ROWS = 8, 4
_CACHED_BYTES = 2200 * _ROW_BYTES  # a CPU reads so much a second time from its cache; a little over 4 MiB
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED_NUMBERS, _SAMPLED_PARTS = 32, 8


def local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of it, if DTensor or DeepSpeed has sharded it."""
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor)).detach()


def has_plain_numbers(tensor: torch.Tensor) -> bool:
    """Unlike one that is sparse, quantised, lazy, or of a subclass that keeps its numbers elsewhere."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def is_odd(tensor: torch.Tensor) -> bool:
    """It has numbers, but not such that a snapshot could copy them."""
    return not (torch.nn.parameter.is_lazy(tensor) or has_plain_numbers(local(tensor)))


def shared_numbers(value: Any) -> torch.Tensor | None:
    """The bytes of a `multiprocessing.Value` or `Array`, by which a script steers its DataLoader's workers."""
    raw = value.get_obj() if issubclass(type(value), SynchronizedBase) else value
    is_shared = issubclass(type(raw), ctypes._SimpleCData | ctypes.Array) and hasattr(raw, "_wrapper")
    return torch.frombuffer(raw, dtype=torch.uint8) if is_shared and ctypes.sizeof(raw) else None


@dataclass
class Reading:
    """What one pass over some named tensors has found."""

    sums: dict[str, int] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)


def read(tensors: Mapping[str, torch.Tensor], must_be_finite: Collection[str] = ()) -> Reading:
    """A checksum of each tensor, which must be plain. It waits once for each GPU."""
    by_device: dict[torch.device, list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        by_device[tensor.device].append(key)
    reading = Reading()
    for device, keys in by_device.items():
        own = {key: tensors[key] if _adds_up_right(device) else tensors[key].cpu() for key in keys}
        _read_on_one_device(own, must_be_finite, reading)
    return reading


def _read_on_one_device(tensors: Mapping[str, torch.Tensor], must_be_finite: Collection[str], reading: Reading) -> None:
    """A checksum is a weighted sum of a tensor's bytes, taken as rows of whole numbers. No order of adding changes it.

    Each call of torch's takes time, so all tensors are first folded to a few rows, and these are weighted together.
    """
    device = next(iter(tensors.values())).device
    pieces, owners = [_zeros(0, device)], list[str]()  # and the key of each row
    totals: list[tuple[str, torch.Tensor]] = []
    for key, tensor in tensors.items():
        for block in _blocks(tensor):
            if key in must_be_finite and block.dtype in _FLOATS:
                totals.append((key, block.sum()))
            folded = _folded(block.view(torch.uint8))
            # The rest of a tensor that had to be copied would keep all of that copy in memory.
            is_copy = block.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
            pieces += [torch.cat(folded)] if is_copy else folded
            owners += [key] * (sum(map(torch.numel, folded)) // _ROW_BYTES)
    rows = torch.cat(pieces).view(torch.int64).view(-1, _COLUMNS)
    reading.sums.update(dict.fromkeys(tensors, 0))
    for key, total in zip(owners, rows.mul_(_weights(device)).sum(1).tolist(), strict=True):
        reading.sums[key] = (reading.sums[key] + total) % 2**64
    values = torch.stack([total for _, total in totals]).tolist() if totals else []
    # A sum of finite numbers may overflow, so it only says where to look.
    suspects = {key for (key, _), value in zip(totals, values, strict=True) if not math.isfinite(value)}
    reading.not_finite.update(key for key in suspects if not all(map(math.isfinite, tensors[key].aminmax())))


@functools.cache
def _adds_up_right(device: torch.device) -> bool:
    """Not every accelerator has the 64-bit arithmetic of a CPU. Its tensors are then read through copies."""
    sample, here, there = torch.arange(3 * _COLUMNS + 1, device="cpu") * 0x0123456789ABCDEF, Reading(), Reading()
    _read_on_one_device({"": sample}, (), here)
    with suppress(NotImplementedError):
        _read_on_one_device({"": sample.to(device)}, (), there)
    return here == there


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if not tensor.numel():
        return ()
    is_as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.storage_offset() * tensor.itemsize % 8)
    numbers = (tensor if is_as_stored else tensor.clone(memory_format=torch.contiguous_format)).flatten()
    numbers = numbers if numbers.stride() == (1,) else numbers.as_strided((1,), (1,))  # one number may have any stride
    is_large = numbers.is_cpu and numbers.nbytes > _CACHED_BYTES
    return tuple(numbers.split_with_sizes(_block_sizes(numbers))) if is_large else (numbers,)


def _block_sizes(numbers: torch.Tensor) -> list[int]:
    size = _CACHED_BYTES // numbers.itemsize
    count, rest = divmod(numbers.numel(), size)
    return [size] * count + [rest] * bool(rest)


def _folded(data: torch.Tensor) -> list[torch.Tensor]:
    """Bytes that fill a few whole rows, whose columns have the same sums as those of the data."""
    pieces, size_bytes = [], data.numel()
    # A CPU adds up wide rows twice as fast as narrow ones.
    for rows in (_WIDE_ROWS, 1) if data.is_cpu else (1,):
        if size_bytes > _FEW_ROWS * rows * _ROW_BYTES:
            rest = size_bytes % (rows * _ROW_BYTES)
            whole, data = data.split_with_sizes([size_bytes - rest, rest])
            sums, size_bytes = whole.view(torch.int64).view(-1, rows * _COLUMNS).sum(0), rest
            pieces.append((sums.view(rows, _COLUMNS).sum(0) if rows > 1 else sums).view(torch.uint8))
    return [*pieces, data, _zeros(-size_bytes % _ROW_BYTES, data.device)]


@functools.cache
def _zeros(size_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(size_bytes, dtype=torch.uint8, device=device)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """They are odd, so that no single changed bit is multiplied away."""
    return ((torch.arange(1, _COLUMNS + 1, device="cpu") * 0x2545F4914F6CDD1D) ** 3 | 1).to(device)


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """About so many of its numbers, from all over it."""
    return tensor.reshape(-1)[:: tensor.numel() // count | 1][:count]


def batch_digest(batch: Any) -> int:
    """Of a few numbers from each of a batch's first parts. It never waits for a GPU."""
    total = 0
    for part in islice(_parts(batch, depth=4), _SAMPLED_PARTS):
        total = zlib.crc32(part, total)
    return total


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # complex, sparse or nested
            yield array("d", spread(value.detach(), _SAMPLED_NUMBERS).tolist() if value.is_cpu else ()).tobytes()
    elif isinstance(value, str | int | float):
        yield repr(value).encode()
    elif type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        yield value.flat[:: value.size // _SAMPLED_NUMBERS | 1].tobytes()
    elif isinstance(value, Mapping | list | tuple) and depth:
        # The order of a mapping may be that of a set, which differs between processes.
        for inner in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            yield from _parts(inner, depth - 1)
