"""Finding the loops that train: those from which calls lead to both a `backward` and a `step`.

It goes by names alone, through the user's own files. To take a loop for one that trains does little harm, since only
an optimizer's real step leads to a snapshot.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

_SIGNS = frozenset({"backward", "step"})
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([^)]*|[^\n#]*)", re.MULTILINE)
_MAX_FILES = 400
_COMPILED = re.compile(r"compile|jit|script")  # in a decorator


class Finder:
    """`read` gives the text of one of the user's files, or None for any other path."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = functools.lru_cache(maxsize=None)(read)
        self._imports = functools.lru_cache(maxsize=None)(self._imports_of)
        self._functions = functools.lru_cache(maxsize=None)(self._functions_of)

    def may_train(self, path: str) -> bool:
        """A quick look, so that most files need not be parsed."""
        return any(b"backward(" in (self._read(it) or b"") for it in self._closure(path))

    def training_loops(self, tree: ast.Module, path: str) -> list[ast.stmt]:
        files = [it for it in self._closure(path) if self.may_train(it) or b"step(" in (self._read(it) or b"")]
        return [loop for loop in _loops_in(tree) if self._reached_from(loop, files) >= _SIGNS]

    def _reached_from(self, loop: ast.stmt, files: list[str]) -> set[str]:
        waiting = list(_calls_in(loop))
        reached = set(waiting)
        for name in waiting:
            for file in files if name not in _SIGNS or not reached >= _SIGNS else ():
                if f"def {name}(".encode() in (self._read(file) or b""):
                    waiting += (new := self._functions(file).get(name, set()) - reached)
                    reached |= new
        return reached

    def _functions_of(self, path: str) -> dict[str, set[str]]:
        """What each calls. Those of one name count as one."""
        calls: dict[str, set[str]] = {}
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(self._read(path) or b"")):
                if isinstance(node, ast.FunctionDef):
                    calls.setdefault(node.name, set()).update(_calls_in(node))
        return calls

    def _closure(self, path: str) -> list[str]:
        """That file, and those of the user's that it imports, directly or not."""
        files = [path]
        for file in files:
            files += [it for it in self._imports(file) if it not in files][: _MAX_FILES - len(files)]
        return files

    def _imports_of(self, path: str) -> list[str]:
        found = []
        for package, names in _IMPORT.findall(self._read(path) or b""):
            modules = [package + b"." + name for name in re.findall(rb"(?:^|[,(])\s*([\w.]+)", names)]
            for module in map(os.fsdecode, (package, *modules) if package else (it[1:] for it in modules)):
                found += [it for it in _places_of(module, os.fsdecode(package), path) if self._read(it) is not None]
        return list(dict.fromkeys(found))


def _places_of(module: str, package: str, importer: str) -> Iterator[str]:
    here, dots = os.path.dirname(importer), len(package) - len(package.lstrip("."))
    roots = (
        [os.path.join(here, *[".."] * (dots - 1))] if dots else [here, os.path.dirname(here), os.getcwd(), *sys.path]
    )
    for root in roots:
        stem = os.path.abspath(os.path.join(root, *module.split(".")))
        yield from (f"{stem}.py", f"{stem}/__init__.py")


def _calls_in(node: ast.AST) -> set[str]:
    called = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
    return {getattr(it, "attr", None) or getattr(it, "id", "") for it in called}


def _loops_in(node: ast.AST, is_in_class: bool = False) -> Iterator[ast.stmt]:
    """Not in a generator or a coroutine, which others drive, and not in a function that is to be compiled."""
    for inner in ast.iter_child_nodes(node):
        if isinstance(inner, ast.FunctionDef):
            is_compiled = any(_COMPILED.search(ast.dump(it)) for it in inner.decorator_list)
            yield from () if is_compiled or _yields(inner) else _loops_in(inner)
        elif isinstance(inner, (ast.stmt, ast.excepthandler)) or type(inner).__name__ == "match_case":
            if isinstance(inner, (ast.For, ast.While)) and not is_in_class:
                yield inner
            if not isinstance(inner, ast.AsyncFunctionDef):
                yield from _loops_in(inner, is_in_class or isinstance(inner, ast.ClassDef))


def _yields(node: ast.AST) -> bool:
    own = (inner for inner in ast.iter_child_nodes(node) if not isinstance(inner, (ast.FunctionDef, ast.Lambda)))
    return any(isinstance(inner, (ast.Yield, ast.YieldFrom)) or _yields(inner) for inner in own)
