"""Running other code for the user's files than Python would: as the job first loaded them, or with marked loops."""

from __future__ import annotations

import functools
import importlib.machinery
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from importlib.util import decode_source
from types import CodeType
from typing import Any

texts: dict[str, bytes] = {}  # by absolute path, of the files that have been edited since the job first loaded them
_compilers: list[Callable[[str], CodeType | None]] = []


def pin(first_texts: Mapping[str, bytes]) -> None:
    """Make Python run the user's edited files as the job first loaded them. `first_texts` has that source, by path.

    The code keeps its real file names, so `__file__` and what lies beside it are as before.
    """
    texts.update(first_texts)
    for path, text in texts.items():
        # Triton and TorchScript compile the source that `inspect` finds in this cache. The None stands for the file's
        # modification time, and keeps linecache from reading the edited file.
        linecache.cache[path] = len(text), None, decode_source(text).splitlines(keepends=True), path
    # Python may spell the script's path differently, as in "/home/me/./train.py".
    if os.path.abspath(sys.argv[0]) in texts:
        linecache.cache[_script()] = linecache.cache[os.path.abspath(sys.argv[0])]
    compile_with(_compile_first_text)


def _compile_first_text(path: str) -> CodeType | None:
    text = texts.get(os.path.abspath(path))
    return None if text is None else compile(text, path, "exec", dont_inherit=True)


def compile_with(compiler: Callable[[str], CodeType | None]) -> None:
    """It is asked before those that came earlier, and gives None for a file that it leaves alone."""
    _compilers.insert(0, compiler)
    _replace_loader()
    if os.path.isfile(_script()) or os.path.abspath(_script()) in texts:
        if code := compiler(_script()):
            sys.path_importer_cache[_script()] = _Script(_script(), code)


@functools.lru_cache(maxsize=None)  # noqa: UP033  (Python 3.8)
def _replace_loader() -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code

    def get_our_code(self: Any, name: str) -> Any:
        return next(filter(None, (compiler(self.path) for compiler in _compilers)), None) or get_code(self, name)

    loader.get_code = get_our_code


def _script() -> str:
    return os.path.join(os.getcwd(), sys.argv[0])  # as Python itself makes it absolute


class _Script:
    """Python opens a script by itself, unless its path has an importer, as a zip file's has. This is that importer."""

    def __init__(self, path: str, code: CodeType) -> None:
        self._path, self._code = path, code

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
        exec(self._code, main)
