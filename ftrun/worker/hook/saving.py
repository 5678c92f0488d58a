"""Where the probe meets the code that saves: the Checkpointer, or --autosave's adapter for a framework."""

from __future__ import annotations

import _thread
import functools
import importlib
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import audits, finite, libraries, torch_parts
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
command: list[str] = []  # without what --resume-arg has added
checkpoint_dir = first_folder = ""
first_variables: dict[str, str] = {}  # the environment, before the script has changed it
is_served = False  # an adapter has taken the training on, or has said why not
loaded_at = 0.0  # the time of the newest file that the script has loaded tensors from, and has not made itself
was_drawn_from_unseeded: bool | None = None  # torch's generator; None until the script seeds it
emptied: set[str] = set()  # the files and folders that the script has emptied or removed before its first step
listed_folders: set[str] = set()  # a script that has looked into a folder may be asking for the newest save there
status: Saving = {}
hold_s = 0.0  # the agent asks for a save, after which the ranks are to wait so long for their end
to_disk = False
ending_at: float | None = None  # since then, SIGTERM is not to be put off
on_pulse: Callable[[], None] | None = None
# In place of the one that torch draws, so that a script that seeds nothing makes the same data and splits at a restart.
_first_seed: int | None = None
_rehearse: Callable[[], None] | None = None
_wrapped: set[str] = set()
_main_thread = _thread.get_ident()


def start(agent: AgentSocket, is_the_rank: bool) -> None:
    global is_autosaving, is_supplied, _rehearse, checkpoint_dir, first_folder, _first_seed
    if steps := os.environ.pop(REHEARSAL_VARIABLE, ""):
        _rehearse = functools.partial(_begin_rehearsal, agent, int(steps))
    if told := os.environ.pop(AUTOSAVE_VARIABLE, ""):
        from . import marking

        is_autosaving, first_folder = True, os.getcwd()
        first_variables.update(os.environ)
        is_supplied, checkpoint_dir, command[:], job = json.loads(told)
        if is_the_rank:  # a wrapper may run several trials, which must differ
            _first_seed = zlib.crc32(job.encode()) << 31 | zlib.crc32(f"{os.environ.get('RANK')} {job}".encode()) >> 1
        marking.start(adapter)
        audits.listen(
            {
                libraries.LOAD_EVENT: _note_load,
                libraries.FIRST_STEP_EVENT: _say_if_not_served,
                libraries.WRITE_EVENT: _note_emptied,
                "open": lambda file, _mode, flags: _note_emptied(file) if flags & os.O_TRUNC else None,
                "os.remove": _note_emptied,
                "shutil.rmtree": _note_emptied,
            }
        )
    watch_frameworks()


def is_set_up_seeded() -> bool:
    """The script seeded torch before it drew any number, so it builds the same tensors at each start."""
    return was_drawn_from_unseeded is False


def _note_load(file: Any) -> None:
    global loaded_at
    if file is not None and os.path.abspath(file) not in emptied:
        loaded_at = max(loaded_at, os.path.getmtime(file))


def _note_emptied(path: Any, *_: object) -> None:
    if not (libraries.steps or isinstance(path, int)) and len(emptied) < _MAX_LISTED:
        emptied.add(os.path.abspath(os.fsdecode(path)))


def _say_if_not_served() -> None:
    if not is_served:
        _decline("ftrun has found no loop in the script's own files that calls both backward() and step()")


def _decline(why: str) -> None:
    global is_served
    is_served = True
    if os.environ.get("RANK") == "0":
        advice = "the Checkpointer can save any script"
        sys.stderr.write(f"ftrun: WARNING: --autosave does nothing here: {why}; {advice}\n")


def adapter(name: str) -> Any:
    """None, with a word on why, if this Python lacks ftrun."""
    try:
        return importlib.import_module(f"ftrun.worker.saving.{name}")
    except ImportError as error:
        if not is_served:
            _decline(f"{sys.executable} lacks ftrun ({error})")
    return None


def hear(question: Question) -> None:
    global hold_s, to_disk, ending_at
    if question.get("hold_s"):
        hold_s, to_disk = question["hold_s"], question.get("to_disk", False)
    if question.get("ending"):
        ending_at = time.monotonic()
    if on_pulse:
        on_pulse()


def is_finite() -> bool:
    finite.look_now()
    return finite.is_finite


def note_listing(folder: Any) -> None:
    if is_autosaving and not status.get("on_request") and len(listed_folders) < _MAX_LISTED:
        listed_folders.add(os.path.abspath(os.fsdecode(folder or ".")))


def framework() -> str:
    """The one in whose Trainer the script is, if --autosave can serve it."""
    return next((row[0] for module, row in _FRAMEWORKS.items() if _is_training_in(module) and _is_known(module)), "")


def _is_known(module: str) -> bool:
    return hasattr(namespace(sys.modules[module]).get("Trainer"), _FRAMEWORKS[module][3])


def _is_training_in(module: str) -> bool:
    frame = sys._current_frames().get(_main_thread) if module in sys.modules else None
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def watch_frameworks() -> None:
    """Called again and again while modules are imported."""
    if _rehearse or is_autosaving:  # torch has been imported by the time that the script makes either of these
        _wrap("torch.optim.optimizer", "Optimizer", "__init__", _before_training)
        _wrap("torch.utils.data.dataloader", "DataLoader", "__init__", _before_training)
    if not is_autosaving:
        return
    _wrap_seeding()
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


def _wrap_seeding() -> None:
    """Under both of its names, as soon as it has them."""
    if "seeding" in _wrapped or not (original := namespace(sys.modules.get("torch")).get("manual_seed")):
        return
    _wrapped.add("seeding")
    torch: Any = sys.modules["torch"]
    if _first_seed is not None:
        torch.default_generator.manual_seed(_first_seed)

    @functools.wraps(original)
    def manual_seed(seed: Any) -> Any:
        global was_drawn_from_unseeded
        if was_drawn_from_unseeded is None:
            untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
            was_drawn_from_unseeded = not torch.equal(untouched, torch.get_rng_state())
        return original(seed)

    torch.manual_seed = torch.random.manual_seed = manual_seed


def _before_training(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Wraps the constructors of Optimizer and DataLoader, by which time torch has been imported."""
    global _rehearse
    begin, _rehearse = _rehearse, None  # only the first call begins the rehearsal
    if begin:
        begin()
    if is_autosaving and "loaders" not in _wrapped:
        _wrapped.add("loaders")
        if (loaders := adapter("loaders")) and not torch_parts.lacks(torch_parts.SNAPSHOTS):
            loaders.watch()
    marking, loaders = sys.modules.get(f"{__package__}.marking"), sys.modules.get("ftrun.worker.saving.loaders")
    if marking and marking.has_loops and loaders:
        loaders.note_origin(arguments[0], marking.is_users)  # so that a restart can tell like loaders apart
    return original(*arguments, **options)


def _begin_rehearsal(agent: AgentSocket, steps: int) -> None:
    with suppress(ImportError):  # this Python lacks ftrun, so the rehearsal shows only whether the script resumes
        retrace = importlib.import_module("ftrun.worker.saving.retrace")
        retrace.rehearse(lambda packed: agent.tell({"type": "trained", "packed": packed}), steps)


def _train(module: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    name, adapters_name, _, _ = _FRAMEWORKS[module]
    if not _is_known(module):
        _decline(f"this version of {name} is too old")
    elif found := adapter(adapters_name):
        return found.train(original, *arguments, **options)
    return original(*arguments, **options)
