"""The agent's own member record."""

from __future__ import annotations

from collections.abc import Callable

from ftrun.rendezvous.protocol import states
from ftrun.rendezvous.protocol.records import Member


class OwnMember:
    """Holds this agent's member record. Every part of the agent changes it by calling `report` with an event."""

    def __init__(self, member: Member, on_change: Callable[[], None]) -> None:
        self._member, self._on_change = member, on_change

    @property
    def member(self) -> Member:
        return self._member

    def report(self, event: states.MemberEvent) -> None:
        changed = states.apply(self._member, event)
        if changed != self._member:
            self._member = changed
            self._on_change()
