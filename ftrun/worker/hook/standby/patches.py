"""Noticing that somebody has changed a loaded library.

A later import may build on what was changed: it may subclass it, or put it into a table. A preloaded module has built
on the original instead, so it is no longer what a cold rank would get.
"""

from __future__ import annotations

import functools
import itertools
import opcode
import operator
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..imports import LISTED, namespace, package_of

_MISSING: Any = object()
_HOOK = package_of(__name__)
_STORES = re.compile(rb"(?s)[\x%02x\x%02x](?=(.))" % (opcode.opmap["STORE_GLOBAL"], opcode.opmap["STORE_ATTR"]))
_CAN_CHANGE = 1 << 9  # the flag of a class that is not built in
# These are the interpreter's own state, or what imports do to them is held back anyway.
_UNWATCHED = ("sys", "site", "warnings", "__main__", "__mp_main__", "sitecustomize", _HOOK)


class Patch(NamedTuple):
    """One attribute of a library that somebody has added or replaced."""

    module: str
    what: str  # in full, as in torch.nn.ReLU
    author: str | None  # the package that defined the new value, if that is a function or a class
    is_addition: bool


class _Watched(NamedTuple):
    """The attributes of a module or a class, or the entries of a table such as ACT2FN."""

    module: str
    title: str
    now: Mapping[Any, Any]
    before: dict[Any, Any]
    is_table: bool = False


_NOW, _BEFORE = operator.attrgetter("now"), operator.attrgetter("before")


class Patches:
    """Remembers what loaded modules held, so as to find out later what has been changed in them."""

    def __init__(self) -> None:
        self._by_module: dict[str, list[_Watched]] = {}
        self._modules: dict[str, _Watched] = {}
        self._watched: list[_Watched] = []

    def note(self, names: Iterable[str]) -> None:
        """Take these loaded modules, as they are now, for the originals."""
        for name in names:
            # Cython's modules keep their shared types in a module such as _cython_3_1_2, and each adds what it needs.
            if package_of(name) not in _UNWATCHED and not name.startswith("_cython_"):
                self._by_module[name] = parts = list(_parts(name, namespace(sys.modules.get(name))))
                self._modules[name] = parts[0]

    def watch(self, names: Iterable[str]) -> None:
        """From now on, since they are in `sys.modules` and anybody may change them."""
        self._watched += [part for name in names for part in self._by_module.pop(name, ())]

    def allow(self, module: str, name: str, value: object) -> None:
        if module in self._modules:
            self._modules[module].before[name] = value

    def find(self) -> list[Patch]:
        """Each change is found once. It takes 4 ms for torch, as a comparison of dicts goes by identity first."""
        try:
            differ = map(operator.ne, map(_NOW, self._watched), map(_BEFORE, self._watched))
            changed = list(itertools.compress(self._watched, differ))
        except Exception:  # a tensor that was replaced cannot be compared
            changed = self._watched
        return [patch for part in changed for patch in _patches_in(part)]


def _parts(name: str, attributes: dict[str, Any]) -> Iterator[_Watched]:
    yield _Watched(name, name, attributes, attributes.copy())
    for key, value in attributes.copy().items():
        if _is_class_of(name, value):
            yield _Watched(name, f"{name}.{key}", vars(value), dict(vars(value)))
        elif issubclass(type(value), dict) and key.isupper() and not key.startswith("_"):
            yield _Watched(name, f"{name}.{key}", value, dict(dict.items(value)), is_table=True)


def _patches_in(part: _Watched) -> Iterator[Patch]:
    now = dict(dict.items(part.now)) if part.is_table else dict(part.now)  # type: ignore[arg-type]
    keys = [key for key, new in now.items() if part.before.get(key, _MISSING) is not new]
    for key in (*keys, *part.before.keys() - now.keys()):
        old, new = part.before.get(key, _MISSING), now.get(key, _MISSING)
        if not _is_ordinary(part, str(key), old, new):
            yield Patch(part.module, f"{part.title}.{key}", _author_of(new), old is _MISSING)
    part.before.clear()
    part.before.update(now)


