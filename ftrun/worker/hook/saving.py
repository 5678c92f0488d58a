"""Where the probe meets the code that saves: the Checkpointer, or --autosave's adapter for a framework."""

from __future__ import annotations

import _thread
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .imports import namespace

if TYPE_CHECKING:
    from .agent_socket import AgentSocket
    from .messages import Question, Saving

AUTOSAVE_VARIABLE, REHEARSAL_VARIABLE = "_FTRUN_AUTOSAVE", "_FTRUN_REHEARSE"
_MAX_LISTED = 100_000
# By the module of each one's Trainer: its name, its adapter, the method that trains, and one that the adapter needs.
_FRAMEWORKS = {
    "transformers.trainer": ("Hugging Face Trainer", "trainer", "train", "set_initial_training_values"),
    "lightning.pytorch.trainer.trainer": ("Lightning", "lightning", "fit", "init_module"),
    "pytorch_lightning.trainer.trainer": ("Lightning", "lightning", "fit", "init_module"),
}

is_autosaving = False
is_supplied = False  # --resume-arg has named the checkpoint
listed_folders: set[str] = set()  # a script that has looked into a folder may be asking for the newest save there
status: Saving = {}
hold_s = 0.0  # the agent asks for a save, after which the ranks are to wait so long for their end
to_disk = False
ending_at: float | None = None  # since then, SIGTERM is not to be put off
on_pulse: Callable[[], None] | None = None
_rehearse: Callable[[], None] | None = None
_wrapped: set[str] = set()
_main_thread = _thread.get_ident()


def start(agent: AgentSocket) -> None:
    global is_autosaving, is_supplied, _rehearse
    if steps := os.environ.pop(REHEARSAL_VARIABLE, ""):
        _rehearse = functools.partial(_begin_rehearsal, agent, int(steps))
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
    """The one in whose Trainer the script is, if --autosave can serve it."""
    return next((row[0] for module, row in _FRAMEWORKS.items() if _is_training_in(module) and _is_served(module)), "")


def _is_served(module: str) -> bool:
    return hasattr(namespace(sys.modules[module]).get("Trainer"), _FRAMEWORKS[module][3])


def _is_training_in(module: str) -> bool:
    frame = sys._current_frames().get(_main_thread) if module in sys.modules else None
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def watch_frameworks() -> None:
    """Called again and again while modules are imported."""
    if _rehearse:  # torch has been imported by the time that the script makes either of these
        _wrap("torch.optim.optimizer", "Optimizer", "__init__", _rehearsing)
        _wrap("torch.utils.data.dataloader", "DataLoader", "__init__", _rehearsing)
    if not is_autosaving:
        return
    for module, (_, _, method, _) in _FRAMEWORKS.items():
        _wrap(module, "Trainer", method, functools.partial(_train, module))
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


def _rehearsing(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    global _rehearse
    begin, _rehearse = _rehearse, None
    if begin:
        begin()
    return original(*arguments, **options)


def _begin_rehearsal(agent: AgentSocket, steps: int) -> None:
    with suppress(ImportError):  # this Python lacks ftrun, so the rehearsal shows only whether the script resumes
        retrace = importlib.import_module("ftrun.worker.saving.retrace")
        retrace.rehearse(lambda packed: agent.tell({"type": "trained", "packed": packed}), steps)


def _train(module: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    name, adapter, _, _ = _FRAMEWORKS[module]
    why = f"this version of {name} is too old"
    try:
        if _is_served(module):
            train = importlib.import_module(f"ftrun.worker.saving.{adapter}").train
            why = ""
    except ImportError as error:
        why = f"{sys.executable} lacks ftrun ({error})"
    if not why:
        return train(original, *arguments, **options)
    if os.environ.get("RANK") == "0":
        sys.stderr.write(f"ftrun: WARNING: --autosave does nothing here: {why}\n")
    return original(*arguments, **options)
