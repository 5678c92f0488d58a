"""The store in which the ranks meet, at MASTER_ADDR and MASTER_PORT.

As under torchrun, the first node listens there before any rank starts. The server is torch's own, in the keeper. That
takes as long to start as a rank does, so it is started only for a job that shows a need for it, and is then kept.
"""

from __future__ import annotations

import asyncio
import importlib.util
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from ftrun.agent.context import AgentContext
from ftrun.agent.rank_specs import public_environment
from ftrun.errors import UsageError
from ftrun.node.keeper.keeper import Keeper
from ftrun.node.ports import PortReservation
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Cause, Plan, Seat
from ftrun.rendezvous.stores.tcp import sockets

_OFF_SWITCH = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"  # torchrun's
_LOOPBACK = "127.0.0.1"
_HANDOVER_S = 5.0


class RankStoreHost:
    """Holds the port of the ranks' store, and starts the keeper that serves it when this is the first node.

    `share_port` tells the agents' own server to which port it should pass on ranks that connect to it.
    """

    def __init__(self, context: AgentContext, share_port: Callable[[int], None]) -> None:
        self._context, self._settings, self._share_port = context, context.settings, share_port
        command = self._settings.command
        self._python = sys.executable if command.kind == "program" else command.python
        has_torch = self._python != sys.executable or importlib.util.find_spec("torch") is not None
        self._can_serve = has_torch and os.environ.get(_OFF_SWITCH) != "1"  # otherwise rank 0 serves
        self._reservation: PortReservation | None = None
        self._listener: socket.socket | None = None
        self._keeper: Keeper | None = None
        self._starting: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Take a port that the user gave, so that a second job is refused at once. Raises UsageError."""
        rendezvous = self._settings.rendezvous
        try:
            if rendezvous.master_port:
                self._listener = sockets.listen(self._address(nodes=1), rendezvous.master_port)
        except OSError as error:
            port = f"{rendezvous.master_port} ({rendezvous.endpoint_option})"
            raise UsageError(f"port {port} cannot be used: {os.strerror(error.errno or 0)}; choose another") from None

    def reserve_port(self) -> int:
        """Return a free port for the next generation's store.

        Unless the user gave one, it is new each time, so that a late rank of the last generation cannot reach that
        store.
        """
        if port := self._settings.rendezvous.master_port:
            return port
        if self._reservation:
            self._reservation.release()
        self._reservation = PortReservation(self._context.me.member.address)
        return self._reservation.port

    async def begin(self, plan: Plan, seat: Seat) -> dict[str, str]:
        """Put an empty store in place of the last one. Returns the variables that tell the ranks of it."""
        rendezvous, is_serving = self._settings.rendezvous, self._can_serve and seat.group_rank == 0
        if not (is_serving and rendezvous.master_port):
            self._stop_listening()
        if is_serving:
            await self._serve(plan)
        else:
            self._drop_keeper()
        if self._reservation:
            self._reservation.release()
        variables = {"TORCHELASTIC_USE_AGENT_STORE": str(bool(self._listener) if is_serving else self._can_serve)}
        agents = rendezvous.endpoints[0] if rendezvous.store == "tcp" else None
        if self._is_private(plan.nodes) and not rendezvous.local_addr:
            variables["MASTER_ADDR"] = _LOOPBACK
        if self._settings.hook:
            variables["_FTRUN_STORE"] = str(agents.port if agents else 0)
        elif agents and rendezvous.static and self._can_serve:
            # From 2.14 on, torch joins the agent's store only if a tcp:// URL repeats these two.
            variables |= {"MASTER_ADDR": agents.host, "MASTER_PORT": str(agents.port)}
        return variables

    def expect_ranks(self) -> None:
        """Start the keeper, because a rank has connected, or is importing torch and soon will."""
        if self._listener and not (self._keeper or self._starting):
            asyncio.get_running_loop().remove_reader(self._listener)
            self._starting = asyncio.create_task(self._start_keeper())

    def end(self) -> None:
        """Stop passing ranks on to this generation's store.

        The store itself lives on, as other nodes' ranks end later.
        """
        self._share_port(0)

    def close(self) -> None:
        self._drop_keeper()
        self._stop_listening()

    def _is_private(self, nodes: int) -> bool:
        """Whether the store need be reachable only over loopback."""
        return nodes == 1 and is_loopback(self._settings.rendezvous.local_addr or _LOOPBACK)

    def _address(self, nodes: int) -> str:
        """The address to listen on. "" means every interface, as other nodes may know this one by any address."""
        local_addr = self._settings.rendezvous.local_addr
        return sockets.pinned(local_addr or _LOOPBACK) if self._is_private(nodes) else ""

    async def _serve(self, plan: Plan) -> None:
        try:
            self._listener = self._listener or sockets.listen(self._address(plan.nodes), plan.master_port)
        except OSError:
            return  # rank 0 tries next, and its error names the port
        self._share_port(plan.master_port)
        if self._keeper and not self._starting:
            with suppress(asyncio.TimeoutError):
                if await asyncio.wait_for(self._keeper.serve(self._listener), _HANDOVER_S):
                    return
            self._drop_keeper()  # it has died, or stands still
        if not self._starting:
            asyncio.get_running_loop().add_reader(self._listener, self.expect_ranks)

    async def _start_keeper(self) -> None:
        """Start the keeper and hand it the listener. Ranks that connect meanwhile wait in the listener's queue."""
        try:
            self._keeper = keeper = Keeper(self._python, public_environment(), self._context.children)
        except OSError as error:
            self._leave_it_to_rank_0(str(error))
            return
        is_well, served = await keeper.is_ready(), None
        while is_well and self._listener and self._listener is not served:  # a generation may begin at any await
            is_well = await keeper.serve(served := self._listener)
        self._starting = None
        if not is_well:
            self._leave_it_to_rank_0(keeper.last_words or "it was killed")

    def _leave_it_to_rank_0(self, why: str) -> None:
        """Give up serving the store, and restart any ranks so that rank 0 serves it."""
        self._starting, self._can_serve = None, False
        self.close()
        me = self._context.me.member
        summary = (
            f"ftrun could not run its server at MASTER_PORT with {self._python} ({why[:300]}), so the ranks start "
            "again and rank 0 runs that server; you need not do anything"
        )
        if me.stage == "working":
            cause = Cause(kind="restart", summary=summary, member=me.id, node=me.node, rank=0)
            self._context.me.report(events.RankFailed(cause))

    def _drop_keeper(self) -> None:
        if self._starting:
            self._starting.cancel()
        if self._keeper:
            self._keeper.close()
        self._keeper = self._starting = None

    def _stop_listening(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        self._listener = None
