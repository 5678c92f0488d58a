"""Noticing which variables and arguments an import reads."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .step import Step


class _Arguments(list[str]):
    read = False

    def __getitem__(self, index: Any) -> Any:
        self.read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.read = True
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.read = True
        return super().__contains__(word)

    def __len__(self) -> int:
        self.read = True
        return super().__len__()


@contextmanager
def watching_arguments(step: Step) -> Iterator[None]:
    sys.argv = arguments = _Arguments(step.scene["argv"])
    holders = sys.getrefcount(arguments)
    yield
    step.reads_argv = arguments.read or sys.getrefcount(arguments) > holders or sys.argv is not arguments


class _Listed(str):
    """A value from a pass over all variables. tqdm makes one, and drops every value that is not its own unread."""

    on_use: Callable[[], object]

    def __int__(self) -> int:
        return int(str(self))

    def __float__(self) -> float:
        return float(str(self))


def _noting(method: Any) -> Callable[..., Any]:
    def noted(value: _Listed, *arguments: Any, **options: Any) -> Any:
        value.on_use()
        return method(value, *arguments, **options)

    return noted


for _name, _method in vars(str).items():
    if hasattr(_method, "__objclass__") and _name not in ("__getattribute__", "__sizeof__"):
        setattr(_Listed, _name, _noting(_method))


@contextmanager
def watching_variables(step: Step, env: dict[str, str], varying: Collection[str]) -> Iterator[None]:
    """One of `varying` that is only listed counts as read if its value is used or kept."""
    kind: Any = type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    listed: set[str] = set()
    lent: list[tuple[str, weakref.ref[_Listed]]] = []

    def note(name: str) -> None:
        step.reads[name] = env.get(name)

    def watched_get(environ: Any, key: Any) -> Any:
        if isinstance(key, str) and key in listed:
            listed.remove(key)
            value = _Listed(get(environ, key))
            value.on_use = lambda: note(key)
            lent.append((key, weakref.ref(value)))
            return value
        if isinstance(key, str | bytes):
            note(os.fsdecode(key))
        return get(environ, key)

    def watched_iterate(environ: Any) -> Any:
        step.reads_unseen = True
        listed.update(name for name in varying if name in env)
        return iterate(environ)

    kind.__getitem__, kind.__iter__ = watched_get, watched_iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, iterate
    if any(value() is not None for _, value in lent):
        gc.collect()
    for name, value in lent:
        if value() is not None:
            note(name)
