"""The agent's side of snapshots: it owns the memory, and writes it out when the ranks no longer can."""

from __future__ import annotations

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from ftrun.agent.checkpoints import snapshot_socket
from ftrun.agent.checkpoints.autosave import AutosaveMemory
from ftrun.agent.reporting.reporter import Reporter
from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.protocol.records import Peer, Plan, Seat
from ftrun.settings import Settings
from ftrun.snapshots.packing import remove_scratch
from ftrun.snapshots.slot import AGENT_VARIABLE, OPTIONAL, Claimant, Hello, Occasion, Report, Slot, Welcome
from ftrun.snapshots.staging import Staging, own_checkpoints
from ftrun.snapshots.store import Part, SlotStore, borrow, merged, write_newest

if TYPE_CHECKING:
    from ftrun.agent.checkpoints.peer_copies import PeerCopies

WRITE_TIMEOUT_S = 600.0
_LOOK_TIMEOUT_S = 20.0
_MAX_UNFINISHED_LOADS = 2  # the first may have been cut short by something else
_LOOK_EVERY_S, _ROOM_EVERY_S = 0.1, 2.0
_ASSUMED_BYTES_PER_S = 100e6  # of the disk, until a write has been timed


class Listener(Protocol):
    """Hears which state the ranks have restored. `ResumeWatch` is the one that does."""

    def restored(self, name: str) -> None: ...
    def autosave_restored(self, source: str, saved_at: float | None) -> None: ...


