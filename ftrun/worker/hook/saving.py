"""Where the probe meets the code that saves: the Checkpointer, or --autosave's adapter for a framework."""

from __future__ import annotations

import _thread
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .imports import namespace

if TYPE_CHECKING:
    from .messages import Question, Saving

AUTOSAVE_VARIABLE = "_FTRUN_AUTOSAVE"
_MAX_LISTED = 100_000
_FRAMEWORKS = {  # by the module of each one's Trainer: its name, its adapter, and the method that trains
    "transformers.trainer": ("Hugging Face Trainer", "trainer", "train"),
    "lightning.pytorch.trainer.trainer": ("Lightning", "lightning", "fit"),
    "pytorch_lightning.trainer.trainer": ("Lightning", "lightning", "fit"),
}

is_autosaving = False
is_supplied = False  # --resume-arg has named the checkpoint
listed_folders: set[str] = set()  # a script that has looked into a folder may be asking for the newest save there
status: Saving = {}
hold_s = 0.0  # the agent asks for a save, after which the ranks are to wait so long for their end
to_disk = False
ending_at: float | None = None  # since then, SIGTERM is not to be put off
on_pulse: Callable[[], None] | None = None
_wrapped: set[str] = set()
_main_thread = _thread.get_ident()


def start() -> None:
    global is_autosaving, is_supplied
    mode = os.environ.pop(AUTOSAVE_VARIABLE, "")
    is_autosaving, is_supplied = bool(mode), mode == "supplied"
    watch_frameworks()


def hear(question: Question) -> None:
    global hold_s, to_disk, ending_at
    if question.get("hold_s"):
        hold_s, to_disk = question["hold_s"], question.get("to_disk", False)
    if question.get("ending"):
        ending_at = time.monotonic()
    if on_pulse:
        on_pulse()


def note_listing(folder: Any) -> None:
    if is_autosaving and not status.get("on_request") and len(listed_folders) < _MAX_LISTED:
        listed_folders.add(os.path.abspath(os.fsdecode(folder or ".")))


def framework() -> str:
    """The one in whose Trainer the script is."""
    return next((name for module, (name, _, _) in _FRAMEWORKS.items() if _is_training_in(module)), "")


def _is_training_in(module: str) -> bool:
    frame = sys._current_frames().get(_main_thread) if module in sys.modules else None
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def watch_frameworks() -> None:
    """Called again and again while modules are imported."""
    if not is_autosaving:
        return
    for module, (_, adapter, method) in _FRAMEWORKS.items():
        _wrap(module, "Trainer", method, functools.partial(_train, adapter))
    # No import need follow that of Hugging Face's Trainer, but each one makes a CallbackHandler.
    _wrap("transformers.trainer_callback", "CallbackHandler", "__init__", _watch_again)


def _wrap(module: str, name: str, method: str, around: Callable[..., Any]) -> None:
    kind = None if module in _wrapped else namespace(sys.modules.get(module)).get(name)
    if original := getattr(kind, method, None) if kind else None:
        _wrapped.add(module)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return around(original, *arguments, **options)

        setattr(kind, method, wrapper)


def _watch_again(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    watch_frameworks()
    return original(*arguments, **options)


def _train(adapter: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    try:
        train = importlib.import_module(f"ftrun.worker.frameworks.{adapter}").train
    except ImportError as error:
        if os.environ.get("RANK") == "0":
            sys.stderr.write(f"ftrun: WARNING: --autosave does nothing, as {sys.executable} lacks ftrun ({error})\n")
    else:
        return train(original, *arguments, **options)
    return original(*arguments, **options)
