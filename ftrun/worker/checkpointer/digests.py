"""Digests of tensors, by which two states are compared bit for bit. They are computed where the tensors are."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch.distributed.tensor import DTensor

_WORD_BYTES = 8


def checksums(tensors: Iterable[torch.Tensor], most_elements: int | None = None) -> list[int]:
    """The sum of each tensor's bytes, taken as whole numbers, which no order of adding changes.

    With `most_elements`, only about so many count, spread over the tensor. One without plain numbers gets 0.
    """
    sums: dict[torch.device, dict[int, torch.Tensor]] = {}
    found = []
    for place, tensor in enumerate(tensors):
        found.append(0)
        with suppress(RuntimeError, TypeError, ValueError):  # sparse, quantised, lazy, or a subclass without views
            numbers = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().reshape(-1)
            if numbers.numel() and not numbers.is_meta:
                numbers = numbers[:: numbers.numel() // most_elements | 1] if most_elements else numbers
                sums.setdefault(numbers.device, {})[place] = _sum_of(numbers.contiguous().view(torch.uint8))
    for on_device in sums.values():  # one wait for each GPU
        for place, total in zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True):
            found[place] = total
    return found


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _sum_of(data: torch.Tensor) -> torch.Tensor:
    data = data.clone() if data.storage_offset() % _WORD_BYTES else data
    whole = data.numel() - data.numel() % _WORD_BYTES
    total = data[:whole].view(torch.int64).sum()
    return total if whole == data.numel() else total + data[whole:].sum()
