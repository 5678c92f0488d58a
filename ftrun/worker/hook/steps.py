"""Counting the script's training steps. A save is what the script writes between two of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

ticks = 0  # steps of the leading optimizer, or heartbeats for as long as no optimizer has stepped
optimizer_steps = 0
heartbeat_step: int | None = None
state_taken_at = 0  # the tick at which the optimizer's state was last asked for, as for a save in the background
after_next: Callable[[], None] | None = None

leader: Callable[[], Any] = type(None)  # a weak reference to the optimizer whose steps count
_since_the_leader: set[int] = set()
_is_in_a_graph = False


def note_optimizer_step(optimizer: Any, is_captured: bool) -> None:
    """A script may have several optimizers. One leads until another has stepped twice without it."""
    global leader, optimizer_steps, _is_in_a_graph
    _is_in_a_graph = is_captured
    if (current := leader()) is not optimizer:
        if current is not None and id(optimizer) not in _since_the_leader:
            _since_the_leader.add(id(optimizer))
            return
        leader = weakref.ref(optimizer)
    _since_the_leader.clear()
    optimizer_steps += 1
    _tick()


def changes_of(optimizer: Any) -> int:
    """How often its weights have been changed in place. That shows the steps of a compiled one, which calls no hook."""
    groups = getattr(optimizer, "param_groups", ())
    return sum(weight._version for group in groups for weight in group["params"] if weight.requires_grad)


def note_replay() -> None:
    """A CUDA graph that holds the optimizer's step makes it without any call that Python would see."""
    global optimizer_steps
    if _is_in_a_graph:
        optimizer_steps += 1
        _tick()


def note_heartbeat(step: int | None, is_step: bool) -> None:
    global heartbeat_step
    heartbeat_step = heartbeat_step if step is None else step
    if is_step and not optimizer_steps:
        _tick()


def note_state_taken() -> None:
    global state_taken_at
    state_taken_at = ticks


def overall_step() -> int | None:
    """Since the very start of the training, if this process can tell. Adam counts its own steps, across a resume."""
    if heartbeat_step is not None:
        return heartbeat_step
    with suppress(Exception):  # it may be any kind of optimizer
        step = int(next(iter(leader().state.values()))["step"])
        return step if step > optimizer_steps else None
    return None


def steps_before() -> int | None:
    """That were made before this process began, if it can tell."""
    step = overall_step()
    return None if step is None else step - ticks


def first_parameter() -> Any:
    with suppress(Exception):
        return leader().param_groups[0]["params"][0]
    return None


def _tick() -> None:
    global ticks, after_next
    ticks += 1
    if after_next:
        tell, after_next = after_next, None
        tell()
