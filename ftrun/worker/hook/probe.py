"""A thread that tells the agent twice a second how far this rank has come."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from . import libraries, saving, sources, steps, torch_parts
from .agent_socket import AgentSocket
from .collectives import Collectives, blocked_in, nccl_aborts_on_timeout, reduction_times, uses_gpu
from .imports import ImportRecorder
from .main_thread import MainThread

if TYPE_CHECKING:
    from .messages import Blocked, Group, Pulse, Question

INTERVAL_S = 0.5
_JUST_NOW_S = 2.5
_UNDER_WAY_REDUCTIONS = 3
_UNDER_WAY_COLLECTIVES = 10
_UNDER_WAY_BROADCASTS = 500


class Probe:
    """Gathers the rank's progress into a pulse for the agent, and answers the agent's questions, on a thread of its
    own.
    """

    def __init__(self, agent: AgentSocket, stacks_fd: int, recorder: ImportRecorder | None, is_the_rank: bool) -> None:
        self._is_the_rank, self._main = is_the_rank, MainThread()
        self._agent, self._stacks_fd, self._recorder = agent, stacks_fd, recorder
        self._torch = Collectives()
        self._in_torch = _thread.allocate_lock()  # the main thread reports too
        self._awake = _thread.allocate_lock()  # held while the thread does anything but wait
        self._ended = self.has_succeeded = False
        self._beats, self._quiet_until = 0, 0.0
        self._step: int | None = None
        self._first_step_at: float | None = None
        self._joined_at: float | None = None
        self._under_way = False
        self._groups: list[Group] = []
        self._moved_at = time.monotonic()
        self._stuck_at = float("-inf")  # when it was last seen standing still in its latest collective
        self._answers = 0
        self._failed_in: list[Blocked] = []
        self._framework = ""
        self._lost: list[str] | None = None

    def start(self, on_exception_noted: Callable[[], None], on_give_up: Callable[[BaseException], None]) -> None:
        atexit.register(self._end)
        # Unlike a threading.Thread, it is in nobody's list of threads.
        _thread.start_new_thread(self._run, (on_exception_noted, on_give_up))

    def beat(self, step: int | None, quiet_s: float) -> None:
        """Records a call of the script's heartbeat(). With `quiet_s` it announces a pause, and is no training step."""
        self._beats, is_step = self._beats + 1, not quiet_s
        if is_step:
            libraries.count_step()
        steps.note_heartbeat(step, is_step)
        self._quiet_until = time.monotonic() + min(quiet_s, 1e9)
        if step is not None:
            self._step = step
            self._first_step_at = self._first_step_at or time.time()
        self._under_way |= is_step

    def report_exit(self, code: int, gives_reason: bool = False) -> None:
        """Under a wrapper script, a Python that has not trained may be any helper, which is left to take its time."""
        if gives_reason and self._is_the_rank and not libraries.steps:
            self._agent.tell({"type": "noted", "what": "verdict"})
        if code and not self._main.has_exited and (self._is_the_rank or self._groups or libraries.steps):
            self._agent.send({"type": "exiting", "code": code, "pid": os.getpid()})
        self._main.has_exited, self.has_succeeded = True, code == 0

    def report_failure(self) -> None:
        """If the script died after standing still, the collective that it stood in is evidence."""
        if self._stands_still():
            self._report({"inspect": True}, has_failed=True)

    def _stands_still(self) -> bool:
        return bool(self._groups) and time.monotonic() - self._moved_at > 2 * INTERVAL_S

    def _run(self, on_exception_noted: Callable[[], None], on_give_up: Callable[[BaseException], None]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must interrupt the script, not us
        question: Question = {}
        with suppress(EOFError):
            while True:
                with self._awake:
                    if self._ended:
                        return
                    self._answer(question, on_exception_noted, on_give_up)
                question = cast("Question", self._agent.receive(INTERVAL_S) or {})

    def _answer(
        self, question: Question, on_exception_noted: Callable[[], None], on_give_up: Callable[[BaseException], None]
    ) -> None:
        if hasattr(sys, "last_value") and not self._main.state()["debugged"]:
            on_exception_noted()
        if question.get("give_up") and (error := self._main.exception()):
            on_give_up(error)
        if question.get("recipe") and self._recorder:
            with suppress(Exception):  # whatever the script has done to its modules, the pulse goes on
                self._agent.send(self._recorder.recipe())
        self._main.note_root()
        sources.report_libraries(self._agent)
        saving.hear(question)
        self._report(question)

    def _end(self) -> None:
        """Python is about to stop this thread wherever it is.

        Inside torch, that would abort the process. And a frame of the script's that the thread still held would keep
        the script's variables alive, so that a file that the script has left open would never be flushed.
        """
        if self._agent.is_ours:
            self._report({}, is_last=True)
            if self._awake.acquire(timeout=5):
                self._ended = True
                self._awake.release()
        self._main.forget_root()

    def _report(self, question: Question, has_failed: bool = False, is_last: bool = False) -> None:
        with self._in_torch:
            if self._ended:
                return
            try:
                seen = self._look(question, has_failed, is_last)
            except Exception as error:  # torch's record has changed its form
                seen = {"blind": f"its flight record ({type(error).__name__})", "groups": self._groups}
        self._answers = question.get("number", self._answers)
        pulse: Pulse = {
            "type": "pulse",
            "answers": self._answers,
            "beats": self._beats,
            "step": self._step,
            "steps": libraries.steps,
            "ticks": steps.ticks,
            "sees_loads": libraries.sees_loads(),
            "quiet_s": max(0.0, self._quiet_until - time.monotonic()),
            "joined_at": self._joined_at,
            "first_step_at": self._first_step_at,
            "under_way": self._under_way,
            "has_torch": "torch" in sys.modules,
            "uses_gpu": uses_gpu(),
            "imported_at": self._recorder.imported_at if self._recorder else None,
        }
        if saving.status:
            pulse["saving"] = saving.status.copy()
        if libraries.steps and not (saving.is_autosaving or self._framework):
            self._framework = saving.framework()
        if libraries.steps and self._lost is None:
            self._lost = torch_parts.lost_so_far()
        pulse["framework"], pulse["cannot"] = self._framework, self._lost or []
        pulse.update(seen)
        self._agent.send(pulse)

    def _look(self, question: Question, has_failed: bool, is_last: bool) -> Pulse:
        groups, is_failure = self._torch.groups(), has_failed
        moved = bool(groups) and groups != self._groups
        if moved:  # a group that the script has destroyed keeps its last count
            self._groups, self._moved_at, self._stuck_at = groups, time.monotonic(), float("-inf")
        seen: Pulse = {"groups": self._groups, "nccl_aborts": nccl_aborts_on_timeout()}
        if groups:
            seen.update(self._torch.totals())
        seen["completed"] = seen.get("completed", 0) + libraries.replays  # a graph's collectives are not counted
        if self._stands_still() and (seen.get("pending") or has_failed):
            self._stuck_at = time.monotonic()
        # All of a short generation may fall between two pulses, but the record outlives the groups.
        if (moved or (is_last and self._torch.loaded)) and not (self._under_way and self._joined_at):
            self._note_beginning(self._torch.entries(), entered=sum(group["entered"] for group in groups))
        if question.get("inspect"):
            # When a peer has timed out, so may we have, with the exception still on its way up.
            has_failed |= question.get("peer_failed", False) and time.monotonic() - self._stuck_at < _JUST_NOW_S
            seen["blocked"] = self._blocked(has_failed) if self._groups else []
            self._failed_in = seen["blocked"] if is_failure else self._failed_in
        if self._failed_in:  # in every pulse, as gloo may count that collective as completed only afterwards
            seen["blocked"] = self._failed_in
        if question.get("stacks"):
            faulthandler.dump_traceback(self._stacks_fd)
        if question.get("record") and groups:
            with suppress(OSError):  # the diagnosis does not depend on it
                self._torch.save(question["record"], question["record_for_analyser"])
        if question or is_last or not moved:
            seen.update(self._main.state())
            seen["left"] &= bool(self._groups or self._joined_at)
        seen["hung_up"], seen["blind"] = bool(self._groups) and not groups, self._torch.blind
        return seen

    def _note_beginning(self, entries: list[dict[str, Any]], entered: int) -> None:
        if entered >= _UNDER_WAY_COLLECTIVES and not entries and not libraries.captures:
            can_record = uses_gpu() or torch_parts.find(f"{torch_parts.RECORD}_json")
            advice = "see TORCH_FR_BUFFER_SIZE" if can_record else "for gloo, that needs a newer torch"
            self._torch.blind = self._torch.blind or f"any collective in its flight recorder ({advice})"
        reductions = reduction_times(entries)
        self._joined_at = self._joined_at or min((entry["time_created_ns"] / 1e9 for entry in entries), default=None)
        self._first_step_at = self._first_step_at or min(reductions, default=None if entries else libraries.began_at)
        broadcasts = sum("broadcast" in entry["profiling_name"] for entry in entries)  # many, for a large model
        many = entered - broadcasts >= _UNDER_WAY_COLLECTIVES or entered >= _UNDER_WAY_BROADCASTS
        self._under_way |= many or len(reductions) >= _UNDER_WAY_REDUCTIONS

    def _blocked(self, has_failed: bool) -> list[Blocked]:
        blocked = blocked_in(self._torch.entries(), has_failed)
        if not blocked and not self._torch.blind and self._main.is_in_a_collective():
            return self._torch.awaiting_communicator()
        return blocked
