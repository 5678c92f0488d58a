"""Iterators, which cannot be saved, but can be advanced until they stand where they stood.

An iterator's position is a digest of all that shows of it: how many items are left, which comes next, and the same for
the iterators inside it. A generator's variables do not count. They are saved, and set once it has the right position.
"""

from __future__ import annotations

import gc
import itertools
import operator
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ftrun.worker.saving import frames, loaders
from ftrun.worker.saving.digests import batch_digest
from ftrun.worker.saving.pickling import Unsavable

Note = tuple[Any, list[dict[str, Any]]]  # a position, and the variables of each generator that is involved
_WRAPPERS = (enumerate, zip, map, filter, itertools.islice, itertools.chain, itertools.zip_longest)
_SHOWING_PROGRESS = ("tqdm", "rich", "fastprogress")  # their generators' variables are about the screen
_COMPARED_ITEMS = 64


def is_stream(value: Any) -> bool:
    """An iterator that keeps its position to itself, unlike an object of the script's own with `__next__`."""
    kind = type(value)
    return bool(loaders.place_of(value)) or (hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"))


def note(stream: Any, can_save: Callable[[Any], bool]) -> Note:
    generators = (frames.variables(it.gi_frame) for it in _generators_in(stream))
    return position(stream), [{name: it for name, it in each.items() if can_save(it)} for each in generators]


def catch_up(stream: Any, wanted: Note, most_items: int) -> None:
    """Raises LookupError if it does not come to that position."""
    for left in range(most_items, -1, -1):
        if position(stream) == wanted[0]:
            break
        if not left or loaders.is_beyond_goal() or (next(stream, wanted) is wanted and position(stream) != wanted[0]):
            raise LookupError(f"a {getattr(stream, '__name__', type(stream).__name__)} does not give the same items")
    for generator, values in zip(_generators_in(stream), wanted[1], strict=True):
        frames.set_variables(generator.gi_frame, values)


def keeps_items(stream: Any) -> bool:
    return any(type(it) is itertools.cycle for it in _all_in(stream))


def position(stream: Any) -> list[Any]:
    return [_own_position(it) for it in _all_in(stream)]


def passes_in(position: list[Any]) -> list[tuple[str, int]]:
    """Over DataLoaders: each one's description and number."""
    return [it["pass"] for it in position if type(it) is dict]


def _all_in(stream: Any) -> Iterator[Any]:
    found = [stream]
    for each in found:
        yield each
        if type(each) in (*_WRAPPERS, itertools.cycle, types.GeneratorType):
            near = [*gc.get_referents(each), *gc.get_referents(getattr(each, "gi_frame", None))]
            near += [inner for it in near if type(it) is tuple for inner in it]
            for inner in near:
                if hasattr(type(inner), "__next__") and not any(inner is it for it in found):
                    found.append(inner)


def _generators_in(stream: Any) -> list[Any]:
    running: Iterator[Any] = (it for it in _all_in(stream) if type(it) is types.GeneratorType and it.gi_frame)
    return [it for it in running if not it.gi_frame.f_globals.get("__name__", "").startswith(_SHOWING_PROGRESS)]


def _own_position(stream: Any) -> Any:
    kind = type(stream)
    if place := loaders.place_of(stream):
        return {"pass": (place.loader, place.number), "count": place.count}
    if kind is types.GeneratorType:
        return stream.gi_frame and stream.gi_frame.f_lasti
    if kind in (itertools.count, itertools.repeat):
        return repr(stream) if kind is itertools.count else operator.length_hint(stream)
    if kind in _WRAPPERS:
        return _reduced(stream)[1][1] if kind is enumerate else kind.__name__
    if kind is itertools.cycle:
        return _position_in_cycle(stream)
    if hasattr(kind, "__length_hint__") and kind.__module__ == "builtins":
        _, (items, *_), *index = _reduced(stream)
        start = (index and index[0]) or 0
        rest = items[start : start + 2] if type(items) in (range, list, tuple) else ()
        return operator.length_hint(stream), batch_digest(list(rest))
    raise Unsavable(f"a {kind.__name__} whose position does not show")


def _position_in_cycle(stream: Any) -> Any:
    with suppress(TypeError, IndexError):  # from Python 3.14 it does not tell
        _, (source,), (kept, is_first_round) = _reduced(stream)
        some = kept[:: len(kept) // _COMPARED_ITEMS + 1]
        return len(kept), is_first_round, operator.length_hint(source), [batch_digest(it) for it in some]
    raise Unsavable("a cycle whose position does not show")


def _reduced(stream: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return stream.__reduce__()
