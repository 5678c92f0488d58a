"""Making visible what libraries do with no audit event: native writes and loads, steps, graphs, and running tests.

Each wrapper takes note and calls on, and one corrects an exit code. A library that has changed its form is left alone.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import finite, torch_parts
from . import steps as training
from .imports import namespace

WRITE_EVENT, LOAD_EVENT, FIRST_STEP_EVENT = "ftrun.write", "ftrun.load", "ftrun.first_step"
TESTS_EVENT, QUIT_EVENT = "ftrun.tests", "ftrun.quit"

around_torch_save: Callable[[Callable[[], Any], Any, Any], Any] = lambda save, _state, _file: save()  # noqa: E731
steps = 0  # of any optimizer, and heartbeats
began_at: float | None = None  # the time of the first
_has_wrapped_save = False
_has_hooks = False  # an optimizer has been seen to call them
_is_steady = False  # `_before_backward` has nothing to do: hooks are called, and no optimizer is new
# By optimizer, how often its weights have been changed. That is None until a backward pass follows its making.
_changes: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
_is_compiling: Callable[[], bool] = bool  # torch's own function, once torch has one
_due_tick = 0  # before which the leading optimizer's steps need only be counted, unless another one steps
replays = 0  # of CUDA graphs
_is_capturing = False
captures: list[tuple[float, float]] = []  # of those: when each began and ended


def _writes_first(arguments: tuple[Any, ...], _options: dict[str, Any], state: Any = None) -> None:
    if arguments and isinstance(arguments[0], (str, os.PathLike)):
        sys.audit(WRITE_EVENT, arguments[0], state)


def _writes_second(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """The native function gets only addresses. The tensors are an argument of its caller, `save_file`."""
    _writes_first(arguments[1:] or (options.get("filename"),), {}, sys._getframe(2).f_locals.get("tensors"))


def _opens(arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    callers = (sys._getframe(depth).f_code.co_name for depth in (2, 3))
    if arguments[1:] == ("rb",) and "_load_from_bytes" not in callers:  # that is a tensor from a peer
        sys.audit(LOAD_EVENT, getattr(arguments[0], "name", None) if hasattr(arguments[0], "read") else arguments[0])


def _loads(_arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    if not _is_compiling():  # which would warn that it cannot trace this
        sys.audit(LOAD_EVENT, None)


def _takes_state(_arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    """Another thread may write it, and must not wait for the GPU to tell whether it is finite."""
    training.note_state_taken()
    if not (_is_in_a_graph() or _is_for_a_snapshot()):
        finite.look_now()


def _is_for_a_snapshot() -> bool:
    """ftrun's own code looks at every number anyway."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("ftrun.worker.saving") for name in callers)


