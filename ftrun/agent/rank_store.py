"""Who serves the ranks' default store: the first node's agent where that is known to work, and otherwise rank 0."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from contextlib import suppress

from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.rendezvous.protocol.records import Plan, Seat
from ftrun.rendezvous.stores.contract import RankHandler
from ftrun.rendezvous.stores.ranks.queries import installed_torch_is_known
from ftrun.rendezvous.stores.ranks.server import RankStore
from ftrun.rendezvous.stores.tcp import sockets
from ftrun.settings import Settings

_OFF_SWITCH = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"  # torchrun's
_PORTS_VARIABLE = "_FTRUN_STORE_PORTS"  # for the hook
_MOST_RANKS = 256  # the queries at the start grow with the square of this, and share the agent's loop
_FILES_PER_RANK = 8  # a process group may open a connection of its own
_LOOKUP_S = 10.0


class RankStoreHost:
    def __init__(self, settings: Settings, share_port: Callable[[RankHandler | None], None]) -> None:
        self._settings, self._share_port = settings, share_port
        self._most_ranks = 0
        self._store: RankStore | None = None

    async def open(self) -> None:
        with suppress(NoAnswer):
            if os.environ.get(_OFF_SWITCH) != "1" and await OffLoop("torch").call(installed_torch_is_known, _LOOKUP_S):
                self._most_ranks = min(_MOST_RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_PER_RANK)

    async def begin(self, plan: Plan, seat: Seat) -> dict[str, str]:
        """Returns the variables that tell the ranks. The last store ends only now: other nodes' ranks end later."""
        self.close()
        is_served = plan.world_size <= self._most_ranks
        if is_served and seat.group_rank == 0:
            is_served = await self._serve(plan.master_port)
        env = {"TORCHELASTIC_USE_AGENT_STORE": str(is_served)}
        rendezvous = self._settings.rendezvous
        if self._settings.hook:
            agents_port = rendezvous.endpoints[0].port if rendezvous.store == "tcp" else 0
            env[_PORTS_VARIABLE] = f"{plan.master_port} {agents_port}"
        return env

    def close(self) -> None:
        self._share_port(None)
        if self._store:
            self._store.close()
            self._store = None

    async def _serve(self, port: int) -> bool:
        try:
            listener = sockets.listen("", port)
        except OSError:
            return False  # rank 0 tries next, and its error names the port
        self._store = RankStore()
        await self._store.start(listener)
        self._share_port(self._store.serve)
        return True
