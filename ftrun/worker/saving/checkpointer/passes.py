"""Keeping the random state right when a resumed script begins to loop over its DataLoader.

Each pass over a DataLoader draws a seed from torch's generator. A script that resumes in the middle of a pass begins
a new one, where the undisturbed run did not. That draw would shift every dropout mask after it, so it is taken back.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

# The passes under way, each with a description of its loader, and its length if the next pass will draw a seed.
_passes: weakref.WeakKeyDictionary[Any, tuple[str, int | None]] = weakref.WeakKeyDictionary()
_resuming: weakref.WeakSet[Passes] = weakref.WeakSet()  # from their restore() to the first pass or step


class Passes:
    """For one Checkpointer. `ended` describes the loaders whose pass ended at the last step; None without any pass."""

    def __init__(self) -> None:
        self.ended: list[str] | None = None
        _watch_loaders()

    def resume(self, ended: list[str] | None) -> None:
        self.ended = ended
        if ended is not None:
            _resuming.add(self)

    def note_step(self) -> None:
        _resuming.discard(self)
        now = list(_passes.items())
        self.ended = [name for it, (name, length) in now if it._num_yielded == length] if now else None


@functools.cache
def _watch_loaders() -> None:
    begin = _BaseDataLoaderIter.__init__

    @functools.wraps(begin)
    def begin_a_pass(iterator: Any, loader: Any) -> None:
        length = None
        with suppress(TypeError, NotImplementedError):
            length = None if loader.persistent_workers else len(loader)
        name = f"{length} of {loader.sampler if isinstance(loader.sampler, range) else type(loader.sampler).__name__}"
        is_extra = any(name not in (it.ended or ()) for it in _resuming)
        _resuming.clear()
        with torch.random.fork_rng(devices=[], enabled=is_extra):
            begin(iterator, loader)
        _passes[iterator] = name, length

    _BaseDataLoaderIter.__init__ = begin_a_pass  # type: ignore[assignment,method-assign]
