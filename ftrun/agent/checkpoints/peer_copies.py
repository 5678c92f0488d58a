"""Copying this node's snapshots to the next node's agent, and holding those of the one before."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress

from ftrun.agent.reporting.reporter import Reporter
from ftrun.node.memory import available_bytes
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.protocol.records import Peer, Plan, Seat
from ftrun.snapshots.peers import CopyConnection, Identity, NoRoom
from ftrun.snapshots.slot import HEADER_BYTES, SLOTS_PER_RANK, Header, Slot
from ftrun.snapshots.store import Part, SlotStore

_MEMORY_SHARE = 0.5  # of what is free; a node's own snapshots and its training come first
_MAX_GREETINGS = 16  # under way at once
_RETRY_S, _WARN_AFTER_S = 1.0, 30.0
_LONGEST_COPY_S = 15.0  # for the Checkpointer, whose snapshots are far cheaper than their copies
_LONGEST_PAUSE_S = 600.0
_LARGE_BYTES = 32 << 20  # anything less has long arrived when the next snapshot is due


class PeerCopies:
    """This node's two links in the ring of copies, by which a snapshot survives the loss of its node.

    `own` holds this node's snapshots, and `held` the copies of the previous node's.
    """

    def __init__(self, member: str, address: str, reporter: Reporter, own: SlotStore) -> None:
        """Reserve a port, or raise OSError. Nothing listens there until the ranks turn out to take snapshots."""
        self._reporter, self._identity, self._own = reporter, Identity(), own
        self._listener = _bound_to(address)
        self.me = Peer(member=member, address=address, port=self._listener.getsockname()[1], key=self._identity.key)
        self.held = SlotStore()
        self.owner = ""  # of what is held
        self._seat: Seat | None = None
        self._purpose, self._world_size = b"", 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._failing_since: float | None = None
        self._retry_at = 0.0
        self._pause_s = 0.0  # after the last copy, which was slow
        self._receiving = asyncio.Lock()  # a connection that was given up may still be delivering

    def begin(self, plan: Plan, seat: Seat) -> None:
        self.held.keep_only(plan.snapshot)
        self._seat, self._purpose, self._world_size = seat, f"{plan.job} {plan.generation}".encode(), plan.world_size
        self.owner = seat.copies_from.member if seat.copies_from else ""
        self._failing_since, self._retry_at = None, 0.0

    def listen(self) -> None:
        if self._seat and self._seat.copies_from and not self._tasks:
            self._listener.listen(_MAX_GREETINGS)
            self._tasks.add(asyncio.create_task(self._accept(self._seat.copies_from)))

    async def end(self) -> None:
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def send(self, part: Part) -> bool:
        """Copy a snapshot to the next node. Returns False if the caller should try again later.

        A large snapshot's slots are marked as busy, so that the ranks put off a snapshot that would overwrite them.
        """
        peer = self._seat.copies_to if self._seat else None
        if peer is None:
            return True
        if time.monotonic() < self._retry_at:
            return False
        is_large, began_at = part.size_bytes >= _LARGE_BYTES, time.monotonic()
        try:
            with socket.socket(socket.AF_INET6 if ":" in peer.address else socket.AF_INET) as connection:
                link = CopyConnection(connection)
                await link.greet(peer, self._identity.secret_with(peer, self._purpose))
                for slot, _ in part if is_large else ():
                    slot.mark_busy(True)
                for slot, header in part:
                    await link.send(slot, header)
        except OSError as error:
            self._note_failure(peer, error)
            return isinstance(error, NoRoom)
        if (took_s := time.monotonic() - began_at) > _LONGEST_COPY_S and not part.header.is_autosave:
            # A slow spell passes, so the first pause is short. Copies that are always slow become rare.
            self._pause_s = min(max(4 * self._pause_s, _LONGEST_COPY_S), _LONGEST_PAUSE_S)
            self._retry_at = time.monotonic() + self._pause_s
            self._reporter.say_once(
                "copies of snapshots for the next node are slow, and would hold the snapshots up, so fewer are made"
            )
        else:
            self._pause_s = 0.0
            await asyncio.sleep(took_s * is_large)  # half of the network's time is left to the training
        self._failing_since = None
        return True

    def _note_failure(self, peer: Peer, error: OSError) -> None:
        now = time.monotonic()
        self._failing_since, self._retry_at = self._failing_since or now, now + _RETRY_S
        if isinstance(error, NoRoom) or now - self._failing_since > _WARN_AFTER_S:
            self._reporter.say_once(
                f"WARNING: cannot copy snapshots to the agent at {peer.address}, port {peer.port} "
                f"({os.strerror(error.errno) if error.errno else error}); "
                "if this node is lost, the job goes back to the disk"
            )

    async def _accept(self, peer: Peer) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            if len(self._tasks) > _MAX_GREETINGS:
                connection.close()
                continue
            task = asyncio.create_task(self._receive(connection, peer))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _receive(self, connection: socket.socket, peer: Peer) -> None:
        with connection, suppress(OSError):  # the sender says what is wrong
            link = CopyConnection(connection)
            await link.admit(self._identity.secret_with(peer, self._purpose))
            async with self._receiving:
                while True:
                    await link.receive(self._slot_for)

    def _slot_for(self, header: Header) -> Slot | None:
        """The slot for an arriving copy, which replaces that rank's older one. None refuses the copy."""
        if not header.rank < header.world_size == self._world_size:
            return None

        def worth(slot: Slot) -> float:
            held = slot.header()
            return -1 if held is None or held.step >= header.step else held.step

        slot = min(self.held.of(header.rank), key=worth)
        more_bytes = HEADER_BYTES + header.size_bytes - os.fstat(slot.fd).st_size
        # This node's ranks have been promised two snapshots each, of about that size, and may not have taken them yet.
        promised_bytes = SLOTS_PER_RANK * (self._seat.nproc if self._seat else 0) * header.size_bytes
        owed_bytes = max(0, promised_bytes - sum(os.fstat(own.fd).st_size for own in self._own))
        return slot if more_bytes <= max(0, _MEMORY_SHARE * (available_bytes() - owed_bytes)) else None


def _bound_to(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setblocking(False)
    # A name may resolve to loopback on its own machine.
    listener.bind((address if is_loopback(address) else "", 0))
    return listener