def _makes_optimizer(arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    global _is_steady
    if not _is_in_a_graph():
        with suppress(TypeError):  # it cannot be hashed
            _changes[arguments[0]], _is_steady = None, False


def _noting_losses(original: Callable[..., Any]) -> Callable[..., Any]:
    """Around `backward`. All is written out, since a call costs each step 2 µs, and one with stars three times that."""
    tensor_type, note_loss = sys.modules["torch"].Tensor, finite.losses.append

    @functools.wraps(original)
    def backward(
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: Any = False,
        grad_variables: Any = None,
        inputs: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if not (_is_compiling() or _is_capturing):
            if not _is_steady:
                _before_backward()
            if grad_tensors is None and type(tensors) is tensor_type:  # so it is a single number
                note_loss((training.ticks, tensors.data))  # which is quicker than detach()
        try:
            if rest or options:  # which newer versions of torch have
                usual = tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs
                return original(*usual, *rest, **options)
            return original(tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise

    return backward


def _before_backward() -> None:
    """Training begins for any new optimizer, so its set-up can no longer load or change the weights."""
    global _is_steady
    _look_for_compiled_steps()
    with suppress(Exception):  # it may be any kind of optimizer
        for optimizer in [optimizer for optimizer, before in _changes.items() if before is None]:
            finite.watch(optimizer)
            _changes[optimizer] = training.changes_of(optimizer)
    _is_steady = _has_hooks


def _look_for_compiled_steps() -> None:
    """A compiled optimizer calls no hook. Its step shows in its weights, at the next backward pass or save."""
    if _has_hooks:
        return
    with suppress(Exception):  # it may be any kind of optimizer
        for optimizer, before in list(_changes.items()):
            if before is not None and before != (now := training.changes_of(optimizer)):
                _changes[optimizer] = now
                _note_step(optimizer)


def _note_step(optimizer: object) -> None:
    global _due_tick
    count_step()
    training.note_optimizer_step(optimizer, _is_capturing)
    due_tick = 0 if _is_capturing else finite.after_step(optimizer)
    _due_tick = due_tick if optimizer is training.leader() else 0


def _replays(_arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    global replays
    replays += 1
    training.note_replay()


def _begins_capture(_arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    global _is_capturing, _due_tick
    _is_capturing, _due_tick = True, 0
    captures[:] = [*captures[-1000:], (time.time(), float("inf"))]


def _ends_capture(_arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    global _is_capturing
    _is_capturing = False
    captures[:] = [(began, min(ended, time.time())) for began, ended in captures]


def _stops_on_sigterm(arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    """Lightning would exit with 0, as if the training had finished. Only the class's attribute outlasts __init__."""
    type(arguments[0]).code = 128 + signal.SIGTERM


_TORCH_LOAD = (torch_parts.OPEN_FILE, _opens)
_pending: list[tuple[str, Callable[[tuple[Any, ...], dict[str, Any]], None] | None]] = [
    _TORCH_LOAD,
    (torch_parts.OPEN_ZIP, _writes_first),
    ("torch.nn.modules.module:Module.load_state_dict", _loads),
    ("torch.optim.optimizer:register_optimizer_step_post_hook", None),
    ("torch.optim.optimizer:Optimizer.state_dict", _takes_state),
    ("torch.autograd:backward", None),
    ("torch.optim.optimizer:Optimizer.add_param_group", _makes_optimizer),
    (
        "torch.amp.grad_scaler:GradScaler.scale",
        lambda *call: None if _is_in_a_graph() else finite.note_scaled_loss(*call),
    ),
    ("torch.cuda.graphs:CUDAGraph.capture_begin", _begins_capture),
    ("torch.cuda.graphs:CUDAGraph.capture_end", _ends_capture),
    ("torch.cuda.graphs:CUDAGraph.replay", _replays),
    ("lightning.pytorch.utilities.exceptions:SIGTERMException.__init__", _stops_on_sigterm),
    ("pytorch_lightning.utilities.exceptions:SIGTERMException.__init__", _stops_on_sigterm),
    ("_pytest.main:wrap_session", lambda *_: sys.audit(TESTS_EVENT)),
    ("unittest.suite:TestSuite.run", lambda *_: sys.audit(TESTS_EVENT)),
    ("bdb:Bdb.set_quit", lambda *_: sys.audit(QUIT_EVENT)),
    ("safetensors:serialize_file", _writes_second),
    ("safetensors:deserialize", _loads),
    ("safetensors:safe_open.get_tensor", _loads),
    ("safetensors:safe_open.get_tensors", _loads),
    ("safetensors:safe_open.get_slice", _loads),
    ("safetensors.torch:serialize_file", _writes_second),
    ("safetensors.torch:deserialize", _loads),
]


def count_step() -> None:
    global steps, began_at
    steps += 1
    if steps == 1:
        began_at = time.time()
        sys.audit(FIRST_STEP_EVENT)


def sees_loads() -> bool:
    return "torch" not in sys.modules or _TORCH_LOAD not in _pending


def watch_libraries() -> None:
    """Called again and again while modules are imported, since each must be there first."""
    global _is_compiling
    _is_compiling = namespace(sys.modules.get("torch.compiler")).get("is_dynamo_compiling", _is_compiling)
    _wrap_torch_save()
    for target in [target for target in _pending if target[0].partition(":")[0] in sys.modules]:
        (module, _, dotted), tell = target[0].partition(":"), target[1]
        holder, (owner, _, name) = sys.modules[module], dotted.rpartition(".")
        if (owner or name) not in namespace(holder):
            continue
        try:
            _pending.remove(target)
            holder = getattr(holder, owner) if owner else holder
            original = getattr(holder, name)
            if name == "backward":
                setattr(holder, name, _noting_losses(original))
            elif tell is None:
                original(_after_step)
                finite.catch_up = _look_for_compiled_steps
            elif not hasattr(original, "_tells_ftrun"):
                setattr(holder, name, _telling(original, tell))
        except (AttributeError, TypeError, ValueError):
            continue


def _wrap_torch_save() -> None:
    """Under both of its names, as soon as it has them."""
    global _has_wrapped_save
    if _has_wrapped_save or (original := namespace(sys.modules.get("torch")).get("save")) is None:
        return
    _has_wrapped_save = True

    @functools.wraps(original)
    def save(obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return around_torch_save(functools.partial(original, obj, f, *arguments, **options), obj, f)
        except BaseException as error:
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__package__") == __package__:
                error.__traceback__ = error.__traceback__.tb_next
            raise

    for module in ("torch", "torch.serialization"):
        namespace(sys.modules[module])["save"] = save


def _telling(original: Callable[..., Any], tell: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> Any:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:  # noqa: SIM105  (no frames of contextlib's: `tell` counts them)
            tell(arguments, options)
        except ValueError:  # fewer callers than it looked for
            pass
        try:
            return original(*arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise

    wrapper._tells_ftrun = True  # type: ignore[attr-defined]
    return wrapper


def _is_in_a_graph() -> bool:
    """Whatever ran now would become a part of it. The hooks of each step spell this out, as a call costs them 2 µs."""
    return _is_compiling() or _is_capturing


def _after_step(optimizer: object, _arguments: object, _options: object) -> None:
    global _has_hooks, steps
    if _is_compiling():  # or the count would become a part of the graph
        return
    if training.ticks + 1 < _due_tick and optimizer is training.leader() and not training.after_next:
        # This is all that `_note_step` would do, and its calls would take four times as long.
        steps, training.optimizer_steps, training.ticks = steps + 1, training.optimizer_steps + 1, training.ticks + 1
    else:
        _has_hooks = True
        _note_step(optimizer)