def _is_ordinary(part: _Watched, name: str, old: Any, new: Any) -> bool:
    """Whether the library has changed this itself, in the course of being used."""
    author, package = _author_of(new), package_of(part.module)
    if name in ("__module__", "__doc__"):
        return True
    if old is _MISSING and author in LISTED:  # as transformers adds methods to torch.nn.Module when it needs them
        return True
    if author not in (None, package):  # code from elsewhere. Only our own is harmless
        return author in (_HOOK, "ftrun")
    if part.is_table:  # a cache, or a registry to which the library has added
        return old is _MISSING or not callable(new)
    if type(old) is ModuleType and getattr(namespace(new).get("__spec__"), "name", "") == f"{part.module}.{name}":
        return True  # an import has bound a submodule in place of its alias, as with torch.onnx.symbolic_helper
    if type(new) is ModuleType and _is_in_package(new, part.module):
        return True  # a submodule that was imported under another name, as an old pkg_resources does
    if old is _MISSING:
        is_bookkeeping = author is None and name.startswith("__")  # such as __warningregistry__
        is_submodule = new is sys.modules.get(f"{part.module}.{name}")
        is_lazy_module = "__getattr__" in part.now or type(sys.modules.get(part.module)) is not ModuleType
        if is_bookkeeping or is_submodule or (is_lazy_module and part.title == part.module):
            return True
    if type(old) is type(new) is tuple and not old and {_author_of(type(item)) for item in new} == {package}:
        return True  # a placeholder that compiled code has filled, as with torch's generators when the GPU starts
    wraps_the_old = author is not None and namespace(new).get("__wrapped__", None) is old  # as torch does to `step`
    return wraps_the_old or name in _assigned_in(part.module)


def _is_in_package(module: ModuleType, package: str) -> bool:
    folders = namespace(sys.modules.get(package)).get("__path__") or ()
    path = str(namespace(module).get("__file__")).removesuffix("/__init__.py")
    return path.rpartition("/")[0] in folders


def _author_of(value: Any) -> str | None:
    """The package that defined a function or a class. None for data."""
    kind = type(value)
    if kind is functools.partial and type(value.func) is MethodType:
        return _author_of(value.func.__func__)
    if kind in (staticmethod, classmethod, functools.partial, property):
        return _author_of(value.fget if kind is property else getattr(value, "func", None) or value.__func__)
    if package_of(str(kind.__module__)) == _HOOK:
        return _HOOK
    if kind is FunctionType:  # its `__module__` may have been copied from what it wraps
        return package_of(value.__globals__.get("__name__", ""))
    is_code = issubclass(kind, type) or (kind is BuiltinFunctionType and value.__module__)
    return package_of(str(value.__module__)) if is_code else None


@functools.cache
def _assigned_in(module: str) -> set[str]:
    """The globals and attributes that the module's functions assign to. Those are its own state."""
    attributes = namespace(sys.modules.get(module))
    values = list(attributes.values())
    values += [it for value in values if _is_class_of(module, value) for it in vars(value).values()]
    codes = [it.__code__ for value in values for it in _functions_in(value) if it.__globals__ is attributes]
    names: set[str] = set()
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
        for store in _STORES.finditer(code.co_code):
            if store.start() % 2 == 0:  # an operation, and not another's argument
                names.update(code.co_names[store[1][0] :: 256])
    return names


def _is_class_of(module: str, value: Any) -> bool:
    # Not `isinstance`, which would wake a lazy object.
    return (
        issubclass(type(value), type)
        and bool(value.__flags__ & _CAN_CHANGE)
        and vars(value).get("__module__") == module
    )


def _functions_in(value: Any) -> list[FunctionType]:
    if type(value) in (staticmethod, classmethod, property):
        return _functions_in(value.fset if type(value) is property else value.__func__)
    return [value, *_functions_in(vars(value).get("__wrapped__"))] if type(value) is FunctionType else []
