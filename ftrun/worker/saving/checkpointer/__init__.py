"""Snapshots in memory every few seconds, and plain DCP checkpoints on disk behind them.

This module decides what each snapshot holds and where it goes. `folder.py` finds and claims the folder, and
`restoring.py` loads the state that training starts from.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ftrun.errors import UsageError
from ftrun.snapshots.slot import SLOTS_PER_RANK, Header, Occasion, Slot
from ftrun.snapshots.staging import Fenced
from ftrun.worker.saving.checkpointer import layout
from ftrun.worker.saving.checkpointer.checks import Checks, digests_of
from ftrun.worker.saving.checkpointer.duties import WriteHistory
from ftrun.worker.saving.checkpointer.folder import CheckpointFolder
from ftrun.worker.saving.checkpointer.passes import Passes
from ftrun.worker.saving.checkpointer.restoring import Restorer
from ftrun.worker.saving.checkpointer.shard import Shard, write_directly
from ftrun.worker.saving.checkpointer.state import Flat, State, outline_key
from ftrun.worker.saving.checkpointer.writer import Writer
from ftrun.worker.saving.digests import Reading, digest
from ftrun.worker.saving.image import CopiedAhead, has_room
from ftrun.worker.saving.peers import Peers
from ftrun.worker.saving.requests import Request, hook, timed
from ftrun.worker.saving.schedule import Schedule

_LONG_AGO_S = 1e9  # finite, as save_every_s need not be
_MAX_FENCED_WRITES = 2  # in a row; the first may have met a mount that lags


class Checkpointer:
    """Saves and restores `state`, the step and the random generators. All ranks make the same calls.

        checkpointer = Checkpointer({"model": model, "optimizer": optimizer}, "checkpoints")
        for step in range(checkpointer.restore(), steps):
            train_one_step()
            checkpointer.step()
        checkpointer.save()

    Each value of `state` has `state_dict` and `load_state_dict`, or is a dict, a tensor or a `torch.Generator`.
    `directory` defaults to ftrun's `--checkpoint-dir`. A checkpoint goes there every `save_every_s` seconds, and the
    last `keep` stay. Nothing there changes before the first `step()` or `save()`, which takes the folder for this job.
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
        if "://" in os.fspath(directory or ""):
            raise UsageError(f"the Checkpointer cannot save to {directory}; give it a folder, as on a mounted bucket")
        self._save_every_s, self._keep = save_every_s, keep
        self._peers = Peers()
        if hook():
            hook().is_served = True
        self._state = State(state, self._peers.rank)
        self._folder = folder = CheckpointFolder(directory, self._peers)
        self._staging, self._history = folder.staging, WriteHistory(folder.path, folder.token)
        self._writer = Writer(folder.path, folder.staging, self._history)
        self._taken = 0  # how many snapshots
        self._layout = layout.ShardLayout()
        self._has_room = True
        self._step: int | None = None
        self._schedule = Schedule(self._peers, 0, self._on_schedule)
        self._written_at = self._durable_at = time.monotonic()  # when the last write began, and the last that ended
        self._unproven_from: int | None = None  # the step that was restored, if the job had failed with it
        self._is_open = self._under_agent = False
        self._images: list[Shard] = []
        self._newest = 0  # an index into the images, as is the next
        self._being_written: int | None = None
        self._passes, self._checks = Passes(), Checks(self._peers)
        self._is_finite = True
        self._saves_on_request = False

    @torch.no_grad()
    def restore(self) -> int:
        """Load the newest state, if there is one. Returns the number of steps that it had done, or 0."""
        if self._step is not None:
            raise UsageError("call the Checkpointer's restore() only once, before the first step")
        with timed("loading_s"):
            start = Restorer(self._folder, self._state, self._peers, self._checks, self._passes).restore()
        self._step, self._schedule = start.step, Schedule(self._peers, start.step, self._on_schedule)
        self._newest, self._unproven_from = start.slot_index, start.step if start.is_unproven else None
        # Crashes that come more often than saves must not keep the disk from ever catching up.
        behind_s = min(self._save_every_s, _LONG_AGO_S) if start.unsaved_s is None else start.unsaved_s
        self._written_at = self._durable_at = self._written_at - behind_s
        return start.step

    def step(self) -> None:
        """Count one step as done, and take a snapshot if one is due."""
        step = self._current_step() + 1
        self._open()
        self._step = step
        self._passes.note_step()
        if self._saves_on_request:
            self._schedule.take_requests(step)
        is_copied_to_a_peer = self._folder.local_ranks < self._peers.size
        self._schedule.after_step(step, [image.slot for image in self._images if is_copied_to_a_peer])

    def _on_schedule(self, request: Request | None) -> None:
        self._save() if request and (request.to_disk or not self._has_room) else self._snapshot(to_disk=False)

    def save(self) -> Path:
        """Write a checkpoint of this moment, and wait until it is durable. Raises OSError if it cannot be."""
        with timed("saving_s"):
            path = self._save()
        self._schedule.stop_requests()  # there may be no more steps
        return path

    def _save(self) -> Path:
        step = self._current_step()
        self._open()
        self._writer.wait()
        for index, image in enumerate(self._images):
            if (header := image.slot.header()) and header.step == step:
                image.slot.forget()  # nodes tell snapshots apart by their steps
                self._newest = 1 - index
        header = self._snapshot(to_disk=True, is_failing=_is_failing())
        assert header
        self._writer.wait()
        if error := next(filter(None, self._peers.everyones(self._writer.error)), None):
            raise OSError(error)
        name = self._peers.from_first(lambda: self._writer.await_commit(header))
        self._history.committed = True
        if not self._is_finite:
            return self._peers.from_first(lambda: self._folder.set_aside(name))
        if self._has_room:
            self._images[self._newest].slot.seal(replace(header, has_committed=True))
        return self._folder.path / name

    def _current_step(self) -> int:
        if self._step is None:
            raise UsageError("call the Checkpointer's restore() before its step() or save()")
        return self._step

    def _open(self) -> None:
        """Take the folder, before anything is written there."""
        if self._is_open:
            return
        slots = self._folder.take()
        lacks_slots, lacks_hook = self._peers.greatest(not slots, not (hook() and hook().is_autosaving))
        self._under_agent, self._saves_on_request = not lacks_slots, not (lacks_slots or lacks_hook)
        self._images = [Shard(slots[index] if self._under_agent else Slot()) for index in range(SLOTS_PER_RANK)]
        self._is_open = True

    @torch.no_grad()
    def _snapshot(self, to_disk: bool, is_failing: bool = False) -> Header | None:
        peers, step = self._peers, self._current_step()
        self._schedule.pace.begin()
        flat, reading, copied_ahead = self._flatten(step)
        objects = {key: layout.pickled(value) for key, value in flat.objects.items()}
        wants_disk = time.monotonic() - self._written_at >= self._save_every_s
        not_finite, reshaped, busy, disk_due, failing, committed, fenced_writes = peers.greatest(
            bool(reading.not_finite),
            not self._layout.fits(flat, objects),
            self._writer.is_busy,
            wants_disk,
            is_failing,
            self._history.committed,
            self._writer.fenced_writes,
        )
        if committed:
            self._history.committed = True
        if fenced_writes >= _MAX_FENCED_WRITES:  # no later save would fare better
            raise OSError(f"cannot save in {self._folder.path}: {Fenced().strerror}")
        if not busy:
            self._being_written = None
            self._durable_at = self._durable_at if self._writer.error else self._written_at
        if not_finite and self._is_finite:
            self._keep_the_last_finite(step)
        self._is_finite = not not_finite
        if not_finite and not to_disk:
            self._schedule.pace.end(step, peers.greatest(*self._schedule.pace.own_times()))
            return None
        if reshaped:
            with self._schedule.pace.setting_up():
                self._plan(flat, objects)
        to_disk = to_disk or bool(disk_due and not busy)
        usual: Occasion = "regular" if self._unproven_from is None else "unproven"
        header = self._next_header(step, "failure" if failing or not_finite else usual)
        if self._has_room and not not_finite and (to_disk or self._under_agent):
            self._copy(header, flat, objects, to_disk, copied_ahead)
        if to_disk and (not_finite or not self._has_room):
            write = functools.partial(write_directly, self._layout, flat.tensors, objects)
            self._writer.write(header, lambda: self._staging.add(header, write, self._layout.metadata))
        if to_disk:
            self._written_at = time.monotonic()
            if header.occasion == "unproven" and step != self._unproven_from:
                self._unproven_from = None
        self._schedule.pace.end(step, peers.greatest(*self._schedule.pace.own_times()))
        return header

    def _keep_the_last_finite(self, step: int) -> None:
        self._writer.wait()
        slot = self._images[self._newest].slot
        header, kept = slot.header(), "takes no snapshot of it"
        if not self._peers.on_any_rank(header is None) and header:
            kept = f"keeps step {header.step} as the newest checkpoint in {self._folder.path}"
            if not self._peers.from_first(lambda: self._staging.has_reached(header)):
                failing = replace(header, occasion="failure")
                self._writer.write(failing, functools.partial(self._staging.add_slot, slot, failing))
                self._peers.barrier()  # rank 0 clears away all other shards at its next write
        self._peers.warn(f"the state at step {step} holds NaN or infinity, so the Checkpointer {kept}")

    def _flatten(self, step: int) -> tuple[Flat, Reading, CopiedAhead]:
        """A model's or an optimizer's tensor is saved once for all ranks, unless it differs between them."""
        peers = self._peers
        flat = self._state.flatten(step, peers.size, self._passes.ended)
        self._schedule.pace.wait_for(flat.gpus)
        with self._copying_ahead(flat) as copied_ahead:
            reading = self._checks.read(flat.trained)
        sums = {key: reading.sums.get(key, 0) for key in flat.shared}
        greatest, negated_least = peers.greatest(total := digest(sums), -total)
        if greatest != -negated_least and (differing := peers.ask_first(sums, _differing)):
            self._state.own_keys |= differing
            flat = self._state.flatten(step, peers.size, self._passes.ended)
        flat.objects[outline_key(peers.rank)]["digests"] = digests_of(flat.trained, reading)
        return flat, reading, copied_ahead

    def _copying_ahead(self, flat: Flat) -> AbstractContextManager[CopiedAhead]:
        """Into the older slot, unless the writer may be reading that."""
        older = self._images[1 - self._newest]
        is_free = self._under_agent and self._being_written in (None, self._newest)
        return older.copying_ahead(older.places_for(flat) if is_free else {})

    def _next_header(self, step: int, occasion: Occasion) -> Header:
        self._taken += 1
        return Header(
            id=f"{self._folder.token}{self._taken:08x}",
            step=step,
            rank=self._peers.rank,
            world_size=self._peers.size,
            shard_bytes=self._layout.size_bytes,
            metadata_bytes=len(self._layout.metadata),
            keep=self._keep,
            taken_at=time.time(),
            unsaved_s=time.monotonic() - self._durable_at,
            occasion=occasion,
            has_committed=self._history.committed,
            has_failed_to_write=self._writer.has_failed,
        )

    def _plan(self, flat: Flat, objects: dict[str, bytes]) -> None:
        self._layout = layout.plan(flat, objects, self._peers)
        if self._has_room:
            if self._peers.on_any_rank(not has_room(self._images, self._layout.size_bytes, self._folder.local_ranks)):
                self._do_without_memory()

    def _do_without_memory(self) -> None:
        self._peers.warn(
            "a node has too little free memory for two snapshots, so the Checkpointer writes straight to disk, "
            f"every {self._save_every_s:g} s, and training waits for it; give the job more memory"
        )
        self._has_room = False
        self._checks.stop()
        self._writer.wait()
        self._peers.barrier()
        for image in self._images:
            image.release()

    def _copy(self, header: Header, flat: Flat, objects: dict[str, bytes], to_disk: bool, ahead: CopiedAhead) -> None:
        spared = self._newest if self._being_written is None else self._being_written
        index = 1 - spared if self._under_agent else 0  # with no agent to outlive us, a second would be of no use
        image, failed = self._images[index], False
        try:
            with self._schedule.pace.setting_up():
                image.prepare(self._layout, flat.gpus)
            image.fill(flat, objects, ahead)
            image.slot.seal(header)
        except OSError:
            failed = True
        if self._peers.on_any_rank(failed):  # past this, all ranks have it, so the one before may be overwritten
            self._do_without_memory()
            return
        self._newest = index
        if self._under_agent:
            self._checks.record_next_steps(image.slot)
        if to_disk:
            self._being_written = index
            self._writer.write_in_background(image.slot, header)


def _differing(sums: list[dict[str, int]]) -> list[set[str]]:
    """For each rank, the keys under which any two ranks have different tensors."""
    first: dict[str, int] = {}
    return [{key for own in sums for key, total in own.items() if first.setdefault(key, total) != total}] * len(sums)


def _is_failing() -> bool:
    """The script is in an `except` or a `finally` on account of an error. Ctrl-C or an epoch's end is none."""
    error = sys.exc_info()[1]
    return isinstance(error, Exception) and not isinstance(error, StopIteration)
