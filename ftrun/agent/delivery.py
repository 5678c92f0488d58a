"""Seeing to it that all of the ranks' output has arrived before the agent exits."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

from ftrun.agent.reporting.reporter import Reporter
from ftrun.node.output.relay import Relay

_POLL_S, _LEAST_S, _QUIET_S = 0.005, 1.0, 5.0


class Delivery:
    """Tracks the output that outlives the ranks that wrote it, in their pipes and in the consoles' queues."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._consoles = reporter, (reporter.stdout, reporter.stderr)
        self._relays: list[Relay] = []
        self._patience_s = float("inf")

    @property
    def holds_ranks_up(self) -> bool:
        """Whether a console's reader is so slow that the ranks may be blocked in writing to it."""
        return any(console.is_full for console in self._consoles)

    def follow(self, relays: Iterable[Relay]) -> None:
        self._relays = [relay for relay in (*self._relays, *relays) if not relay.ended]

    def limit_wait(self, timeout_s: float) -> None:
        """Limit how long `complete` waits.

        Whoever has told ftrun to stop will not wait for a reader that never reads.
        """
        self._patience_s = min(self._patience_s, max(timeout_s, _LEAST_S))

    async def complete(self) -> str:
        """Wait for the reader, however long it takes. Returns why some output is missing, if any is."""
        began, has_told = time.monotonic(), False
        while not (all(it.has_delivered for it in self._relays) and all(it.is_empty for it in self._consoles)):
            await asyncio.sleep(_POLL_S)
            if time.monotonic() > began + self._patience_s:
                return "ftrun was stopped before it had been read"
            if time.monotonic() > began + _QUIET_S and not has_told:
                has_told = True
                self._reporter.say("the ranks have ended; waiting for the rest of their output to be read")
        return self._consoles[0].loss or self._consoles[1].loss
