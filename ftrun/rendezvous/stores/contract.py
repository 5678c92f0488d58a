"""What the protocol needs from a store. Records are opaque bytes here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ftrun.rendezvous.protocol.records import NO_PLAN as NO_PLAN


class StoreUnavailable(Exception):
    """A call got no answer in time. A write may or may not have happened."""


@dataclass(frozen=True)
class Endpoint:
    host: str  # an IPv6 address has no brackets
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Credentials:
    """How to reach an etcd that is locked. The first four are for TLS; all but `tls` may be absent."""

    tls: bool = False
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str | None = None

    def __repr__(self) -> str:
        return f"Credentials(tls={self.tls}, user={self.user!r})"


class Observer(Protocol):
    """Hears what the store shows. Called on the event loop, and never blocks it."""

    def plan_changed(self, version: int, plan: bytes | None) -> None:
        """The plan as it is now. Versions come in order, and a finished job's last one is not skipped."""

    def lead_changed(self, members: Mapping[str, bytes] | None) -> None:
        """This agent now leads and these are all the members; or, with None, it no longer leads."""

    def member_changed(self, member_id: str, member: bytes | None) -> None:
        """For the leader alone: a member was written, or is gone (None)."""

    def link_changed(self, problem: str | None) -> None:
        """The view cannot be trusted, and why; or, with None, it is current again and this member is in it.

        A lease that ran out counts as a problem too, however soon it is replaced.
        """


class Store(ABC):
    """One agent's link to one job. It reconnects by itself, and stands for leader whenever there is none."""

    serves: bool = False  # the store lives in this agent and others need it; known once it is open
    recoverable: bool = True  # False once the store is known to be gone for good; set before link_changed tells of it

    @abstractmethod
    async def open(self, observer: Observer) -> str:
        """Connect, tell the observer the current plan, and return the local address that reached the store.

        Raises FtrunError if the store cannot be used.
        """

    @abstractmethod
    def publish(self, member: bytes) -> None:
        """Keep this as our member for as long as we live. Returns at once; the latest record wins."""

    @abstractmethod
    async def replace_plan(
        self,
        version: int,
        plan: bytes,
        roster: str,
        seats: Mapping[str, bytes] | None = None,
        expire_s: float | None = None,
    ) -> bool:
        """Write the plan if it is still at `version`. The observer hears of it like of any other change.

        Returns whether it was written. A roster is a named set of seats that is stored beside the plan, and `roster`
        is the name of the one that this plan uses.

        To make a new roster, give `seats` (by member id) and a name that has never been used. The store writes those
        seats first, so that whoever sees the plan can read them. It drops older rosters once the plan is written.

        `expire_s` says that the job is over. The store drops its seats, and the plan disappears after that long unless
        it is replaced.
        """

    @abstractmethod
    async def read_seat(self, roster: str) -> bytes | None:
        """Our own seat in that roster, if we have one."""

    @abstractmethod
    async def read_roster(self, roster: str) -> dict[str, bytes]:
        """Every seat of that roster, by member id."""

    def share_port(self, ranks_port: int) -> None:  # noqa: B027
        """If this agent serves the store, pass ranks that connect to it on to that local port; or, with 0, stop."""

    @abstractmethod
    async def close(self, erase_version: int | None = None) -> None:
        """Withdraw our member and give up the lead, within a few seconds and without raising.

        With `erase_version`, also remove all of the job's keys if no member is left and the plan is at that version.
        """
