"""Saving on request. A request or a SIGTERM reaches each rank at its own moment, so none acts on it alone.

The ranks compare notes at steps that they have agreed on beforehand, and all save at the first at which any has heard.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from ftrun.worker import heartbeat
from ftrun.worker.saving.pace import steps_between
from ftrun.worker.saving.peers import Peers

_COST_SHARE = 0.005
_LONGEST_DELAY_S = 15.0  # of a SIGTERM that the agent knows nothing of, in a rank that comes to no step
_SIGNAL_FOLLOWS_S = 0.5


def hook() -> Any:
    """`ftrun.worker.hook.saving`, as the rank has loaded it; None outside ftrun."""
    return sys.modules.get("_ftrun_hook.saving")


def add_time(kind: Literal["saving_s", "loading_s", "skipping_s"], seconds: float) -> None:
    if saving := hook():
        saving.status[kind] = saving.status.get(kind, 0.0) + seconds


@contextmanager
def timed(kind: Literal["saving_s", "loading_s", "skipping_s"]) -> Iterator[None]:
    began_at = time.monotonic()
    try:
        yield
    finally:
        add_time(kind, time.monotonic() - began_at)


@dataclass(frozen=True)
class Request:
    """A wish to save now. After the save, the ranks wait for their end for `hold_s`."""

    hold_s: float  # 0 for a signal that came straight to a rank
    to_disk: bool


class Requests:
    """Hears this rank's requests and puts off its SIGTERM, until all ranks have saved at one step."""

    def __init__(self, peers: Peers, step: int) -> None:
        self._peers, self._hook, self._pid = peers, hook(), os.getpid()
        self._due_step = self._last_step = step
        self._polled_at = time.monotonic()
        self._costs_s = deque([0.0], maxlen=3)
        self._signalled_at: float | None = None
        self._is_released = self._has_passed_on = self._is_saving = False
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and self._previous not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._hook.on_pulse = self._on_pulse
        self._hook.status.update(on_request=True, owes_sigterm=self._is_installed)

    def close(self) -> None:
        self._hook.on_pulse = None
        self._hook.status.update(on_request=False, owes_sigterm=False)
        if self._is_installed and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
        self._is_released = True
        if self._signalled_at is not None:
            self._pass_on(None)

    def is_due(self, step: int, snapshot_step: int) -> bool:
        """If a snapshot follows within another interval, the poll waits for it, as the ranks must meet then anyway."""
        can_wait = step < snapshot_step <= self._due_step + (self._due_step - self._last_step)
        return step >= self._due_step and not can_wait

    def poll(self, step: int, flag: bool) -> tuple[Request | None, bool]:
        """Also tells whether any rank has set the `flag`, which spares the caller a collective."""
        began_at, steps = time.monotonic(), max(1, step - self._last_step)
        hold_s, to_disk, is_signalled, since_s, negative_cost_s, any_flag = self._peers.greatest(
            self._hook.hold_s,
            self._hook.to_disk,
            self._signalled_at is not None,
            began_at - self._polled_at,
            -min(self._costs_s),  # the least is that of the rank that came last
            flag,
            as_the_script=True,
        )
        self._polled_at = time.monotonic()
        self._costs_s.append(self._polled_at - began_at)
        step_s = max(since_s / steps, 1e-6)
        self._last_step = step
        self._due_step = step + steps_between(-negative_cost_s, step_s, steps, _COST_SHARE)
        self._hook.status["step_s"] = step_s * (self._due_step - step) * 2  # until the next poll, at most
        return Request(hold_s, bool(to_disk)) if hold_s or is_signalled else None, bool(any_flag)

    @contextmanager
    def saving(self) -> Iterator[None]:
        began_at = time.monotonic()
        self._is_saving = True
        try:
            with timed("saving_s"):
                yield
        finally:
            self._is_saving = False
        self._hook.status["save_s"] = time.monotonic() - began_at
        self._polled_at += time.monotonic() - began_at

    def hold(self, step: int, request: Request) -> None:
        """After the save. A step beyond it would be trained twice."""
        deadline, beat_at = time.monotonic() + request.hold_s, 0.0
        self._hook.status["is_held"], self._has_passed_on = True, False
        try:
            while self._signalled_at is None and not self._has_passed_on and (now := time.monotonic()) < deadline:
                if self._hook.ending_at is not None:
                    deadline = min(deadline, self._hook.ending_at + _SIGNAL_FOLLOWS_S)
                if now >= beat_at:
                    heartbeat(step, quiet_s=5)
                    beat_at = now + 2
                time.sleep(0.01)
        finally:
            self._hook.status["is_held"], self._hook.hold_s, self._hook.to_disk = False, 0.0, False
        self._polled_at = time.monotonic()
        if self._signalled_at is not None:
            self._pass_on(None)

    @property
    def _is_installed(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_sigterm)

    def _on_sigterm(self, _number: int, frame: FrameType | None) -> None:
        if self._is_released or os.getpid() != self._pid:
            self._pass_on(frame)
        elif self._signalled_at is None:
            self._signalled_at = time.monotonic()

    def _pass_on(self, frame: FrameType | None) -> None:
        self._signalled_at, self._has_passed_on = None, True
        self._hook.status["owes_sigterm"] = False
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame or sys._getframe())
        else:
            _end_on_sigterm()
            os.kill(os.getpid(), signal.SIGTERM)

    def _on_pulse(self) -> None:
        """On the probe's thread, for the main one may be stuck in a collective, where no handler of Python's runs."""
        signalled_at, is_awaited = self._signalled_at, self._is_saving or self._hook.hold_s
        is_overdue = signalled_at is not None and time.monotonic() - signalled_at > _LONGEST_DELAY_S and not is_awaited
        self._hook.status["owes_sigterm"] &= self._is_installed
        if self._is_released or not (is_overdue or self._hook.ending_at is not None):
            return
        self._is_released = True
        if self._is_installed and not callable(self._previous):
            _end_on_sigterm()
        if self._signalled_at is not None:
            self._signalled_at, self._hook.status["owes_sigterm"] = None, False
            os.kill(self._pid, signal.SIGTERM)


def _end_on_sigterm() -> None:
    """Unlike signal.signal, from any thread."""
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
