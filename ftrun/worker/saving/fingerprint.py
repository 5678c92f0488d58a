"""A quick way to tell that some rows of plain data are as they were, so that they need not be looked through again."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ftrun.worker.saving.dataset_numbers import is_array

_MOST_BYTES = 2 << 20  # beyond that it is no longer quick


class _NotPlain(Exception):
    """The rows hold an object that may lead to other state, or they are too large."""


class _Hash:
    """A file that keeps only a hash of what is written to it."""

    def __init__(self) -> None:
        self.hash, self._room_bytes = hashlib.blake2b(), _MOST_BYTES

    def write(self, data: Any) -> None:
        self._room_bytes -= len(data)
        if self._room_bytes < 0:
            raise _NotPlain
        self.hash.update(data)


class _PlainPickler(pickle.Pickler):
    """`pickle` goes through Python's own containers much faster than a loop could."""

    def __init__(self, file: _Hash, checksum: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(file, protocol=5)
        self._checksum = checksum

    def reducer_override(self, value: Any) -> Any:
        """It is asked about all but Python's numbers, texts and containers. The pickle is never loaded."""
        if type(value) is torch.Tensor and not vars(value):
            return tuple, (*value.shape, self._checksum(value))
        if is_array(value) and not isinstance(value, torch.Tensor) and value.nbytes <= _MOST_BYTES:
            return tuple, (*value.shape, value.tobytes())
        if value is tuple:
            return NotImplemented
        raise _NotPlain


def fingerprint(rows: Any, checksum: Callable[[torch.Tensor], Any]) -> bytes | None:
    """None unless they hold only numbers, texts, tensors and arrays, in Python's own containers."""
    file = _Hash()
    try:
        _PlainPickler(file, checksum).dump(rows)
    except (_NotPlain, RuntimeError):  # as when a thread is filling a dict
        return None
    return file.hash.digest()