class Snapshots:
    """Owns the memory in which this node's ranks put their snapshots, so that it outlives them.

    It hands the slots to the ranks of each generation, has snapshots copied to a peer, and writes them to disk when the
    ranks ask for that or cannot resume from memory. `claim` takes a folder for this job, or says whose it is.
    """

    def __init__(
        self, settings: Settings, reporter: Reporter, claim: Callable[[Path, Claimant], Awaitable[str | None]]
    ) -> None:
        folder = settings.checkpoint_dir
        self.folder = folder  # without --checkpoint-dir, that of the first Checkpointer to write, or else to greet
        self.failure: str | None = None  # why the last snapshot was lost, if this job has committed no other
        self._named_folder, self._folder_is_final = folder, folder is not None
        self._settings, self._reporter, self._claim = settings, reporter, claim
        self._mount = OffLoop(str(folder or "the Checkpointer's folder"))
        self._disk = OffLoop("the folder for snapshots")
        self._slots, self._autosave = SlotStore(), AutosaveMemory(reporter)
        self._copies: PeerCopies | None = None
        self._own_folders: list[Path] = []  # that were made for a script's own loop
        self.own_loops_step: int | None = None  # of the last autosave that was written there
        self._ranks = range(0)
        self._writer: tuple[str, int] | None = None  # the job and the generation
        self._found_ids: set[str] | None = None  # of the checkpoints that were there before this job wrote
        self._has_committed = self._has_checkpointer = False
        self._claimed: set[Path] = set()  # these three in this generation
        self._writers: set[int] = set()
        self._loaded: set[str] = set()
        self._serving: asyncio.Task[None] | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._launched_at = self._room_due_at = 0.0
        self.cannot_write = False  # a snapshot to disk, as far as can be told without trying
        self._bytes_per_s = _ASSUMED_BYTES_PER_S

    def offer_copies(self, member: str, address: str) -> Peer | None:
        """Reserve a port for a peer's copies, and return how to reach it. Returns None if that fails."""
        from ftrun.agent.checkpoints.peer_copies import PeerCopies  # one node can do without its imports

        with suppress(OSError):
            self._copies = PeerCopies(member, address, self._reporter, self._slots)
        return self._copies.me if self._copies else None

    async def begin(self, plan: Plan, seat: Seat, listener: Listener) -> dict[str, str]:
        """Open the socket for a generation's ranks, before they start. Returns the variables for their environment.

        `listener` hears what they load.
        """
        self._ranks, self._launched_at = range(seat.first_rank, seat.first_rank + seat.nproc), time.time()
        self._slots.keep_only(plan.snapshot)
        if self._copies:
            self._copies.begin(plan, seat)
        self._writer, self._claimed, self._writers, self._loaded = (plan.job, plan.generation), set(), set(), set()
        if plan.generation and (staging := self._staging()):
            with suppress(OSError):  # rank 0 tries again, and says what is wrong
                await self._mount.call(staging.fence, _LOOK_TIMEOUT_S)
        name = f"{'' if self._named_folder else OPTIONAL}ftrun-{os.urandom(16).hex()}"
        try:
            socket = snapshot_socket.listen(name)
        except OSError:
            if self._named_folder:
                raise
            return {AGENT_VARIABLE: name}  # a rank that finds nobody there does without snapshots
        welcome = Welcome(
            folder=os.fsencode(self._named_folder) if self._named_folder else None,
            job=plan.job,
            local_ranks=seat.nproc,
            resume_step=plan.snapshot,
            first_rank=seat.first_rank,
            nodes=f"{plan.config.min_nodes}:{plan.config.max_nodes}x{seat.nproc}",
            start_from=os.fsencode(self._settings.resume_from),
        )
        answer = partial(self._answer, welcome, listener)
        self._serving = asyncio.create_task(snapshot_socket.serve(socket, plan.generation, self._ranks, answer))
        return {AGENT_VARIABLE: name}

    def _staging(self) -> Staging | None:
        return Staging(self.folder, *self._writer) if self.folder and self._writer else None

    async def _answer(self, welcome: Welcome, listener: Listener, hello: Hello) -> tuple[Welcome, list[Slot]]:
        folder = Path(os.fsdecode(hello.folder)) if hello.folder else None
        if hello.autosave:
            rival, has_slots = await self._answer_autosave(hello.autosave, folder, listener)
        else:
            rival, has_slots = await self._answer_checkpointer(hello, folder or self._named_folder, listener)
        if has_slots and self._keeping is None:
            self._keeping = asyncio.create_task(self._keep_safe())
        return self._autosave.tell(replace(welcome, rival=rival)), self._slots.of(hello.rank) if has_slots else []

    async def _answer_autosave(
        self, report: Report, folder: Path | None, listener: Listener
    ) -> tuple[str | None, bool]:
        """Handle a report from --autosave.

        Returns the job that owns the folder, if another does, and whether the rank gets slots.
        """
        self._autosave.hear(report, self._writer[1] if self._writer else 0)
        if report.resumed_from:
            listener.autosave_restored(report.resumed_from, report.saved_at)
        if folder is None or self._has_checkpointer:
            return None, False
        if rival := await self._take(folder, "own loop" if report.is_own_loop else "framework"):
            return rival, False
        if folder not in self._autosave.folders:
            self._autosave.folders.append(folder)
            self._own_folders += [folder] * report.is_own_loop
        return None, True

    async def _answer_checkpointer(
        self, hello: Hello, folder: Path | None, listener: Listener
    ) -> tuple[str | None, bool]:
        """Handle a Checkpointer's Hello. Returns the same as `_answer_autosave`."""
        if folder is None:
            return None, False
        if hello.restored is not None:
            # Another folder may hold a teacher's weights, and a load after the first step is an evaluation's.
            is_resume = (folder == self.folder or not self._folder_is_final) and hello.rank not in self._writers
            if is_resume and hello.restored not in self._loaded:
                self._loaded.add(hello.restored)
                listener.restored(hello.restored)
            return None, False
        if hello.claim:
            if rival := await self._take(folder, "Checkpointer"):
                return rival, False
            await self._adopt(folder)
        self.folder = self.folder or folder
        # A rank's slots go to one saver only: not to a Checkpointer of another folder, to a second one in the same
        # rank, or to any while --autosave has them.
        if folder != self.folder or hello.rank in self._writers or self._autosave.folders:
            return None, False
        if hello.claim:
            self._writers.add(hello.rank)
        self._has_checkpointer = True
        return None, True

    async def _take(self, folder: Path, claimant: Claimant) -> str | None:
        """Claim the folder, once in each generation. If another job owns it, return that job in words."""
        if folder not in self._claimed:
            with suppress(OSError):  # rank 0 is about to write there, and says what is wrong
                if rival := await self._claim(folder, claimant):
                    return rival
            self._claimed.add(folder)
        return None

    async def _adopt(self, folder: Path) -> None:
        """Make this the job's folder if it is the first that a Checkpointer writes to, and note what it holds."""
        if not self._folder_is_final:  # an earlier Checkpointer may only have read, as of a teacher's weights
            self.folder, self._folder_is_final = folder, True
        if folder == self.folder and self._found_ids is None:
            self._found_ids = await self._ids_in(folder)

    async def _ids_in(self, folder: Path) -> set[str]:
        with suppress(OSError):
            return {saved.id for saved in await self._mount.call(lambda: own_checkpoints(folder), _LOOK_TIMEOUT_S)}
        return set()

    async def _keep_safe(self) -> None:
        """While the ranks run: each new snapshot goes to the peer, and some go to the disk."""
        copied = written = ""
        if self._copies:
            self._copies.listen()
        while self._copies or self._settings.autosave:
            await asyncio.sleep(_LOOK_EVERY_S)
            parts = self._complete()
            if self._copies and parts and (newest := parts[0].header.id) != copied:
                copied = newest if await self._copies.send(parts[0]) else copied
            if (part := next((part for part in parts if part.header.for_disk), None)) and part.header.id != written:
                written = part.header.id
                await self._write([part], part.header.occasion, lambda: False)
            if self._copies and parts and time.monotonic() > self._room_due_at:
                self._room_due_at = time.monotonic() + _ROOM_EVERY_S
                self.cannot_write = await self._cannot_write(parts[0])
            for slot, header in (pair for part in parts for pair in part):
                if slot.is_busy and slot.still_holds(header):
                    slot.mark_busy(False)

    async def _cannot_write(self, part: Part) -> bool:
        """Whether writing this snapshot to disk is likely to fail. A quota shows only once a write has failed."""
        folder, header = self._autosave.folders[-1] if self.are_autosaves else self.folder, part.header
        with suppress(OSError):
            usage = await self._mount.call(partial(shutil.disk_usage, folder or "."), _ROOM_EVERY_S)
            if usage.total and usage.free < part.size_bytes * header.world_size / len(part):
                return True
        return bool(self.failure) or any(header.has_failed_to_write for _, header in part)

    async def end(self) -> None:
        """Stop serving, once the ranks are gone. If a snapshot has twice failed to load, drop what is in memory."""
        tasks = [task for task in (self._serving, self._keeping) if task and task.cancel()]
        self._serving = self._keeping = None
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._copies:
            await self._copies.end()
        if self._settings.autosave and self._writer:
            remove_scratch(*self._writer)
        for snapshot in self._complete():
            self._has_committed |= any(header.has_committed for _, header in snapshot)
            if any(header.unfinished_loads >= _MAX_UNFINISHED_LOADS for _, header in snapshot):
                step = snapshot.header.step
                self._reporter.say(f"WARNING: step {step} in memory twice failed to load; going back to the disk")
                self.release()
                return

    def steps(self) -> tuple[int, ...]:
        return tuple(snapshot.header.step for snapshot in self._complete())

    @property
    def are_autosaves(self) -> bool:
        return bool(self._autosave.folders)

    @property
    def copies_of(self) -> str:
        return self._copies.owner if self._copies and self._copies.held.parts() else ""

    def write_s(self) -> float:
        """An estimate of how long it takes to write the newest snapshot to disk."""
        return sum(part.size_bytes for part in self._complete()[:1]) / self._bytes_per_s

    def taken_at(self, step: int) -> float | None:
        return next((snapshot.header.taken_at for snapshot in self._complete() if snapshot.header.step == step), None)

    def all_taken_after(self, moment: float) -> bool:
        """Whether this generation has taken snapshots, and all that are left were taken after that moment."""
        times = [snapshot.header.taken_at for snapshot in self._complete()]
        return min((at for at in times if at >= self._launched_at), default=0) > moment

    def _complete(self) -> list[Part]:
        """The snapshots that all of this node's ranks have finished, the newest first."""
        return [part for part in self._slots.parts() if [header.rank for _, header in part] == list(self._ranks)]

    async def persist(self, hurry: Callable[[], bool], planned: bool = False, with_copies: bool = False) -> None:
        """Write this node's part to disk, and free the memory. Unless the stop was `planned`, nothing is deleted."""
        parts = merged(self._complete(), self._copies.held.parts() if self._copies and with_copies else [])
        if parts and not hurry():
            await self._write(parts, "unproven" if planned else "failure", hurry)
        self.release(with_copies)
        if self.failure and self.folder and not hurry():
            self._has_committed |= bool(await self._ids_in(self.folder) - (self._found_ids or set()))
        if self._has_committed or self.are_autosaves:
            self.failure = None

    async def succeeded(self) -> None:
        """Clear away the autosaves of a job that has succeeded, so that nothing ever resumes from them."""
        with suppress(OSError):
            if any(map(self._autosave.is_finished, self._complete()[:1])):
                self.release()
            if self.are_autosaves:  # on every node, so as to outwait its own last write
                await self._disk.call(self._autosave.clear_up, WRITE_TIMEOUT_S)

    async def remove_own_folders(self) -> None:
        """Remove the folders that were made for a script's own loop, if they are empty."""
        for folder in self._own_folders:
            with suppress(OSError):
                await self._disk.call(folder.rmdir, _LOOK_TIMEOUT_S)
                await self._disk.call(folder.parent.rmdir, _LOOK_TIMEOUT_S)

    async def _write(self, parts: list[Part], occasion: Occasion, hurry: Callable[[], bool]) -> None:
        """Write the newest of these snapshots to disk. The wait for that ends early once `hurry` returns True."""
        self.failure = None
        borrowed, staging = list(map(borrow, parts)), self._staging()

        def write() -> Path | None:
            began_at, allowed = time.monotonic(), list(filter(self._autosave.may_write, borrowed))
            is_cleared_away = not (self._named_folder or (staging and staging.root.exists()))  # by the script
            if is_cleared_away and not self.are_autosaves:
                return None
            path = write_newest(allowed, staging, occasion)
            if self._own_folders and allowed:
                self.own_loops_step = allowed[0].header.step
            if occasion == "regular":
                self._bytes_per_s = max(borrowed[0].size_bytes, 1) / (time.monotonic() - began_at)
            return path

        writing = asyncio.create_task(self._disk.call(write, WRITE_TIMEOUT_S))
        while not (writing.done() or hurry()):
            await asyncio.wait([writing], timeout=0.1)
        try:
            if not writing.cancel() and (path := writing.result()):
                self._has_committed = True
                self._reporter.say(f"saved {path.name} from memory")
        except OSError as error:
            folder = self._autosave.folders[-1] if self.are_autosaves else self.folder
            self.failure = f"cannot save the snapshot in memory to {folder}: {error.strerror or error}"
            (self._reporter.say_once if occasion == "regular" else self._reporter.say)(self.failure)

    def release(self, with_copies: bool = True) -> None:
        """Free the memory of this node's snapshots and, with `with_copies`, that of its peer's too."""
        self._slots.release()
        if self._copies and with_copies:
            self._copies.held.release()
