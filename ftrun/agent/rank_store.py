"""Who serves the ranks' default store: the first node's agent where that is known to work, and otherwise rank 0."""

from __future__ import annotations

import asyncio
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.node.processes import channel
from ftrun.node.processes.channel import Answer, WantsStore
from ftrun.rendezvous.protocol.records import Plan, Seat
from ftrun.rendezvous.stores.contract import RankHandler
from ftrun.rendezvous.stores.ranks.queries import torch_is_known
from ftrun.rendezvous.stores.ranks.server import RankStore
from ftrun.rendezvous.stores.tcp import sockets
from ftrun.settings import Settings

_OFF_SWITCH = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"  # torchrun's
_SERVED_VARIABLE, _HOOKS_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE", "_FTRUN_STORE"
_MOST_RANKS = 256  # the queries at the start grow with the square of this, and share the agent's loop
_FILES_PER_RANK = 8  # a process group may open a connection of its own
_LOOKUP_S = 10.0


class RankStoreHost:
    def __init__(self, settings: Settings, share_port: Callable[[RankHandler | None], None]) -> None:
        self._settings, self._share_port = settings, share_port
        self._is_switched_off = os.environ.get(_OFF_SWITCH) == "1"
        self._lookups = OffLoop("torch")
        self._known_torch: set[str | None] = set()
        self._port = 0  # on which this node may serve in this generation
        self._serving: asyncio.Task[bool] | None = None
        self._store: RankStore | None = None

    @property
    def keeps_port_reserved(self) -> bool:
        """While the ranks run. A script's own server may need the hook to get past the reservation."""
        return self._settings.hook and self._settings.command.kind != "program" and not self._is_switched_off

    async def begin(self, plan: Plan, seat: Seat) -> dict[str, str]:
        """Returns the variables that tell the ranks. With the hook, nothing is served until a rank asks."""
        most_ranks = min(_MOST_RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_PER_RANK)
        can_serve = plan.world_size <= most_ranks and not self._is_switched_off
        self._port = plan.master_port if can_serve else 0
        rendezvous = self._settings.rendezvous
        if not self._settings.hook:
            is_served = can_serve and await (self._serve(None) if seat.group_rank == 0 else self._is_known(None))
            variables = {_SERVED_VARIABLE: str(is_served)}
            if is_served and rendezvous.static and rendezvous.store == "tcp":
                # From 2.14 on, torch joins the agent's store only if a tcp:// URL repeats these two.
                given = rendezvous.endpoints[0]
                variables |= {"MASTER_ADDR": given.host, "MASTER_PORT": str(given.port)}
            return variables
        agents_port = rendezvous.endpoints[0].port if rendezvous.store == "tcp" else 0
        return {_SERVED_VARIABLE: "False", _HOOKS_VARIABLE: f"{plan.master_port} {agents_port} {can_serve:d}"}

    def answer(self, request: WantsStore) -> None:
        """All ranks of a generation get the same answer."""

        def reply(serving: asyncio.Task[bool]) -> None:
            channel.answer(request, Answer(is_served=not serving.cancelled() and serving.result()))

        self._serving = self._serving or asyncio.create_task(self._serve(request.torch_folder))
        self._serving.add_done_callback(reply)

    def end(self) -> None:
        """The next generation's ranks must not find this store. It lives on, for other nodes' ranks end later."""
        self._share_port(None)

    def close(self) -> None:
        self.end()
        if self._serving:
            self._serving.cancel()
        if self._store:
            self._store.close()
        self._serving = self._store = None

    async def _is_known(self, torch_folder: str | None) -> bool:
        with suppress(NoAnswer):
            if torch_folder in self._known_torch or await self._lookups.call(
                partial(torch_is_known, torch_folder), _LOOKUP_S
            ):
                self._known_torch.add(torch_folder)
        return torch_folder in self._known_torch

    async def _serve(self, torch_folder: str | None) -> bool:
        if not self._port or not await self._is_known(torch_folder):
            return False
        try:
            listener = sockets.listen("", self._port)
        except OSError:
            return False  # rank 0 tries next, and its error names the port
        store = self._store = RankStore()
        await store.start(listener)
        self._share_port(store.serve)
        return True
