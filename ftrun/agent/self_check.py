"""What speaks against this node without making it unfit: its links, its checkpoint mount, and its past."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ftrun.agent.context import AgentContext
from ftrun.agent.health import NodeHealth
from ftrun.journal.bad_nodes import BadNodes
from ftrun.node import mounts
from ftrun.node.links import Link, LinkHistory, infiniband_ports
from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Plan, line

_ANSWER_S = 2.0  # what is only slow proves nothing, and must not hold up a launch
_EVERY_S, _WHILE_IDLE_EVERY_S = 60.0, 5.0


class SelfCheck:
    """Reports this node's `trouble` and `doubt`, by which the leader prefers other nodes to it."""

    def __init__(self, context: AgentContext, health: NodeHealth) -> None:
        self._context, self._me, self._health = context, context.me, health
        self._ports, self._mount = OffLoop("the network adapters"), OffLoop("the checkpoint mount")
        self._links = LinkHistory({})
        self._mount_point: str | None = None
        # A pod's name says nothing of the machine that it gets next time.
        self._bad_nodes = None if context.settings.rendezvous.nodes_return else BadNodes(os.environ)
        self._past = self._remembered = ""
        self._generation = self._troubled_in = -1
        self._looked_at = 0.0
        self._background: asyncio.Task[None] | None = None

    async def open(self) -> None:
        context, node = self._context, self._me.member.node
        with suppress(NoAnswer):
            self._links = LinkHistory(await self._read_links())
        with suppress(OSError):
            if folder := context.settings.checkpoint_dir:
                self._mount_point = await self._mount.call(partial(mounts.mount_point, folder), _ANSWER_S)
        with suppress(NoAnswer):
            if self._bad_nodes and (mark := await context.logs.call(partial(self._bad_nodes.find, node), _ANSWER_S)):
                self._past = f"it was at fault in an earlier job ({mark.reason})"
                if context.settings.rendezvous.store != "memory":
                    context.reporter.say(f"other nodes are preferred to {node}: {self._past}")
        self._me.report(events.Examined("", line(self._past)))

    async def look(self) -> None:
        """Check the links and the checkpoint mount, and report the result. This is done while no rank runs."""
        await self._note_links()
        gone = None
        with suppress(OSError):
            if self._mount_point:
                gone = await self._mount.call(partial(mounts.why_gone, self._mount_point), _ANSWER_S)
        me = self._me.member
        trouble = line(self._links.trouble() or (f"its checkpoint mount {self._mount_point} {gone}" if gone else ""))
        if trouble and not me.trouble:
            self._troubled_in = self._generation
            self._context.reporter.say(f"WARNING: on {me.node}, {trouble}")
        # Once it has a seat, moving the ranks would cost more than an old fault is worth.
        self._me.report(events.Examined(trouble, line(self._links.doubt() or ("" if me.seat else self._past))))

    def tend(self, plan: Plan, last_progress: Callable[[], float | None]) -> None:
        """Start a check in the background if one is due.

        That counts the drops of links while ranks run, and notices when a waiting node has mended.
        """
        me, self._generation = self._me.member, plan.generation
        if me.stage == "clearing" or (self._background and not self._background.done()):
            return
        # Nodes with ranks look only before a launch. Until the next, a spare may just be the first to see an outage.
        all_have_looked = plan.generation > self._troubled_in
        proven = (it.reason for it in plan.suspects if it.member == me.id and (it.failed_check or all_have_looked))
        reason = next(proven, self._remembered)
        if reason != self._remembered:
            self._background = asyncio.create_task(self.remember(reason))
        elif me.has_no_ranks and self._context.clock.now() - self._looked_at > _WHILE_IDLE_EVERY_S:
            self._background = asyncio.create_task(self.look())
        elif self._context.clock.now() - self._looked_at > _EVERY_S:
            if time.time() - (last_progress() or 0) < _EVERY_S / 2:
                self._links.forget_those_down()
            self._background = asyncio.create_task(self._note_links())

    async def remember(self, reason: str) -> None:
        """Mark this node as bad for later jobs. Use it only for a fault that no script can have caused."""
        self._remembered = reason
        with suppress(OSError):
            if self._bad_nodes:
                await self._context.logs.call(partial(self._bad_nodes.mark, self._me.member.node, reason), _ANSWER_S)

    async def _note_links(self) -> None:
        self._looked_at = self._context.clock.now()
        with suppress(NoAnswer):
            if self._links:
                self._links.note(await self._read_links(), self._looked_at)

    async def _read_links(self) -> dict[str, Link]:
        return await self._ports.call(infiniband_ports, _ANSWER_S) | await self._health.gpu_links(_ANSWER_S)
