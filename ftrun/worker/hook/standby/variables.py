"""Noticing which variables each module reads and writes while it is imported."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..imports import package_of

# What compiled code reads cannot be seen. It is taken to read these, and whatever begins with its package's name.
_FOR_CPUS = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "DNNL_", "ONEDNN_", "NPY_", "ARROW_", "RAYON_", "MALLOC_"),
)
_FOR_TORCH = ("TORCH", "PYTORCH", "ATEN_", "C10", "CUDA", "CUBLAS", "CUDNN", "NCCL_", "GLOO_", "HIP_", "HSA_", "ROCR_")
_ONLY_FOR_RANKS = "TORCHELASTIC_"
_FOR_THE_HOOK = "_FTRUN_"  # which takes them out of the environment itself


class Variables:
    """The environment variables that early imports have used, so that a rank with other values can do without them."""

    def __init__(self) -> None:
        self.reads: dict[str, dict[str, str | None]] = defaultdict(dict)  # these two by module
        self.writes: dict[str, dict[str, str | None]] = defaultdict(dict)
        self._unseen: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {}  # the prefixes, and all variables then
        self._written: set[str] = set()
        self._compiled: set[str] = set()
        self._in_pass: set[str] = set()  # of the variables that a module is going through

    @contextmanager
    def watching(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        get, put, delete, iterate = kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__

        def watched_get(environ: Any, key: Any) -> Any:
            name = os.fsdecode(key)
            if name in self._in_pass:
                self._in_pass.remove(name)
            elif name not in self._written:
                self.reads[_importing()].setdefault(name, _snapshot().get(name))
            return get(environ, key)

        def watched_put(environ: Any, key: Any, value: Any) -> None:
            put(environ, key, value)
            self._note_write(os.fsdecode(key), os.fsdecode(value))

        def watched_delete(environ: Any, key: Any) -> None:
            delete(environ, key)
            self._note_write(os.fsdecode(key), None)

        def watched_iterate(environ: Any) -> Iterator[Any]:
            """tqdm, for one, goes through them all to find its own."""
            self._unseen.setdefault(module := _importing(), ((package_of(module).upper(),), _snapshot()))
            self._in_pass = set(_snapshot())
            return iterate(environ)  # type: ignore[no-any-return]

        kind.__getitem__, kind.__setitem__, kind.__delitem__ = watched_get, watched_put, watched_delete
        kind.__iter__ = watched_iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__ = get, put, delete, iterate

    def note_compiled(self, module: str) -> None:
        self._compiled.add(module)
        for_torch = _FOR_TORCH if "torch" in sys.modules else ()  # what is loaded before it knows nothing of it
        self._unseen[module] = (*_FOR_CPUS, *for_torch, package_of(module).upper()), _snapshot()

    def has_compiled(self, modules: Iterable[str]) -> bool:
        return not self._compiled.isdisjoint(modules)

    def first_foreign(self, then: Mapping[str, str | None], now: Mapping[str, str | None]) -> str | None:
        """A variable in which two sets of changes differ, other than those that the imports set themselves."""
        names = sorted(name for name in {*then, *now} - self._written if not name.startswith(_FOR_THE_HOOK))
        return next((name for name in names if then.get(name, "") != now.get(name, "")), None)

    def _note_write(self, name: str, value: str | None) -> None:
        self.writes[_importing()][name] = value
        self._written.add(name)

    def first_difference(self, module: str, now: dict[str, str]) -> str | None:
        """A variable that the module would find otherwise if it were imported now."""
        expected = dict(self.reads.get(module, {}))
        prefixes, then = self._unseen.get(module, ((), {}))
        for name in {*then, *now} - self._written if prefixes else ():
            if name.startswith(prefixes) and not name.startswith(_ONLY_FOR_RANKS):
                expected[name] = then.get(name)
        return next((name for name, value in expected.items() if now.get(name) != value), None)


def _snapshot() -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environ._data.items()}  # type: ignore[attr-defined]


def _importing() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))
