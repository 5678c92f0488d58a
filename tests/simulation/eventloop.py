"""As much of an asyncio loop as an agent needs, on simulated time. Each host has its own, so that it can be frozen."""

import asyncio
from collections import deque

from ftrun.agent.clock import SUSPENDED_AFTER_S


class Timer:
    def __init__(self, callback, arguments):
        self.callback, self.arguments = callback, arguments

    def cancel(self):
        self.callback = None


class EventLoop(asyncio.AbstractEventLoop):
    """It is also the agent's Clock, which runs at a rate and from an origin of its own."""

    def __init__(self, sim):
        self._sim, self._ready = sim, deque()
        self._rate, self._origin = sim.chance.uniform(0.97, 1.03), sim.chance.uniform(0, 1e6)
        self._suspended_s, self._frozen_at = 0.0, None
        self.resumed_at = float("-inf")
        self.is_dead = False

    def now(self):
        return self._origin + (self._sim.now - self._suspended_s) * self._rate

    @property
    def is_frozen(self):
        return self._frozen_at is not None

    def freeze(self):
        self._frozen_at = self._sim.now

    def thaw(self, first):
        """`first` comes before all that has piled up, as the agent's tick may."""
        gap_s, self._frozen_at = self._sim.now - self._frozen_at, None
        if gap_s > SUSPENDED_AFTER_S:
            self._suspended_s += gap_s
            self.resumed_at = self.now()
        piled_up, self._ready = self._ready, deque()
        self.run(first)
        for callback, arguments in piled_up:
            self.run(callback, *arguments)

    def run(self, callback, *arguments):
        """With all that it sets off. Only the simulation's own queue may call this."""
        self._ready.append((callback, arguments))
        asyncio._set_running_loop(self)
        try:
            while self._ready and self._frozen_at is None and not self.is_dead:
                callback, arguments = self._ready.popleft()
                callback(*arguments)
        finally:
            asyncio._set_running_loop(None)

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append((callback, arguments))

    def call_later(self, delay, callback, *arguments, context=None):
        timer = Timer(callback, arguments)
        if delay != float("inf"):
            self._sim.after(max(delay, 0) / self._rate + 1e-6, self._fire, timer)
        return timer

    def _fire(self, timer):
        if timer.callback:
            self.run(timer.callback, *timer.arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **_):
        return asyncio.Task(coro, loop=self)

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """Only for the tasks of a dead host, which never end. The agent collects the results of all others."""
