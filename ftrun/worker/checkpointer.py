"""Snapshots in memory every few seconds, and plain DCP checkpoints on disk behind them."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ftrun.checkpoint.slot import SLOTS_PER_RANK, Header, Slot
from ftrun.checkpoint.staging import MARKER, Staging, own_checkpoints
from ftrun.errors import UsageError
from ftrun.node.memory import available_bytes
from ftrun.worker import heartbeat
from ftrun.worker.saving import layout
from ftrun.worker.saving.image import Image, write_directly
from ftrun.worker.saving.pace import Pace
from ftrun.worker.saving.peers import Peers, greet_agent, warn
from ftrun.worker.saving.sources import Disk, Memory
from ftrun.worker.saving.state import Flat, State, set_random_state

_MEMORY_SHARE = 0.8  # of what is free; the rest is the training's to grow into


class Checkpointer:
    """Saves and restores `state`, the step and the random generators. All ranks make the same calls.

        checkpointer = Checkpointer({"model": model, "optimizer": optimizer}, "checkpoints")
        for step in range(checkpointer.restore(), steps):
            train_one_step()
            checkpointer.step()
        checkpointer.save()

    Each value of `state` has `state_dict` and `load_state_dict`, or is a dict, a tensor or a `torch.Generator`.
    `directory` defaults to ftrun's `--checkpoint-dir`. A checkpoint goes there every `save_every_s` seconds, and the
    last `keep` stay.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        directory: str | os.PathLike[str] | None = None,
        *,
        save_every_s: float = 300.0,
        keep: int = 3,
    ) -> None:
        if not isinstance(keep, int) or keep < 1 or not save_every_s >= 0:
            raise UsageError("the Checkpointer's keep must be 1 or more, and its save_every_s 0 or more")
        self._save_every_s, self._keep = save_every_s, keep
        self._peers = Peers()
        self._state = State(state, self._peers.rank)
        self._join(directory)
        self._layout = layout.Layout()
        self._has_room = True
        self._step: int | None = None
        self._pace = Pace(0)
        self._written_at = time.monotonic()
        self._newest = 0  # an index into the images, as is the next
        self._being_written: int | None = None
        self._writer: threading.Thread | None = None
        self._write_error = ""

    def _join(self, directory: str | os.PathLike[str] | None) -> None:
        peers = self._peers
        agent, slots = greet_agent(peers.rank)
        agents_folder = Path(os.fsdecode(agent.folder)) if agent else None
        folder = agents_folder if directory is None else Path(directory).absolute()
        if folder is None:
            raise UsageError("give the Checkpointer a directory, or run the script with ftrun --checkpoint-dir")
        is_agents = agents_folder is not None and folder.resolve() == agents_folder.resolve()
        if agent and not is_agents:
            peers.warn(f"the Checkpointer's {folder} is not --checkpoint-dir, so its snapshots die with the ranks")
        self._under_agent = not peers.greatest(not (is_agents and slots))[0]
        self._resume_step = agent.resume_step if agent and self._under_agent else None
        self._local_ranks = agent.local_ranks if agent else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._images = [Image(slots[index] if self._under_agent else Slot()) for index in range(SLOTS_PER_RANK)]
        self._token, self._taken = peers.from_first(lambda: os.urandom(8).hex()), 0
        job, generation = (agent.job, int(os.environ["FTRUN_GENERATION"])) if agent else (self._token, 0)
        self._staging = Staging(folder, job, generation)
        try:
            peers.from_first(self._staging.open)
        except OSError as error:
            raise UsageError(f"the Checkpointer cannot write in {folder}: {error.strerror or error}") from None

    @torch.no_grad()
    def restore(self) -> int:
        """Load the newest state, if there is one. Returns the number of steps that it had done, or 0."""
        if self._step is not None:
            raise UsageError("call the Checkpointer's restore() only once, before the first step")
        headers = [image.slot.header() for image in self._images]
        held = next(((i, each) for i, each in enumerate(headers) if each and each.step == self._resume_step), None)
        if not self._peers.greatest(held is None)[0] and held:
            self._newest, header = held
            slot = self._images[self._newest].slot
            slot.seal(replace(header, unfinished_loads=header.unfinished_loads + 1))
            step = self._load(Memory(slot, header, self._peers))
            slot.seal(replace(header, unfinished_loads=0))
            # Crashes that come more often than saves must not keep the disk from ever catching up.
            self._written_at -= self._peers.from_first(self._age_of_disk_s)
        else:
            name = self._peers.from_first(self._choose_checkpoint)
            step = self._load(Disk(self._staging.root / name, self._peers.rank)) if name else 0
        self._step, self._pace = step, Pace(step)
        return step

    def step(self) -> None:
        """Count one step as done, and take a snapshot if one is due."""
        self._step = self._current_step() + 1
        heartbeat(self._step)
        if self._step >= self._pace.due_step:
            self._snapshot(to_disk=False)

    def save(self) -> Path:
        """Write a checkpoint of this moment, and wait until it is durable. Raises OSError if it cannot be."""
        step = self._current_step()
        self._await_writer()
        for index, image in enumerate(self._images):
            if (header := image.slot.header()) and header.step == step:
                image.slot.forget()  # nodes tell snapshots apart by their steps
                self._newest = 1 - index
        id_ = self._snapshot(to_disk=True)
        self._await_writer()
        if error := next(filter(None, self._peers.everyones(self._write_error)), None):
            raise OSError(error)
        return self._staging.root / self._peers.from_first(lambda: self._name_of(id_))

    def _current_step(self) -> int:
        if self._step is None:
            raise UsageError("call the Checkpointer's restore() before its step() or save()")
        return self._step

    def _choose_checkpoint(self) -> str | None:
        root = self._staging.root
        agreed = os.environ.get("FTRUN_RESUME_FROM") if self._under_agent else None
        own = Path(agreed).name if agreed and Path(agreed, MARKER).exists() else None
        own = own or next((each.path.name for each in own_checkpoints(root)), None)
        if agreed and not own:
            raise UsageError(f"{agreed} was not written by a Checkpointer; load it yourself, and use a new folder")
        self._staging.claim()
        return own

    def _age_of_disk_s(self) -> float:
        own = own_checkpoints(self._staging.root)
        return max(0.0, time.time() - (own[0].path / MARKER).stat().st_mtime) if own else self._save_every_s

    def _name_of(self, id_: str) -> str:
        for saved in own_checkpoints(self._staging.root):
            if saved.id == id_:
                return saved.path.name
        raise OSError(f"not all ranks' shards arrived in {self._staging.root}; all nodes must share that folder")

    def _load(self, source: Disk | Memory) -> int:
        own = source.outline()
        states, targets = self._state.prepare(own)
        source.fill(targets)
        self._state.apply(states)
        if self._peers.rank < own["world_size"]:  # a new rank keeps its own seed
            set_random_state(own["random"])
        return int(own["step"])

    @torch.no_grad()
    def _snapshot(self, to_disk: bool) -> str:
        peers, step = self._peers, self._current_step()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # work on any stream may still be changing the state
        self._pace.begin()
        flat = self._state.flatten(step, peers.size)
        objects = {key: layout.pickled(value) for key, value in flat.objects.items()}
        is_writing = bool(self._writer and self._writer.is_alive())
        wants_disk = time.monotonic() - self._written_at >= self._save_every_s
        # Past this point every rank has sealed the last snapshot, so the one before it may be overwritten.
        reshaped, busy, disk_due = peers.greatest(not self._layout.fits(flat, objects), is_writing, wants_disk)
        if not busy:
            self._being_written = None
        if reshaped:
            with self._pace.setting_up():
                self._plan(flat, objects)
        to_disk = to_disk or bool(disk_due and not busy)
        header = self._next_header(step)
        if self._has_room and (to_disk or self._under_agent):
            self._copy(header, flat, objects, to_disk)
        if not self._has_room and to_disk:
            write = functools.partial(write_directly, self._layout, flat.tensors, objects)
            self._write(header, lambda: self._staging.add(header, write, self._layout.metadata))
        if to_disk:
            self._written_at = time.monotonic()
        self._pace.end(step, peers.greatest)
        return header.id

    def _next_header(self, step: int) -> Header:
        self._taken += 1
        return Header(
            id=f"{self._token}{self._taken:08x}",
            step=step,
            rank=self._peers.rank,
            world_size=self._peers.size,
            shard_bytes=self._layout.size_bytes,
            metadata_bytes=len(self._layout.metadata),
            keep=self._keep,
            taken_at=time.time(),
        )

    def _plan(self, flat: Flat, objects: dict[str, bytes]) -> None:
        self._layout = layout.plan(flat, objects, self._peers)
        if self._has_room:
            more_bytes = sum(max(0, self._layout.size_bytes - image.size_bytes) for image in self._images)
            if self._peers.greatest(more_bytes * self._local_ranks > _MEMORY_SHARE * available_bytes())[0]:
                self._do_without_memory()

    def _do_without_memory(self) -> None:
        self._peers.warn(
            "a node has too little free memory for two snapshots, so the Checkpointer writes straight to disk, "
            f"every {self._save_every_s:g} s, and training waits for it; give the job more memory"
        )
        self._has_room = False
        self._await_writer()
        self._peers.greatest(0)
        for image in self._images:
            image.release()

    def _copy(self, header: Header, flat: Flat, objects: dict[str, bytes], to_disk: bool) -> None:
        spared = self._newest if self._being_written is None else self._being_written
        index = 1 - spared if self._under_agent else 0  # with no agent to outlive us, a second would be of no use
        image, failed = self._images[index], False
        try:
            with self._pace.setting_up():
                image.prepare(self._layout)
            image.fill(self._layout, flat.tensors, objects)
            image.slot.seal(header)
        except OSError:
            failed = True
        if self._peers.greatest(failed)[0]:
            self._do_without_memory()
            return
        self._newest = index
        if to_disk:
            self._being_written = index
            add = functools.partial(self._staging.add_slot, image.slot, header)
            self._writer = threading.Thread(target=self._write, args=(header, add), name="ftrun-checkpoint")
            self._writer.start()

    def _write(self, header: Header, add: Callable[[], None]) -> None:
        self._write_error = ""
        try:
            if header.rank == 0:
                self._staging.tidy(but=header.id)
            add()
            self._staging.commit(header)
        except OSError as error:
            self._write_error = f"cannot save step {header.step} in {self._staging.root}: {error.strerror or error}"
            warn(f"{self._write_error}; earlier checkpoints are untouched")

    def _await_writer(self) -> None:
        if self._writer:
            self._writer.join()
