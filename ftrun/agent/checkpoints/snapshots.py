"""The agent's side of the Checkpointer: it owns the memory, and writes it out when the ranks no longer can."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ftrun.agent.reporting.reporter import Reporter
from ftrun.decoding import MALFORMED
from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.protocol.records import Plan, Seat
from ftrun.snapshots.slot import AGENT_VARIABLE, OPTIONAL, SLOTS_PER_RANK, Header, Hello, Occasion, Slot, Welcome
from ftrun.snapshots.staging import Staging, own_checkpoints

WRITE_TIMEOUT_S = 600.0
_LOOK_TIMEOUT_S = 20.0
_HELLO_TIMEOUT_S = 60.0
_MAX_UNFINISHED_LOADS = 2  # the first may have been cut short by something else

Snapshot = list[tuple[Slot, Header]]  # this node's part, by rank


class Snapshots:
    """`claim` takes a folder for this job, or says whose it is."""

    def __init__(
        self,
        folder: Path | None,
        reporter: Reporter,
        claim: Callable[[Path], Awaitable[str | None]],
    ) -> None:
        self.folder = folder  # without --checkpoint-dir, that of the first Checkpointer to write, or else to greet
        self.failure: str | None = None  # why the last snapshot was lost, if this job has committed no other
        self._named_folder, self._folder_is_final = folder, folder is not None
        self._reporter, self._claim = reporter, claim
        self._mount = OffLoop(str(folder or "the Checkpointer's folder"))
        self._slots: dict[int, list[Slot]] = {}
        self._ranks = range(0)
        self._writer: tuple[str, int] | None = None  # the job and the generation
        self._found_ids: set[str] | None = None  # of the checkpoints that were there before this job wrote
        self._has_committed = False
        self._claimed: set[Path] = set()  # these three in this generation
        self._writers: set[int] = set()
        self._loaded: set[str] = set()
        self._serving: asyncio.Task[None] | None = None
        self._launched_at = 0.0

    async def begin(self, plan: Plan, seat: Seat, restored: Callable[[str], None]) -> dict[str, str]:
        """Before the ranks start. Returns what their environment needs. `restored` hears what they load."""
        self._ranks, self._launched_at = range(seat.first_rank, seat.first_rank + seat.nproc), time.time()
        if plan.snapshot is None:
            self.release()
        for slot in (slot for slots in self._slots.values() for slot in slots):
            if (header := slot.header()) and header.step != plan.snapshot:
                slot.forget()  # this generation will come to that step by its own way
        self._writer, self._claimed, self._writers, self._loaded = (plan.job, plan.generation), set(), set(), set()
        if plan.generation and (staging := self._staging()):
            with suppress(OSError):  # rank 0 tries again, and says what is wrong
                await self._mount.call(staging.fence, _LOOK_TIMEOUT_S)
        name = f"{'' if self._named_folder else OPTIONAL}ftrun-{os.urandom(16).hex()}"
        try:
            listener = _listen(name)
        except OSError:
            if self._named_folder:
                raise
            return {AGENT_VARIABLE: name}  # a rank that finds nobody there does without snapshots
        named = os.fsencode(self._named_folder) if self._named_folder else None
        welcome = Welcome(named, plan.job, seat.nproc, plan.snapshot)
        self._serving = asyncio.create_task(self._serve(listener, plan.generation, welcome, restored))
        return {AGENT_VARIABLE: name}

    def _staging(self) -> Staging | None:
        return Staging(self.folder, *self._writer) if self.folder and self._writer else None

    async def _serve(
        self, listener: socket.socket, generation: int, welcome: Welcome, restored: Callable[[str], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        with listener:
            while True:
                link, _ = await loop.sock_accept(listener)
                with link, suppress(OSError, asyncio.TimeoutError, *MALFORMED):
                    _, uid, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                    if uid != os.geteuid():
                        continue
                    data = await asyncio.wait_for(loop.sock_recv(link, 16384), _HELLO_TIMEOUT_S)
                    hello = msgspec.json.decode(data, type=Hello)
                    if hello.generation == generation and hello.rank in self._ranks:
                        rival, slots = await self._answer(hello, restored)
                        answer = msgspec.json.encode(replace(welcome, rival=rival))
                        socket.send_fds(link, [answer], [slot.fd for slot in slots])

    async def _answer(self, hello: Hello, restored: Callable[[str], None]) -> tuple[str | None, list[Slot]]:
        folder = Path(os.fsdecode(hello.folder)) if hello.folder else self._named_folder
        if folder is None:
            return None, []
        if hello.restored is not None:
            # Another folder may hold a teacher's weights, and a load after the first step is an evaluation's.
            is_resume = (folder == self.folder or not self._folder_is_final) and hello.rank not in self._writers
            if is_resume and hello.restored not in self._loaded:
                self._loaded.add(hello.restored)
                restored(hello.restored)
            return None, []
        if hello.claim and (rival := await self._take(folder)):
            return rival, []
        self.folder = self.folder or folder
        if folder != self.folder or hello.rank in self._writers:
            return None, []
        if hello.claim:
            self._writers.add(hello.rank)
        if hello.rank not in self._slots:
            self._slots[hello.rank] = [Slot() for _ in range(SLOTS_PER_RANK)]
        return None, self._slots[hello.rank]

    async def _take(self, folder: Path) -> str | None:
        if folder in self._claimed:
            return None
        with suppress(OSError):  # rank 0 is about to write there, and says what is wrong
            if rival := await self._claim(folder):
                return rival
        self._claimed.add(folder)
        if not self._folder_is_final:  # an earlier Checkpointer may only have read, as of a teacher's weights
            self.folder, self._folder_is_final = folder, True
        if folder == self.folder and self._found_ids is None:
            self._found_ids = await self._ids_in(folder)
        return None

    async def _ids_in(self, folder: Path) -> set[str]:
        with suppress(OSError):
            return {saved.id for saved in await self._mount.call(lambda: own_checkpoints(folder), _LOOK_TIMEOUT_S)}
        return set()

    def end(self) -> None:
        """Once the ranks are gone."""
        if self._serving:
            self._serving.cancel()
            self._serving = None
        for snapshot in self._complete():
            self._has_committed |= any(header.has_committed for _, header in snapshot)
            if any(header.unfinished_loads >= _MAX_UNFINISHED_LOADS for _, header in snapshot):
                step = snapshot[0][1].step
                self._reporter.say(f"WARNING: step {step} in memory twice failed to load; going back to the disk")
                self.release()
                return

    def steps(self) -> tuple[int, ...]:
        return tuple(snapshot[0][1].step for snapshot in self._complete())

    def taken_at(self, step: int) -> float | None:
        return next((snapshot[0][1].taken_at for snapshot in self._complete() if snapshot[0][1].step == step), None)

    def all_taken_after(self, moment: float) -> bool:
        times = [snapshot[0][1].taken_at for snapshot in self._complete()]
        return min((at for at in times if at >= self._launched_at), default=0) > moment

    def _complete(self) -> list[Snapshot]:
        """Newest first."""
        by_id: dict[str, Snapshot] = {}
        for rank, slots in sorted(self._slots.items()):
            for slot in slots:
                if (header := slot.header()) and header.rank == rank:
                    by_id.setdefault(header.id, []).append((slot, header))
        whole = (
            snapshot for snapshot in by_id.values() if [header.rank for _, header in snapshot] == list(self._ranks)
        )
        return sorted(whole, key=lambda checkpoint: checkpoint[0][1].step, reverse=True)

    async def persist(self, hurry: Callable[[], bool], planned: bool = False) -> None:
        """Write this node's part to disk, and free the memory. Unless the stop was `planned`, nothing is deleted."""
        snapshots, staging = self._complete(), self._staging()
        if staging is None or hurry() or not snapshots:
            self.release()
        else:
            await self._write(staging, snapshots, "unproven" if planned else "failure", hurry)
        if self.failure and staging and not hurry():
            self._has_committed |= bool(await self._ids_in(staging.root) - (self._found_ids or set()))
        if self._has_committed:
            self.failure = None

    async def _write(
        self, staging: Staging, snapshots: list[Snapshot], occasion: Occasion, hurry: Callable[[], bool]
    ) -> None:
        self.failure = None
        slots, self._slots = self._slots, {}  # the thread may outlast our patience, so they are its to close

        def write() -> Path | None:
            try:
                if not (self._named_folder or staging.root.exists()):  # the script's own, which it has cleared away
                    return None
                return _write_newest(staging, snapshots, occasion)
            finally:
                _close(slots)

        writing = asyncio.create_task(self._mount.call(write, WRITE_TIMEOUT_S))
        while not (writing.done() or hurry()):
            await asyncio.wait([writing], timeout=0.1)
        try:
            if not writing.cancel() and (path := writing.result()):
                self._has_committed = True
                self._reporter.say(f"saved {path.name} from memory")
        except OSError as error:
            self.failure = f"cannot save the snapshot in memory to {staging.root}: {error.strerror or error}"
            self._reporter.say(self.failure)

    def release(self) -> None:
        _close(self._slots)
        self._slots = {}


def _listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def _write_newest(staging: Staging, snapshots: list[Snapshot], occasion: Occasion) -> Path | None:
    """Another node may lack our newest, so the one before is written too, unless the newest has been committed."""
    for snapshot in snapshots:
        first = replace(snapshot[0][1], occasion=occasion)
        if staging.has_reached(first):
            return None
        try:
            for slot, header in snapshot:
                staging.add_slot(slot, replace(header, occasion=occasion))
        except FileNotFoundError:
            if staging.has_reached(first):  # our ranks had written their part, and another node has just committed
                return None
            raise
        if path := staging.commit(first):
            return path
    return None


def _close(slots: dict[int, list[Slot]]) -> None:
    for of_one_rank in slots.values():
        for slot in of_one_rank:
            slot.close()
