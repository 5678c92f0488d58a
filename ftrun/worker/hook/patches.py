"""Finding where the user's code has put itself into a library. A standby's imports would not have seen that."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

# Looked up at each use, and so often replaced that it matters.
_HARMLESS = {
    "builtins.print",
    "sys.breakpointhook",
    "sys.displayhook",
    "sys.excepthook",
    "sys.unraisablehook",
    "threading.excepthook",
    "warnings.formatwarning",
    "warnings.showwarning",
}


class Patch(NamedTuple):
    module: str
    name: str
    author: str  # the user's module that defines the replacement
    line: int


def namespace(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def patches(modules: dict[str, Any], own: set[str]) -> Iterator[Patch]:
    authors = {id(namespace(modules[name])): name for name in own}
    for module, space in ((name, namespace(each)) for name, each in modules.items()):
        if id(space) not in authors and module.partition(".")[0] not in own:
            for name, value in space.copy().items():
                if type(value) is FunctionType:
                    if id(value.__globals__) in authors and f"{module}.{name}" not in _HARMLESS:
                        yield Patch(module, name, authors[id(value.__globals__)], value.__code__.co_firstlineno)
                elif type(value) is type and str(value.__module__) in own:
                    yield Patch(module, name, value.__module__, 0)
    for finder in sys.meta_path:
        if (author := getattr(finder, "__module__", None)) in own:
            yield Patch("sys", "meta_path", author, 0)
