"""The names to which a script's own way of resuming gives other values, such as `start` in `start = saved["step"]`.

The loop may go by such a number without ever changing it. After a restart the script may have loaded a later save, so
a snapshot must bring the number back as well.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

_LOADING = re.compile(r"^load(_state|_file)?$|resum|restor|load_(checkpoint|ckpt|snapshot)")


def resumed_names(frame: FrameType | None) -> set[str]:
    """Of variables and attributes alike, in the user's files that are running."""
    lines: dict[str, list[int]] = {}
    while frame:
        lines.setdefault(frame.f_code.co_filename, []).append(frame.f_lineno)
        frame = frame.f_back
    names: set[str] = set()
    for path in filter(sys.modules["_ftrun_hook.marking"].is_users, lines):
        with suppress(SyntaxError, ValueError):
            names |= _names_in_file(ast.parse("".join(linecache.getlines(path))), lines[path])
    return names


def _names_in_file(tree: ast.Module, running: list[int]) -> set[str]:
    """Return the names that one file sets from a checkpoint. `running` has the file's lines that are on the stack.

    After `saved = torch.load(path)` and `start = saved["step"]`, these are `saved` and `start`.
    """
    assignments = [it for it in ast.walk(tree) if isinstance(it, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    branches = [it for it in ast.walk(tree) if isinstance(it, ast.If | ast.Try)]
    # A branch that is still running, such as `if __name__ == "__main__":`, is not the one that resumes.
    ended = [it for it in branches if not any(it.lineno <= line <= (it.end_lineno or 0) for line in running)]
    # Begin with the names that are set by an assignment or a finished branch in which something is loaded.
    names = {name for it in (*assignments, *ended) if _loads(it) for name in _names(it, ast.Store)}
    # Then go down the file, and add each name that is computed from one found so far.
    for it in sorted(assignments, key=lambda it: it.lineno):
        if not names.isdisjoint(_names(it, ast.Load)):
            names.update(_names(it, ast.Store))
    return names


def _loads(node: ast.AST) -> bool:
    called = (it.func for it in ast.walk(node) if isinstance(it, ast.Call))
    return any(_LOADING.search(getattr(it, "attr", None) or getattr(it, "id", "")) for it in called)


def _names(node: ast.AST, use: type[ast.expr_context]) -> Iterator[str]:
    for it in ast.walk(node):
        if isinstance(it, ast.Name | ast.Attribute) and isinstance(it.ctx, use):
            yield it.id if isinstance(it, ast.Name) else it.attr
