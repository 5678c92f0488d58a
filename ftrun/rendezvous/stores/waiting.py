"""Two ways of waiting that asyncio lacks in Python 3.10."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Changes:
    """Wakes those who wait for something to become true. Unlike asyncio.Condition, plain callbacks can notify."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until the condition is true. Returns False if the time ran out first."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout_s is None else loop.time() + timeout_s
        while not condition():
            left_s = None if deadline is None else deadline - loop.time()
            if left_s is not None and left_s <= 0:
                return False
            waiter = loop.create_future()
            self._waiters.add(waiter)
            try:
                await asyncio.wait([waiter], timeout=left_s)
            finally:
                self._waiters.discard(waiter)
        return True


async def race(*work: Coroutine[Any, Any, object], timeout_s: float | None = None) -> None:
    """Run these until one ends or the time is up, and cancel the rest. Raises what the one that ended raised."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in tasks:
        if task in done:
            task.result()


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel the tasks, and return once they have all ended.

    It cancels again and again, because a timeout that fires at the same moment can swallow a cancellation.
    """
    for task in tasks:
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)
