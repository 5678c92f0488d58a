"""Noticing a change in any row of a long list of samples, as when a callback relabels a few.

Going through each row would take too long, so the list is read by columns, each with one call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import torch

from ftrun.worker.saving.dataset_numbers import is_array, is_watched_object
from ftrun.worker.saving.fingerprint import Checksum, fingerprint

_MOST_COLUMNS = 32  # a row with more items is one sample's tokens
_REREAD_BYTES = 8 << 20  # of a column whose cells may change without a sign
_LOST = b"edited in place"


class Column:
    """One field of all rows. It takes their fingerprint only when a cell has been replaced, or shows an edit."""

    def __init__(self, get: Callable[[Any], Any], rows: Sequence[Any], checksum: Checksum) -> None:
        self._get, self._checksum = get, checksum
        self._cells = list(map(get, rows))
        self._versions = _versions_of(self._cells)
        cell = self._cells[0]
        hides_edits = isinstance(cell, list | dict) or (is_array(cell) and not self._versions)
        # The fingerprint that it began with. For most columns, that is put off until the first change.
        self._first = fingerprint(self._cells, checksum, _REREAD_BYTES) if hides_edits else None
        self._is_reread, self._change = self._first is not None, b""

    def change(self, rows: Sequence[Any]) -> bytes:
        """Empty while the column holds what it began with, and otherwise the fingerprint of what it holds."""
        try:
            cells = list(map(self._get, rows))
        except (LookupError, AttributeError, TypeError):
            return b"gone"
        is_edited = _versions_of(self._cells) != self._versions
        is_replaced = len(cells) != len(self._cells) or not all(map(operator.is_, cells, self._cells))
        if is_edited or is_replaced or self._is_reread:
            self._first = self._first or (_LOST if is_edited else self._fingerprint(self._cells))
            self._change = b"" if (now := self._fingerprint(cells)) == self._first else now
            self._cells, self._versions = cells, _versions_of(cells)
        return self._change

    def of_numbers(self) -> bytes | None:
        """Its fingerprint, if it holds numbers and is not too large. Texts may differ between processes."""
        has_numbers = isinstance(self._cells[0], Number | list) or is_array(self._cells[0])
        return fingerprint(self._cells, self._checksum, _REREAD_BYTES) if has_numbers else None

    def _fingerprint(self, cells: list[Any]) -> bytes:
        return fingerprint(cells, self._checksum, math.inf) or b"not plain"


def columns_of(rows: Sequence[Any], checksum: Checksum) -> list[Column]:
    """By the fields of the first row. One that is None there is taken for a cache."""
    row = rows[0]
    getters: list[Callable[[Any], Any]] = [lambda row: row]
    if isinstance(row, dict):
        # Indexing a subclass may run its code, and a defaultdict would gain each key that it lacks.
        getter: Callable[[Any], Any] = operator.itemgetter if type(row) is dict else _plain_getter
        getters = [getter(key) for key, cell in dict.items(row) if cell is not None]
    elif isinstance(row, tuple) and len(row) <= _MOST_COLUMNS:
        getters = [operator.itemgetter(place) for place, cell in enumerate(row) if cell is not None]
    elif is_watched_object(row) and hasattr(row, "__dict__") and not isinstance(row, torch.utils.data.Dataset):
        getters = [operator.attrgetter(name) for name, cell in vars(row).items() if cell is not None]
    columns = []
    for get in getters[:_MOST_COLUMNS]:
        with suppress(LookupError, AttributeError, TypeError):  # not all rows have that field
            columns.append(Column(get, rows, checksum))
    return columns


def _plain_getter(key: Any) -> Callable[[Any], Any]:
    return lambda row: dict.get(row, key)


def _versions_of(cells: list[Any]) -> list[int]:
    """A tensor counts its edits."""
    with suppress(AttributeError, RuntimeError, IndexError):  # they are not all such tensors
        if isinstance(cells[0], torch.Tensor):
            return list(map(operator.attrgetter("_version"), cells))
    return []
