"""Keeping the member's listing of the checkpoint folder current between generations."""

from __future__ import annotations

import asyncio
import time

from ftrun import ledger
from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Listing, Plan

_EVERY_S, _AS_SPARE_EVERY_S = 0.25, 5.0


class ListingKeeper:
    """Lists the checkpoint folder after each teardown, and again and again while the node is ready."""

    def __init__(self, context: AgentContext, saves: Saves) -> None:
        self._context, self._me, self._saves = context, context.me, saves
        self._refreshing: asyncio.Task[None] | None = None
        self._due_at = 0.0

    async def after_teardown(self) -> None:
        self._saves.forget_settlements()
        await self._saves.conclude(succeeded=False)
        await self.report()
        self._due_at = time.monotonic() + _EVERY_S

    async def report(self) -> None:
        if plan := self._context.current_plan():
            self._me.report(events.FolderListed(await self._saves.look(plan)))
            self._me.report(events.SavesSeen(self._saves.folders.share))

    def refresh_if_due(self, plan: Plan) -> None:
        """List the folder again in the background, if it is time to.

        A peer may finish a save after we looked, and a file system may show it late.
        """
        if not (plan.follows_saves or self._me.member.listing) or (self._refreshing and not self._refreshing.done()):
            return
        known = self._me.member.listing or Listing()
        has_news = known.ledger_serial != ledger.digest(plan.ledger) and not known.error
        if has_news or time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + (_AS_SPARE_EVERY_S if plan.phase == "running" else _EVERY_S)
            self._refreshing = asyncio.create_task(self._refresh(plan, fresh=has_news or bool(plan.waiting)))

    async def _refresh(self, plan: Plan, fresh: bool) -> None:
        before = self._me.member.listing
        listing = await self._saves.look(plan, fresh)
        is_overtaken = self._me.member.stage != "ready" or self._me.member.listing is not before
        if not is_overtaken:
            self._me.report(events.FolderListed(listing))
