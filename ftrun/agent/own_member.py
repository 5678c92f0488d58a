"""What an agent knows of itself."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import Departure, DepartureKind, Member

SUSPENDED_AFTER_S = 2.5  # a gap this long between ticks was not just a busy machine


class OwnMember:
    """The agent's own member record, which the node's work keeps up to date."""

    def __init__(self, member: Member, changed: asyncio.Event) -> None:
        self.member, self._changed = member, changed
        self._suspended_s = 0.0
        self._asked_at = time.monotonic()
        self.on_resume: Callable[[], None] = lambda: None

    def update(self, **fields: Any) -> None:
        if any(getattr(self.member, name) != value for name, value in fields.items()):
            self.member = replace(self.member, **fields)
            self._changed.set()

    def depart(self, kind: DepartureKind, reason: str, exit_code: int) -> None:
        me = self.member
        if me.departure is None:
            self.update(departure=Departure(member=me.id, node=me.node, kind=kind, reason=reason, exit_code=exit_code))

    def now(self) -> float:
        """Stands still while the job is suspended, so that no deadline runs out meanwhile.

        The loop asks at every tick, so whoever asks first after a long gap has found the suspension.
        """
        gap_s = time.monotonic() - self._asked_at
        self._asked_at += gap_s
        if gap_s > SUSPENDED_AFTER_S:
            self._suspended_s += gap_s
            self.on_resume()
        return self._asked_at - self._suspended_s
