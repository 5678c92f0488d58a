"""What the Checkpointer's restore() does: it loads the snapshot in memory, or else a checkpoint from the disk."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from ftrun.errors import UsageError
from ftrun.snapshots.staging import own_checkpoints, read_saved
from ftrun.worker.saving.checkpointer.checks import Checks, Digests
from ftrun.worker.saving.checkpointer.choice import choose_checkpoint
from ftrun.worker.saving.checkpointer.folder import CheckpointFolder
from ftrun.worker.saving.checkpointer.passes import Passes
from ftrun.worker.saving.checkpointer.sources import Disk, Memory
from ftrun.worker.saving.checkpointer.state import State, set_random_state
from ftrun.worker.saving.peers import Peers, ask_agent, warn


@dataclass(frozen=True)
class StartingPoint:
    """The state that training starts from, as far as the later saves need to know it."""

    step: int = 0
    is_unproven: bool = False  # the job has failed with this state, so it may be the cause
    slot_index: int = 0  # of the slot that holds it, which the next snapshot must spare
    unsaved_s: float | None = 0.0  # how far the disk lags behind it, or None if the disk has no checkpoint at all


class Restorer:
    """Loads the newest state into the script's objects. All ranks call `restore` together, and only once."""

    def __init__(self, folder: CheckpointFolder, state: State, peers: Peers, checks: Checks, passes: Passes) -> None:
        self._folder, self._state, self._peers, self._checks, self._passes = folder, state, peers, checks, passes

    def restore(self) -> StartingPoint:
        try:
            return self._from_memory() or self._from_disk()
        finally:
            while self._folder.offered:
                self._folder.offered.pop().close()

    def _from_memory(self) -> StartingPoint | None:
        """Load the snapshot that the agent names. Returns None unless every rank has its part of it."""
        folder, peers = self._folder, self._peers
        wanted = folder.agent.resume_step if folder.agent else None
        headers = [slot.header() for slot in folder.offered]
        held = next(((i, header) for i, header in enumerate(headers) if header and header.step == wanted), None)
        if peers.on_any_rank(held is None) or held is None:
            return None
        index, header = held
        slot = folder.offered[index]
        # If the load kills this rank, the count stays raised, and the agent drops a snapshot that does so twice.
        slot.seal(replace(header, unfinished_loads=header.unfinished_loads + 1))
        step = self._load(Memory(slot, header, peers))
        slot.seal(replace(header, unfinished_loads=0))
        self._checks.compare_next_steps(slot)
        has_checkpoint = peers.from_first(lambda: bool(own_checkpoints(folder.path)))
        ask_agent(peers.rank, folder.path, restored="")
        unsaved_s = header.unsaved_s if has_checkpoint else None
        return StartingPoint(step, is_unproven=True, slot_index=index, unsaved_s=unsaved_s)

    def _from_disk(self) -> StartingPoint:
        folder, peers = self._folder, self._peers
        path = peers.from_first(
            lambda: choose_checkpoint(folder.path, is_addressed=folder.is_addressed, is_named=folder.is_named)
        )
        if path is None:
            self._checks.note_start(self._state.flatten(0, peers.size, None).trained, {})
            return StartingPoint()
        disk = Disk(path, peers.rank)
        step = self._load(disk)
        saved = peers.from_first(lambda: read_saved(path))
        if peers.rank == 0 and disk.world_size != peers.size and (names := self._state.tied_to_ranks(disk.differing)):
            warn(
                f"{path.name} is from a world of {disk.world_size}, and this one is of {peers.size}. Each rank "
                f"saved its own {', '.join(map(repr, names))}; if that is a position in the data, samples may now be "
                'skipped or repeated. See "Data in a world of another size" in ftrun\'s docs/checkpointer.md'
            )
        is_in_folder = path.parent.resolve() == folder.path.resolve()
        ask_agent(peers.rank, folder.path, restored=path.name if is_in_folder else str(path))
        return StartingPoint(step, is_unproven=bool(saved and not saved.is_regular))

    def _load(self, source: Disk | Memory) -> int:
        own = source.outline()
        if own.get("own_keys") and own["world_size"] != self._peers.size:
            raise UsageError(
                f"each of {own['world_size']} ranks saved its own {min(own['own_keys'])}, which cannot be shared out "
                f"among {self._peers.size}; run with {own['world_size']} ranks, or make it a DTensor"
            )
        states, targets = self._state.prepare(own)
        source.fill(targets)
        self._state.apply(states)
        flat = self._state.flatten(0, self._peers.size, None)  # on all ranks, since a state_dict() may be a collective
        digests: Digests = own.get("digests", {}) if own["world_size"] == self._peers.size else {}
        self._checks.note_start(flat.trained, {key: it for key, it in digests.items() if self._state.has(key)})
        if self._peers.rank < own["world_size"]:  # a new rank keeps its own seed
            set_random_state(own["random"], flat.gpus)
        self._passes.resume(own.get("ended_passes"))
        return int(own["step"])
