"""Keeping the member's listing of the checkpoint folder current between generations."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.checkpoint.follow import Activity
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Listing, Plan

_EVERY_S, _AS_SPARE_EVERY_S = 0.25, 5.0


class ListingKeeper:
    def __init__(self, context: AgentContext, saves: Saves, activity: Callable[[], Activity]) -> None:
        self._context, self._me, self._saves, self._activity = context, context.me, saves, activity
        self._refreshing: asyncio.Task[None] | None = None
        self._due_at = 0.0

    async def after_teardown(self) -> None:
        self._saves.forget_settlements()
        await self.report()
        self._due_at = time.monotonic() + _EVERY_S

    async def report(self) -> None:
        if plan := self._context.current_plan():
            self._me.report(events.FolderListed(await self._saves.look(plan, self._activity())))
            self._me.report(events.SavesSeen(self._saves.ledger))

    def refresh_if_due(self, plan: Plan) -> None:
        """A peer may finish a save after we looked, and a file system may show it late."""
        if not (plan.follows_saves or self._saves.main) or (self._refreshing and not self._refreshing.done()):
            return
        known = self._me.member.listing or Listing()
        has_news = plan.ledger is not None and known.ledger_serial < plan.ledger.serial and not known.error
        if has_news or time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + (_AS_SPARE_EVERY_S if plan.phase == "running" else _EVERY_S)
            self._refreshing = asyncio.create_task(self._refresh(plan, fresh=has_news or bool(plan.waiting)))

    async def _refresh(self, plan: Plan, fresh: bool) -> None:
        before = self._me.member.listing
        listing = await self._saves.look(plan, self._activity(), fresh)
        is_overtaken = self._me.member.stage != "ready" or self._me.member.listing is not before
        if not is_overtaken:
            self._me.report(events.FolderListed(listing))
