"""Under --autosave, compiling the user's files so that their training loops report to `ftrun.worker.saving.loops`.

    for batch in loader:        with _ftrun_loops_.enter():
        ...                         for batch in _ftrun_loops_.over(loader):
                                        ...

A `while` loop calls `head()` before its test instead. Each line keeps its number, and no file is changed or cached.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from . import pinning
from .finding import Finder
from .places import is_installed, is_pythons_or_ours

_NAME = "_ftrun_loops_"  # among the built-in names, so that the script's own names stay as they are


has_loops = False  # some were marked


def start(load_adapter: Callable[[str], Any]) -> None:
    setattr(builtins, _NAME, _Door(load_adapter))
    finder = Finder(_text_of)

    def compile_marked(path: str) -> CodeType | None:
        global has_loops
        text = _text_of(os.path.abspath(path))
        if text is None or not finder.may_train(os.path.abspath(path)):
            return None
        try:
            tree = ast.parse(text, path)
            loops = finder.training_loops(tree, os.path.abspath(path))
            has_loops |= bool(loops)
            return compile(_Marker(loops).visit(tree), path, "exec", dont_inherit=True) if loops else None
        except (SyntaxError, ValueError, RecursionError):  # Python says so itself, if the fault is the file's
            return None

    pinning.compile_with(compile_marked)


def is_users(path: str) -> bool:
    """An installed package counts if it is the one that was started, as by `-m`."""
    if is_installed(path):
        started = getattr(sys, "orig_argv", [""])[-len(sys.argv)].partition(".")[0]
        return started.isidentifier() and f"-packages/{started}/" in path
    return not (is_pythons_or_ours(path) or path.startswith(("<", *_library_folders())))


@functools.cache
def _library_folders() -> list[str]:
    """Those on PYTHONPATH that `pip install --target` has filled, unless the job starts in one."""
    folders = {os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    folders -= {os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))}
    return [f"{folder}/" for folder in folders if glob.glob(f"{glob.escape(folder)}/*.dist-info")]


def _text_of(path: str) -> bytes | None:
    if is_users(path) and (path in pinning.texts or os.path.isfile(path)):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return pinning.texts.get(path) or file.read()
        return pinning.texts.get(path)
    return None


class _Marker(ast.NodeTransformer):
    """Rewrites the given loops of a syntax tree, as the module's docstring shows."""

    def __init__(self, loops: list[ast.stmt]) -> None:
        self._loops = loops

    def visit(self, loop: ast.AST) -> Any:
        self.generic_visit(loop)
        if not (isinstance(loop, (ast.For, ast.While)) and any(loop is it for it in self._loops)):
            return loop
        head = loop.iter if isinstance(loop, ast.For) else loop.test
        if isinstance(loop, ast.For):
            loop.iter = _call("over", head, head)
        else:
            loop.test = ast.copy_location(ast.BoolOp(ast.And(), [_call("head", head), head]), head)
        enter = _call("enter", head, ast.copy_location(ast.Constant(loop.lineno), head))
        return ast.copy_location(ast.With([ast.withitem(enter)], [loop]), loop)


def _call(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(_NAME, ast.Load()), place)
    function = ast.copy_location(ast.Attribute(name, method, ast.Load()), place)
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


class _Door:
    """Stands in until the first loop is entered, by when the script has imported torch."""

    def __init__(self, load_adapter: Callable[[str], Any]) -> None:
        self._load_adapter = load_adapter

    def enter(self, line: int) -> Any:
        if "torch" in sys.modules and (adapter := self._load_adapter("loops.entering")):
            setattr(builtins, _NAME, adapter)
            return adapter.enter(line, sys._getframe(1))
        return contextlib.nullcontext()

    def over(self, iterable: Any) -> Any:
        return iterable

    def head(self) -> bool:
        return True
