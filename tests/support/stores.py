"""Stores under test, each with an observer that remembers what it heard."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from ftrun.rendezvous.stores.contract import NO_PLAN, Store, StoreUnavailable

PATIENCE_S = 120.0  # only reached when a test is about to fail
_opened: list[Store] = []


class Witness:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.address = ""
        self.plans: list[tuple[int, bytes | None]] = []
        self.links: list[str | None] = []
        self.members: dict[str, bytes] | None = None  # while it leads
        self.lost: list[str] = []

    @property
    def version(self) -> int:
        return self.plans[-1][0] if self.plans else NO_PLAN

    @property
    def plan(self) -> bytes | None:
        return self.plans[-1][1] if self.plans else None

    @property
    def recovered(self) -> bool:
        return bool(self.links) and self.links[-1] is None

    def plan_changed(self, version: int, plan: bytes | None) -> None:
        self.plans.append((version, plan))

    def lead_changed(self, members: Mapping[str, bytes] | None) -> None:
        self.members = None if members is None else dict(members)

    def member_changed(self, member_id: str, member: bytes | None) -> None:
        assert self.members is not None, "only a leader hears of members"
        if member is None:
            self.members.pop(member_id, None)
            self.lost.append(member_id)
        else:
            self.members[member_id] = member

    def link_changed(self, problem: str | None) -> None:
        self.links.append(problem)

    async def write(self, plan: bytes, roster: str = "r", **more: Any) -> None:
        """Replaces the plan that it knows, through any outage."""
        deadline = time.monotonic() + PATIENCE_S
        while self.plan != plan:
            assert time.monotonic() < deadline, f"{plan!r} was never written; links: {self.links}"
            try:
                await self.store.replace_plan(self.version, plan, roster, **more)
                await asyncio.sleep(0)
            except StoreUnavailable:
                await asyncio.sleep(0.05)


async def opened(store: Store, member: bytes | None = None) -> Witness:
    witness = Witness(store)
    _opened.append(store)
    witness.address = await store.open(witness)
    if member is not None:
        store.publish(member)
    return witness


async def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def on_a_loop(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Runs an async test, closes the stores that it opened, and fails on any error that nobody caught."""

    async def run(*args: Any, **kwargs: Any) -> None:
        uncaught: list[dict[str, Any]] = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: uncaught.append(context))
        try:
            await test(*args, **kwargs)
        finally:
            await asyncio.gather(*(store.close() for store in _opened))
            _opened.clear()
        assert not uncaught

    @functools.wraps(test)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        asyncio.run(run(*args, **kwargs))

    return wrapper
