"""Calls that may never return (NVML, network file systems, DNS), kept off the event loop."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class NoAnswer(OSError):
    """A call has not returned in time. It may still be running."""


class OffLoop:
    """Runs calls one at a time, on a thread that the process does not wait for at exit.

    `subject` names what is being asked, for the message of NoAnswer.
    """

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._thread: threading.Thread | None = None

    async def call(self, function: Callable[[], T], timeout_s: float, progress: Callable[[], int] = lambda: 0) -> T:
        """Run the function on the thread, and return its result. Raises NoAnswer if that takes too long.

        The timeout starts again for as long as `progress` keeps changing. While a call is overdue, later ones fail at
        once.
        """
        if self._overdue and not self._overdue.done():
            raise NoAnswer(f"{self._subject} still does not answer")
        future = self._submit(function)
        waiter = asyncio.wrap_future(future)
        try:
            # The last slice is apart so that a job which was suspended past the deadline still gets its answer.
            reached = None
            while reached != (reached := progress()):
                for slice_s in (0.9 * timeout_s, 0.1 * timeout_s):
                    if (await asyncio.wait([waiter], timeout=slice_s))[0]:
                        return waiter.result()
            if future.running():
                self._overdue = future
            raise NoAnswer(f"{self._subject} did not answer in {timeout_s:g} s")
        finally:
            waiter.cancel()

    def start(self, function: Callable[[], object]) -> None:
        """Queue a call without waiting for it. Later calls run after it."""
        self._submit(function)

    def _submit(self, function: Callable[[], T]) -> Future[T]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=self._subject, daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def _serve(self) -> None:
        while True:
            function, future = self._calls.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
