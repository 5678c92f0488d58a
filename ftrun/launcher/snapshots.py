"""The agent's side of the Checkpointer: it owns the memory, and writes it out when the ranks no longer can."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from ftrun.checkpoint.slot import AGENT_VARIABLE, SLOTS_PER_RANK, Header, Hello, Slot, Welcome
from ftrun.checkpoint.staging import Staging
from ftrun.decoding import MALFORMED
from ftrun.launcher.narrator import Narrator
from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.records import Plan, Seat

WRITE_TIMEOUT_S = 600.0
_FENCE_TIMEOUT_S = 20.0
_HELLO_TIMEOUT_S = 60.0
_MAX_UNFINISHED_LOADS = 2  # the first may have been cut short by something else

Snapshot = list[tuple[Slot, Header]]  # this node's part, by rank


class Snapshots:
    def __init__(self, folder: Path, narrator: Narrator) -> None:
        self._folder, self._narrator = folder, narrator
        self._mount = OffLoop(str(folder))
        self._slots: dict[int, list[Slot]] = {}
        self._ranks = range(0)
        self._staging: Staging | None = None
        self._serving: asyncio.Task[None] | None = None
        self._launched_at = 0.0

    async def begin(self, plan: Plan, seat: Seat) -> dict[str, str]:
        """Before a generation's ranks start. Returns what their environment needs."""
        self._ranks, self._launched_at = range(seat.first_rank, seat.first_rank + seat.nproc), time.time()
        if plan.snapshot is None:
            self.release()
        for slot in (slot for slots in self._slots.values() for slot in slots):
            if (header := slot.header()) and header.step != plan.snapshot:
                slot.forget()  # this generation will come to that step by its own way
        self._staging = Staging(self._folder, plan.job, plan.generation)
        if plan.generation:
            with suppress(OSError):  # rank 0 tries again, and says what is wrong
                await self._mount.call(self._staging.fence, _FENCE_TIMEOUT_S)
        name = f"ftrun-{os.urandom(16).hex()}"
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        welcome = Welcome(os.fsencode(self._folder), plan.job, seat.nproc, plan.snapshot)
        self._serving = asyncio.create_task(self._serve(listener, plan.generation, welcome))
        return {AGENT_VARIABLE: name}

    async def _serve(self, listener: socket.socket, generation: int, welcome: Welcome) -> None:
        loop, served = asyncio.get_running_loop(), set[int]()
        with listener:
            while True:
                link, _ = await loop.sock_accept(listener)
                with link, suppress(OSError, asyncio.TimeoutError, *MALFORMED):
                    _, uid, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                    if uid != os.geteuid():
                        continue
                    data = await asyncio.wait_for(loop.sock_recv(link, 1024), _HELLO_TIMEOUT_S)
                    hello = msgspec.json.decode(data, type=Hello)
                    if hello.generation != generation or hello.rank not in self._ranks:
                        continue
                    if hello.rank not in self._slots:
                        self._slots[hello.rank] = [Slot() for _ in range(SLOTS_PER_RANK)]
                    fds = [] if hello.rank in served else [slot.fd for slot in self._slots[hello.rank]]
                    served.add(hello.rank)
                    socket.send_fds(link, [msgspec.json.encode(welcome)], fds)

    def end(self) -> None:
        """Once the ranks are gone."""
        if self._serving:
            self._serving.cancel()
            self._serving = None
        for snapshot in self._complete():
            if any(header.unfinished_loads >= _MAX_UNFINISHED_LOADS for _, header in snapshot):
                step = snapshot[0][1].step
                self._narrator.say(f"WARNING: step {step} in memory twice failed to load; going back to the disk")
                self.release()
                return

    def steps(self) -> tuple[int, ...]:
        return tuple(snapshot[0][1].step for snapshot in self._complete())

    def taken_at(self, step: int) -> float | None:
        return next((each[0][1].taken_at for each in self._complete() if each[0][1].step == step), None)

    def all_taken_after(self, moment: float) -> bool:
        times = [snapshot[0][1].taken_at for snapshot in self._complete()]
        return min((each for each in times if each >= self._launched_at), default=0) > moment

    def _complete(self) -> list[Snapshot]:
        """Newest first."""
        by_id: dict[str, Snapshot] = {}
        for rank, slots in sorted(self._slots.items()):
            for slot in slots:
                if (header := slot.header()) and header.rank == rank:
                    by_id.setdefault(header.id, []).append((slot, header))
        whole = (each for each in by_id.values() if [header.rank for _, header in each] == list(self._ranks))
        return sorted(whole, key=lambda each: each[0][1].step, reverse=True)

    async def persist(self, hurry: Callable[[], bool]) -> None:
        """Write this node's part to disk, and free the memory."""
        snapshots, staging = self._complete(), self._staging
        if not snapshots or staging is None or hurry():
            self.release()
            return
        slots, self._slots = self._slots, {}  # the thread may outlast our patience, so they are its to close

        def write() -> Path | None:
            try:
                return _write_newest(staging, snapshots)
            finally:
                _close(slots)

        writing = asyncio.create_task(self._mount.call(write, WRITE_TIMEOUT_S))
        while not (writing.done() or hurry()):
            await asyncio.wait([writing], timeout=0.1)
        try:
            if not writing.cancel() and (path := writing.result()):
                self._narrator.say(f"saved {path.name} from memory")
        except OSError as error:
            self._narrator.say(f"cannot save the snapshot in memory to {self._folder}: {error.strerror or error}")

    def release(self) -> None:
        _close(self._slots)
        self._slots = {}


def _write_newest(staging: Staging, snapshots: list[Snapshot]) -> Path | None:
    """Another node may lack our newest, so the one before is written too, unless the newest has been committed."""
    for snapshot in snapshots:
        first = snapshot[0][1]
        if staging.has_reached(first):
            return None
        try:
            for slot, header in snapshot:
                staging.add_slot(slot, header)
        except FileNotFoundError:
            if staging.has_reached(first):  # our ranks had written their part, and another node has just committed
                return None
            raise
        if path := staging.commit(first):
            return path
    return None


def _close(slots: dict[int, list[Slot]]) -> None:
    for each in slots.values():
        for slot in each:
            slot.close()
