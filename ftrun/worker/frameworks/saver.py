"""Having the framework save into a scratch folder, and moving those files into the ranks' slots."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from ftrun.errors import UsageError
from ftrun.node.memory import available_bytes
from ftrun.snapshots import packing
from ftrun.snapshots.slot import Facts, Header, Report, Run, Slot, Welcome
from ftrun.worker.checkpointer.layout import local
from ftrun.worker.checkpointer.peers import Peers, ask_agent
from ftrun.worker.frameworks.check import optimizer_tensors

_MEMORY_SHARE = 0.8  # of what is free; the rest is the training's to grow into
_COPIES = 4  # two slots, the scratch folder, and the framework's own buffer
_AFTER_A_FAILURE = timedelta(seconds=20)
_NOT_THE_SAVES_FAULT = re.compile(r"gloo|NCCL|CUDA error|[Cc]onnection (closed|reset)")


@dataclass(frozen=True)
class Framework:
    save: Callable[[Path], str]  # into that folder; returns the name of the file or folder that it made there
    trained: Callable[[], Iterable[torch.Tensor]]
    frozen_bytes: int  # that a save holds besides
    is_sharded: bool
    digests: Callable[[], dict[str, int]]
    extra: Callable[[], bytes] = bytes  # state that its save lacks

    def facts(self) -> Facts:
        return Facts(digests=self.digests(), extra=self.extra())


def tell_agent(rank: int, report: Report) -> None:
    with suppress(UsageError):
        ask_agent(rank, None, autosave=report)


def trained_tensors(model: torch.nn.Module, optimizers: Iterable[Any]) -> Iterator[torch.Tensor]:
    yield from (getattr(weight, "ds_tensor", weight) for weight in model.parameters() if weight.requires_grad)
    yield from optimizer_tensors(optimizers)


def size_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)


def is_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """The extremes tell, and need no memory of the tensor's size."""
    extremes: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in map(local, tensors):
        if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64) and tensor.numel():
            with suppress(NotImplementedError):  # sparse, or quantised
                extremes.setdefault(tensor.device, []).extend(torch.aminmax(tensor))
    return all(bool(torch.stack(values).isfinite().all()) for values in extremes.values() if values)


def scratch_for(peers: Peers, job: str, need_bytes: int) -> Path | None:
    """The first that has the room on every node."""
    name = packing.scratch_name(job, int(os.environ["FTRUN_GENERATION"]))

    def is_unfit(place: Path) -> bool:
        try:
            packing.make_scratch(place / name)
            return shutil.disk_usage(place).free * _MEMORY_SHARE < need_bytes
        except OSError:
            return True

    return next((place / name for place in packing.SCRATCH_PLACES if not peers.greatest(is_unfit(place))[0]), None)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Saver:
    def __init__(self, peers: Peers, run: Run, agent: Welcome, slots: list[Slot], framework: Framework) -> None:
        self._peers, self._run, self._agent, self._slots, self._framework = peers, run, agent, slots, framework
        self._token, self._taken = peers.from_first(lambda: os.urandom(8).hex()), 0
        self._node_bytes: int | None = None  # of the last save
        self.is_first_here = peers.rank == agent.first_rank
        self.has_given_up = False

    def save(self, step: int, counted_step: int, to_disk: bool, unsaved_s: float) -> bool:
        peers, need_bytes = self._peers, self._estimate_bytes()
        more_bytes = need_bytes * (_COPIES - sum(bool(os.fstat(slot.fd).st_size) for slot in self._slots))
        is_short = peers.greatest(more_bytes > _MEMORY_SHARE * available_bytes())[0]
        scratch = None if is_short else scratch_for(peers, self._run.job, need_bytes)
        if scratch is None:
            what = "free memory" if is_short else "room in /dev/shm and /tmp"
            self._give_up(f"a node has too little {what} for its snapshots" if peers.rank == 0 else "")
            return False
        folder, names = scratch / "saving", []
        try:
            if not self._all_manage(lambda: names.append(self._save_into(folder))):
                return False
            seen = {path: status.st_size for path, status in packing.files_in(folder, names[0]).items()}
            share = peers.ask_first(seen, packing.share_out)
            manifest = packing.Manifest(
                run=self._run, step=step, name=names[0], files=share, facts=self._framework.facts()
            )
            self._node_bytes, self._taken = sum(seen.values()), self._taken + 1
            return self._all_manage(lambda: self._pack(folder, manifest, counted_step, to_disk, unsaved_s))
        finally:
            if self.is_first_here:  # by name, since agents that share a machine share the folder
                remove(folder / names[0] if names else folder)

    def forget_older(self) -> None:
        """All ranks have the newest, so only that need be written to disk."""
        self._older_slot().forget()

    def release(self) -> None:
        """On giving up: the snapshots would grow ever staler, and the memory may be needed."""
        for slot in self._slots:
            os.ftruncate(slot.fd, 0)

    def _estimate_bytes(self) -> int:
        if self._node_bytes is not None:
            return self._node_bytes
        framework = self._framework
        holders = self._agent.local_ranks if framework.is_sharded else 1
        return holders * (size_bytes(framework.trained()) + framework.frozen_bytes)

    def _save_into(self, folder: Path) -> str:
        folder.mkdir(exist_ok=True)
        return self._framework.save(folder)

    def _older_slot(self) -> Slot:
        return min(self._slots, key=lambda slot: header.taken_at if (header := slot.header()) else 0.0)

    def _pack(self, folder: Path, manifest: packing.Manifest, step: int, to_disk: bool, unsaved_s: float) -> None:
        slot = self._older_slot()
        shard_bytes, metadata_bytes = packing.pack(slot, folder, manifest)
        header = Header(
            id=f"{self._token}{self._taken:08x}",
            step=step,
            rank=self._peers.rank,
            world_size=self._peers.size,
            shard_bytes=shard_bytes,
            metadata_bytes=metadata_bytes,
            keep=1,
            taken_at=time.time(),
            unsaved_s=unsaved_s,
            is_autosave=True,
            for_disk=to_disk,
        )
        slot.mark_busy(to_disk)
        slot.seal(header)

    def _all_manage(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            if _NOT_THE_SAVES_FAULT.search(str(error)):
                raise
            # At once: the others may be waiting for this rank inside the save.
            self._give_up(f"a save failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]})")
        # If they are, this wait ends in an error. The job is then restarted from the last snapshot, and takes no more.
        patience = _AFTER_A_FAILURE if self.has_given_up else None
        self.has_given_up = bool(self._peers.greatest(self.has_given_up, patience=patience)[0])
        return not self.has_given_up

    def _give_up(self, reason: str) -> None:
        self.has_given_up = True
        text = f"WARNING: {reason}, so the job trains on without --autosave" if reason else ""
        tell_agent(self._peers.rank, Report(say=text, gives_up=True))
