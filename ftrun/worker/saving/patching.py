"""Wrapping a method of one of the script's objects, so that the object can still be copied and pickled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any
from unittest.mock import patch

Method = Callable[..., Any]


def wrapped(holder: Any, name: str, around: Method) -> AbstractContextManager[Any]:
    """Meanwhile `holder.name(...)` calls `around(original, ...)`. The wrapper lives on the class where it can."""
    original = getattr(holder, name)
    if isinstance(holder, ModuleType) or name in vars(holder):
        return patch.object(holder, name, functools.partial(around, original))
    of_class = getattr(type(holder), name)

    @functools.wraps(of_class)
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options) if self is holder else of_class(self, *arguments, **options)

    return patch.object(type(holder), name, method)
