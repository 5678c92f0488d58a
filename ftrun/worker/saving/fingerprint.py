"""A quick way to tell that some rows of plain data are as they were, so that they need not be looked through again."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from ftrun.worker.saving.dataset_numbers import is_array

_MOST_BYTES = 2 << 20  # beyond that it is no longer quick

Checksum = Callable[[torch.Tensor], Any]


class _NotPlain(Exception):
    """The rows hold an object that may lead to other state, or they are too large."""


class _Hash:
    """A file that keeps only a hash of what is written to it."""

    def __init__(self, most_bytes: float) -> None:
        self.hash, self._room_bytes = hashlib.blake2b(), most_bytes

    def write(self, data: Any) -> None:
        self._room_bytes -= len(data)
        if self._room_bytes < 0:
            raise _NotPlain
        self.hash.update(data)


class _PlainPickler(pickle.Pickler):
    """`pickle` goes through Python's own containers much faster than a loop could."""

    def __init__(self, file: _Hash, checksum: Checksum) -> None:
        super().__init__(file, protocol=5)
        self._checksum = checksum
        self.fast = True  # so that it makes no difference whether equal values are one object

    def reducer_override(self, value: Any) -> Any:
        """It is asked about all but Python's numbers, texts and containers. The pickle is never loaded."""
        if type(value) is torch.Tensor and not vars(value):
            return tuple, (*value.shape, self._checksum(value))
        if is_array(value) and not isinstance(value, torch.Tensor) and _is_small_and_plain(value):
            return tuple, (*value.shape, value.tobytes())
        if type(value).__module__ == "numpy" and isinstance(value, Number):
            return tuple, (value.item(),)  # type: ignore[attr-defined]
        if value is tuple:
            return NotImplemented
        raise _NotPlain


def _is_small_and_plain(array: Any) -> bool:
    return bool(array.nbytes <= _MOST_BYTES and not array.dtype.hasobject)


def fingerprint(rows: Any, checksum: Checksum, most_bytes: float = _MOST_BYTES) -> bytes | None:
    """None unless they hold only numbers, texts, tensors and arrays, in Python's own containers."""
    file = _Hash(most_bytes)
    try:
        _PlainPickler(file, checksum).dump(rows)
    except (_NotPlain, RuntimeError, ValueError):  # a thread is filling a dict, or a list holds itself
        return None
    return file.hash.digest()
