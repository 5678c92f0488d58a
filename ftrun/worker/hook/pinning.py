"""Running the user's code as the job first loaded it, where the files have been edited since."""

from __future__ import annotations

import importlib.machinery
import linecache
import os
import sys
from collections.abc import Mapping
from importlib.util import decode_source
from types import CodeType
from typing import Any


def pin(texts: Mapping[str, bytes]) -> None:
    """By absolute path. The code keeps its real file names, so `__file__` and what lies beside it are as before."""
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code

    def get_pinned_code(self: Any, name: str) -> Any:
        text = texts.get(os.path.abspath(self.path))
        return get_code(self, name) if text is None else self.source_to_code(text, self.path)

    loader.get_code = get_pinned_code
    for path, text in texts.items():
        # Triton and TorchScript compile what `inspect` finds here. With no time, an entry is never read again.
        linecache.cache[path] = len(text), None, decode_source(text).splitlines(keepends=True), path
    script = os.path.join(os.getcwd(), sys.argv[0])  # as Python itself makes it absolute
    if os.path.abspath(script) in texts:
        linecache.cache[script] = linecache.cache[os.path.abspath(script)]
        sys.path_importer_cache[script] = _Script(script, texts[os.path.abspath(script)])


class _Script:
    """Python opens a script by itself, unless its path has an importer, as a zip file's has. This is that importer."""

    def __init__(self, path: str, text: bytes) -> None:
        self._path, self._text = path, text

    def find_spec(self, name: str, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<ftrun>", "exec")

    def run(self, main: dict[str, Any]) -> None:
        """Undo what Python did for a zip file, and do what it does for a script."""
        del sys.path_importer_cache[self._path]
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(self._path))]
        loader = importlib.machinery.SourceFileLoader("__main__", self._path)
        main.update(__file__=self._path, __loader__=loader, __package__=None, __spec__=None)
        exec(compile(self._text, self._path, "exec", dont_inherit=True), main)
