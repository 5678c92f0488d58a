"""What a marked loop calls: `enter`, and then `over` or `head`. The hook's `marking` shows how."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ftrun.snapshots.slot import Report
from ftrun.worker.saving import streams
from ftrun.worker.saving.digests import batch_digest
from ftrun.worker.saving.loops.naming import ScriptState
from ftrun.worker.saving.loops.training import Level, Training
from ftrun.worker.saving.meeting import do_all_come
from ftrun.worker.saving.retrace import is_capturing
from ftrun.worker.saving.saver import tell_agent
from ftrun.worker.saving.session import Session, decline

_MOST_TRAININGS = 32  # in one process; each has a process group of its own
_MEETING_S = 60.0


class _State:
    """What this process's marked loops share: the training that is under way, and the loops that it is in."""

    training: Training | None = None
    entered: list[_Loop] = []  # noqa: RUF012
    trainings, has_declined = 0, False


def enter(line: int, frame: FrameType | None = None) -> _Loop:
    return _Loop(frame or sys._getframe(1), line)


def over(iterable: Any) -> Any:
    loop = _State.entered[-1] if _is_main_thread() else None
    return loop.over(iterable) if loop and loop.level else iterable


def head() -> bool:
    if _is_main_thread() and (loop := _State.entered[-1]).level and _State.training:
        _State.training.head(loop.level)
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread() and bool(_State.entered)


class _Loop:
    """The `with` block around one marked loop. The outermost one opens the training, and closes it at its end."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame, self._line = frame, line
        self.level: Level | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if not _State.entered:
            _State.training = _begin(self._frame, self._line)
        _State.entered.append(self)
        if training := _State.training:
            self.level = training.enter(self._frame, self._line)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if not (_State.entered and _State.entered[-1] is self):
            return
        _State.entered.pop()
        if (training := _State.training) and self.level:
            training.leave(error)
            if not _State.entered:
                _State.training = None
                training.close(error)

    def over(self, iterable: Any) -> Iterator[Any]:
        level, training = self.level, _State.training
        assert level and training
        goal = level.goal
        iterable = goal.items if goal and goal.items is not None else iterable
        if type(iterable) is itertools.count and not training.state.heap.knows(iterable):
            iterable = itertools.count(*goal.counting) if goal and goal.counting else iterable
            with suppress(ValueError, SyntaxError):  # its numbers may be of any kind
                level.turn.counting = tuple(ast.literal_eval(f"[{repr(iterable)[len('count(') : -1]}]"))
        level.turn.items = iterable if type(iterable) is range else None
        level.iterable, level.iterator = iterable, iter(iterable)
        level.turn.keeps_items = streams.keeps_items(level.iterator)
        if goal:
            with training.session.rejecting():
                _jump(level, training)
        return _Turns(level, training)


class _Turns:
    """A `for` loop's items, with a visit to the loop's head before each."""

    def __init__(self, level: Level, training: Training) -> None:
        self._level, self._training = level, training

    def __iter__(self) -> _Turns:
        return self

    def __next__(self) -> Any:
        level = self._level
        self._training.head(level)
        item = next(level.iterator)
        level.last_item = batch_digest(item) if level.turn.stream is None else 0
        return item


def _jump(level: Level, training: Training) -> None:
    """Move a restarted loop's iterator to where it was at the snapshot, without running the loop's body.

    `goal.stream` is the iterator's saved position, if ftrun could see it. Otherwise only the count of turns is known,
    so this skips that many items, and raises LookupError if the last of them differs from the first run's.
    """
    goal, item = level.goal, None
    assert goal
    if goal.stream and training.state.heap.knows(level.iterator):  # it may have been advanced since the loop began
        training.state.advance(level.iterator, goal.stream, repeats_passes=True)
        return
    for _ in range(goal.count):
        item = next(level.iterator, None)
    if goal.stream:  # it has gone further if the loop's body also takes items from it
        training.state.advance(level.iterator, goal.stream, repeats_passes=True)
    elif goal.count and batch_digest(item) != goal.last_item:
        raise LookupError(f"{level} gets other items")


def _begin(frame: FrameType, line: int) -> Training | None:
    if Session.is_open or "ftrun.worker.saving.checkpointer" in sys.modules or _State.has_declined:
        return None
    _State.trainings, state = _State.trainings + 1, None
    why = f"the ranks do not all take the same steps in the loop at line {line}"
    if _State.trainings > _MOST_TRAININGS:
        why = f"the script has come to more than {_MOST_TRAININGS} trainings"
    elif not _uses_join(frame):
        try:
            state = ScriptState(frame)
        except Exception as error:  # a script may hold any kind of object, and must train all the same
            why = f"ftrun cannot look at the objects of the loop at line {line} ({error!r})"
    # Some loops are for one rank alone.
    if do_all_come(f"loop {_State.trainings} at line {line}", _MEETING_S, is_willing=bool(state)) and state:
        return Training.open(frame, state)
    _State.has_declined = True
    decline(why)
    return None


def _uses_join(frame: FrameType) -> bool:
    """DDP's way of letting ranks have different numbers of batches."""
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return re.search(r"\bJoin\(|join_uneven_inputs|^\s*with (?!open)[\w.]+\.join\(", source, re.MULTILINE) is not None


def _leave_it_to_the_graph(training: Training | None) -> None:
    """Its replays train without any call that Python sees. And a capture fails if a resume has skipped its warm-up."""
    why = "the optimizer's step is a part of a CUDA graph"
    training.session.give_up(why) if training else decline(why)
    tell_agent(int(os.environ["RANK"]), Report(gives_up=True, forbids_resuming=True))


def _note_step(*_: object) -> None:
    if torch.compiler.is_compiling():
        return
    training = _State.training
    if is_capturing() and not _State.has_declined:
        _State.has_declined = True
        _leave_it_to_the_graph(training)
    elif training and training.levels:
        training.note_step()


register_optimizer_step_post_hook(_note_step)
