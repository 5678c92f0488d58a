"""The data that a script has made for an inner loop, such as pseudo-labels or rollouts.

On the way back to a snapshot the script makes them again, but with the snapshot's weights. A digest tells whether they
have come out the same.
"""

from __future__ import annotations

import gc
import types
from typing import Any

import torch

from ftrun.worker.saving import digests, loaders, streams
from ftrun.worker.saving.loops.naming import ScriptState
from ftrun.worker.saving.objects import is_array, is_atom

_MOST_OBJECTS = 20_000


def digest_of(iterable: Any, state: ScriptState) -> int:
    """Of the numbers that it leads to. Those that the set-up has made are left out, since a snapshot restores them."""
    found, seen, tensors, numbers = [iterable], set(), [], []
    for value in found:
        if len(found) > _MOST_OBJECTS:
            break
        if is_atom(value) or id(value) in seen or state.heap.knows(value):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            tensors += [digests.local(value)] if digests.has_plain_numbers(value) else []
        elif is_array(value):
            numbers += [] if value.dtype.hasobject else [digests.batch_digest(value)]
        elif type(value) in (list, tuple) and all(type(it) in (int, float) for it in value):
            numbers.append(digests.digest(value))
        else:
            found += _inside(value, state)[: _MOST_OBJECTS // 4]
    return digests.digest((numbers, sorted(digests.read(dict(enumerate(tensors))).sums.values())))  # type: ignore[arg-type]


def _inside(value: Any, state: ScriptState) -> list[Any]:
    """Not what depends on how far the loop has come, such as the batch that is at hand."""
    if loaders.place_of(value):
        return [value._dataset, value._index_sampler]  # the loader itself may be gone
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if type(value) is types.GeneratorType:
        code, variables = value.gi_code, value.gi_frame.f_locals if value.gi_frame else {}
        return [variables.get(name) for name in (*code.co_varnames[: code.co_argcount], *code.co_freevars)]
    if streams.is_stream(value):
        near = gc.get_referents(value)
        if hasattr(value, "__length_hint__"):  # over a sequence
            return near
        near += [inner for it in near if type(it) is tuple for inner in it]
        return [it for it in near if hasattr(type(it), "__next__")]
    if isinstance(value, torch.utils.data.DataLoader):
        return [value.dataset, value.sampler]
    if isinstance(value, torch.utils.data.Dataset | torch.utils.data.Sampler):
        return list(vars(value).values())
    return [getattr(value, "__dict__", {}).get("iterable")]  # of a progress bar
