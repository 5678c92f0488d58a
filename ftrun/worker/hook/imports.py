"""Noting which of the listed libraries this rank imports, so that a standby can do the same ahead of time."""

from __future__ import annotations

import binascii
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .messages import Recipe

EXTRA_VARIABLE = "_FTRUN_STANDBY_IMPORT"
# The suite tests that importing these in the middle of training does no harm. They bring in whatever they need.
LISTED = ("torch", "numpy", "transformers", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_TRAINER = "transformers.trainer"
_MAX_ENTRIES, _MAX_PACKED_CHARS, _WORTH_MODULES = 1000, 100_000, 4


def package_of(name: str) -> str:
    return name.partition(".")[0]


def listed_packages() -> frozenset[str]:
    return frozenset([*LISTED, *map(package_of, os.environ.pop(EXTRA_VARIABLE, "").split())])


def namespace(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _is_being_imported(module: object) -> bool:
    return getattr(namespace(module).get("__spec__"), "_initializing", False) is True


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in sorted({*before, *after}) if before.get(name) != after.get(name)}


def unpack(packed: str) -> dict[str, Any]:
    return dict(json.loads(zlib.decompress(binascii.a2b_base64(packed))))


def _pack(content: dict[str, Any]) -> str:
    return binascii.b2a_base64(zlib.compress(json.dumps(content).encode())).decode()


class ImportRecorder:
    """A finder that finds nothing, and so is in no traceback.

    An entry is the import of a listed module by anything but a listed module: `torch`, and later `torch._dynamo`.
    """

    def __init__(self, listed: frozenset[str], on_import: Callable[[], None]) -> None:
        self._listed, self._on_import = listed, on_import
        self._entries: dict[str, dict[str, Any]] = {}  # each with what the script had arranged by then
        self._latest = ""  # of the entries
        self._sizes: dict[str, int] = {}  # in modules, of those that were not preloaded
        self._launch_env = dict(os.environ)
        self._has_context = False
        self.imported_at = time.time()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            self.imported_at = time.time()
            self._on_import()
            caller = sys._getframe(2)
            self._watch_for_context(caller)
            is_import = caller.f_code.co_name == "_find_and_load_unlocked"  # and not just a look
            # Trainer imports DeepSpeed wherever it is installed. An earlier import of it is not done ahead, since a
            # standby that had to leave it out would leave out torch too.
            is_wanted = package_of(name) in self._listed or (name == "deepspeed" and _TRAINER in sys.modules)
            if is_wanted and is_import and not self._is_inside_listed(caller):
                self.note(name)
                self._latest, self._sizes[name] = name, 1
            elif is_import and self._latest in self._sizes and _is_being_imported(sys.modules.get(self._latest)):
                self._sizes[self._latest] += 1
        except Exception:  # the script's import goes on, whatever it has done to the interpreter
            return

    def note(self, name: str) -> None:
        self._sizes.pop(name, None)
        if len(self._entries) < _MAX_ENTRIES:
            self._entries[name] = {
                "env": changes(self._launch_env, dict(os.environ)),
                "cpus": sorted(os.sched_getaffinity(0)),
            }

    def _watch_for_context(self, caller: FrameType) -> None:
        """So that no standby repeats an import that makes one, and takes GPU memory from the live job."""
        if not self._has_context and getattr(sys.modules.get("torch.cuda"), "_initialized", False):
            self._has_context = True  # for the imports below
            from .cuda import has_context

            self._has_context = has_context()
            if self._has_context and self._entries and self._is_inside_listed(caller):
                self._entries[next(reversed(self._entries))]["makes_context"] = True

    def _is_inside_listed(self, frame: FrameType | None) -> bool:
        while frame:
            if frame.f_code.co_name == "<module>" and package_of(frame.f_globals.get("__name__", "")) in self._listed:
                return True
            frame = frame.f_back
        return False

    def _is_worth_it(self, name: str) -> bool:
        """A small part of a library is imported sooner than a preloaded one is checked."""
        is_small_part = "." in name and self._sizes.get(name, _WORTH_MODULES) < _WORTH_MODULES
        return bool(sys.modules.get(name)) and not is_small_part

    def recipe(self) -> Recipe:
        # A module moves to the end when its import is complete. Those still under way will, the innermost first.
        modules = sys.modules.copy()
        under_way = [name for name, module in modules.items() if _is_being_imported(module)]
        order = [name for name in modules if name not in under_way] + under_way[::-1]
        entries = [[name, context] for name, context in self._entries.copy().items() if self._is_worth_it(name)]
        packed = _pack({"entries": entries, "order": order})
        if len(packed) > _MAX_PACKED_CHARS:
            packed = _pack({"entries": entries, "order": []})
        return {"type": "recipe", "entries": len(entries), "packed": packed}
