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

_SIGNS = ("backward", "step")
_LOOP = re.compile(rb"^[ \t]*(?:for|while)\b", re.MULTILINE)
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([^)]*|[^\n#]*)", re.MULTILINE)
_MAX_FILES = 400
_COMPILED = re.compile(r"compile|jit|script")  # in a decorator
_remembering = functools.lru_cache(maxsize=None)


class Finder:
    """Searches the user's source for training loops. `read` gives the text of a user's file, or None for any other.

    The user's files may be a whole framework. So it searches backwards from `backward` and `step`, parses only the
    files whose text mentions a name on the way, and does nothing twice.
    """

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = _remembering(read)
        self._imports, self._callers = _remembering(self._imports_of), _remembering(self._callers_of)
        self._functions, self._exists = _remembering(self._functions_of), _remembering(os.path.exists)
        self._names = _remembering(self._names_that_lead_to)

    def may_train(self, path: str) -> bool:
        """A quick look, so that most files need not be parsed."""
        text = self._read(path) or b""
        return bool(_LOOP.search(text)) and all(
            any(f"{name}(".encode() in text for name in self._names(sign, path)) for sign in _SIGNS
        )

    def training_loops(self, tree: ast.Module, path: str) -> list[ast.stmt]:
        return [it for it in _loops_in(tree) if all(_calls_in(it) & self._names(sign, path) for sign in _SIGNS)]

    def _names_that_lead_to(self, sign: str, path: str) -> set[str]:
        files, waiting, names = self._closure(path), [sign], {sign}
        for name in waiting:
            new = set().union(*(self._callers(name, file) for file in files)) - names
            waiting += new
            names |= new
        return names

    def _callers_of(self, name: str, path: str) -> set[str]:
        text = self._read(path) or b""
        if f"{name}(".encode() not in text and not (b"compile(" in text and f".{name}".encode() in text):
            return set()
        return {caller for caller, calls in self._functions(path).items() if name in calls}

    def _functions_of(self, path: str) -> dict[str, set[str]]:
        """What each calls. Those of one name count as one."""
        calls: dict[str, set[str]] = {}
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(self._read(path) or b"")):
                # Every class has an `__init__`, so by that name everything would lead everywhere.
                if isinstance(node, ast.FunctionDef) and not node.name.startswith("__init"):
                    calls.setdefault(node.name, set()).update(_calls_in(node))
                elif isinstance(node, ast.Assign) and "compile" in _calls_in(node.value):  # as `f = compile(o.step)`
                    names = filter(None, map(_last_name, ast.walk(node.value)))
                    calls.setdefault(_last_name(node.targets[0]) or "?", set()).update(names)
        return calls

    def _closure(self, path: str) -> list[str]:
        """That file, and the nearest of the user's that it imports, directly or not."""
        files, seen = [path], {path}
        for file in files:
            if len(files) < _MAX_FILES:
                files += [it for it in self._imports(file) if it not in seen]
                seen.update(self._imports(file))
        return files[:_MAX_FILES]

    def _imports_of(self, path: str) -> list[str]:
        found = []
        for package, names in _IMPORT.findall(self._read(path) or b""):
            modules = [os.fsdecode(package + b"." + it) for it in re.findall(rb"(?:^|[,(])\s*([\w.]+)", names)]
            for module in (os.fsdecode(package), *modules) if package else (it[1:] for it in modules):
                places = self._places_of(module, len(package) - len(package.lstrip(b".")), os.path.dirname(path))
                found += [it for it in places if self._read(it) is not None]
        return list(dict.fromkeys(found))

    def _places_of(self, module: str, dots: int, here: str) -> Iterator[str]:
        parts = [part for part in module.split(".") if part]
        roots = ["/".join([here, *[".."] * (dots - 1)])] if dots else [here, f"{here}/..", ".", *sys.path]
        for root in roots:
            if len(parts) < 2 or self._exists(f"{root or '.'}/{parts[0]}"):
                stem = os.path.abspath(os.path.join(root, *parts))
                yield from (f"{stem}.py", f"{stem}/__init__.py")


def _calls_in(node: ast.AST) -> set[str]:
    return {_last_name(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call)}


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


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
