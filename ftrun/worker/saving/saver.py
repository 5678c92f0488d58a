"""Taking one snapshot under --autosave: each rank copies its share of the tensors into one of its slots."""

from __future__ import annotations

import io
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch

from ftrun.errors import UsageError
from ftrun.snapshots import packing
from ftrun.snapshots.slot import Facts, Header, Report, Run, Slot, Welcome
from ftrun.worker.saving import randomness
from ftrun.worker.saving.capture import Contents, as_torch_file, capture, contents_of
from ftrun.worker.saving.check import LiveState, gpu_generators_of
from ftrun.worker.saving.digests import digest
from ftrun.worker.saving.image import MEMORY_SHARE, CopiedAhead, Image, has_room
from ftrun.worker.saving.pace import Pace
from ftrun.worker.saving.peers import Peers, ask_agent
from ftrun.worker.saving.pickling import Unsavable

_AFTER_A_FAILURE = timedelta(seconds=20)
_NOT_THE_SAVES_FAULT = re.compile(r"gloo|NCCL|CUDA error|[Cc]onnection (closed|reset)")
_ALIGNMENT_BYTES, _SPARE_BYTES = 64, 1 << 20
_MAX_NOTED_BYTES = 8 << 20  # of all ranks' state, in the note of a save of the script's

Files = dict[str, list[tuple[bytes, Any]]]  # as `Contents`, with the key of a live tensor in place of that tensor


def tell_agent(rank: int, report: Report) -> None:
    with suppress(UsageError):
        ask_agent(rank, None, autosave=report)


def state_file(rank: int) -> str:
    return f"{packing.BESIDE}/rank-{rank}.pt"


def scratch_for(peers: Peers, job: str, need_bytes: int) -> Path | None:
    """A folder for temporary files, in the first of the usual places that has the room on every node."""
    name = packing.scratch_name(job, int(os.environ["FTRUN_GENERATION"]))

    def is_unfit(place: Path) -> bool:
        try:
            packing.make_scratch(place / name)
            return shutil.disk_usage(place).free * MEMORY_SHARE < need_bytes
        except OSError:
            return True

    return next((place / name for place in packing.SCRATCH_PLACES if not peers.on_any_rank(is_unfit(place))), None)


class NotFinite(ArithmeticError):
    """The state is not worth saving."""


@dataclass
class Draft:
    """One rank's part of a snapshot that is being taken."""

    tensors: dict[str, torch.Tensor]
    sums: dict[str, int]
    is_for_disk: bool
    copied_ahead: CopiedAhead
    names: dict[str, str] = field(default_factory=dict)  # of the blobs, for those tensors that some rank is to hold
    held: dict[str, torch.Tensor] = field(default_factory=dict)  # by this rank
    unchanging: dict[str, int] = field(default_factory=dict)  # the checksums of those that are frozen
    name: str = ""
    files: dict[str, packing.Pieces] = field(default_factory=dict)


class Saver:
    """Takes a session's snapshots. `read` looks at the state, and `save` copies it into the older of two slots.

    All ranks call both together, and share out the tensors that are the same on all of them.
    """

    def __init__(self, peers: Peers, run: Run, agent: Welcome, slots: list[Slot], state: LiveState) -> None:
        self._peers, self._run, self._agent, self._state = peers, run, agent, state
        self._images = [Image(slot) for slot in slots]
        self._unchanging: dict[Image, set[tuple[int, str, int]]] = {}  # what each holds: offset, blob and checksum
        self._offsets: dict[Image, dict[str, int]] = {}  # by key, where each has last taken the tensors that change
        self._token, self._taken = peers.from_first(lambda: os.urandom(8).hex()), 0
        self._own_keys: set[str] = set()  # of tensors that have differed between the ranks
        self._weights_files: Files | None = None
        self._scratch: Path | None = None
        self._has_tensors_beside = True
        self.extra: Callable[[], Any] = lambda: None
        self.newest: Slot | None = None
        self.can_save: Callable[[], bool] = lambda: True
        self.has_given_up = False  # on all ranks
        self._must_give_up = False  # on this one

    def read(self, pace: Pace, wants_disk: bool, will_save: bool) -> Draft | None:
        """None if any rank cannot save here. Raises NotFinite on all if the state of any holds NaN or infinity."""
        peers, state = self._peers, self._state
        tensors = state.tensors()
        pace.wait_for({tensor.device for tensor in tensors.values() if tensor.is_cuda})
        can_save = self.can_save()
        # Only the digests tell who is to hold what, but that is nearly always as it was the last time. The offsets
        # are used up, so that a snapshot which is refused again and again costs no copies.
        offsets = self._offsets.pop(self._older(), {}) if will_save and can_save else {}
        likely = {offset: tensors[key] for key, offset in offsets.items() if key in tensors}
        with self._older().copying_ahead(likely) as copied_ahead:
            reading = state.read(tensors)
        wanted = {
            key: (total, tensors[key].nbytes) for key, total in reading.sums.items() if state.must_hold(key, total)
        }
        total = digest([pair for pair in wanted.items() if pair[0] not in self._own_keys])
        flags = bool(reading.not_finite), not can_save, wants_disk, self._weights_files is None
        not_finite, cannot_save, is_for_disk, lacks_files, greatest, negated_least = peers.greatest(
            *flags, total, -total, as_the_script=True
        )
        if lacks_files or is_for_disk:  # all ranks then ask the framework again, since its save may hold collectives
            self._weights_files = None
        if not_finite:
            raise NotFinite
        if cannot_save:
            return None
        if greatest != -negated_least:
            self._own_keys |= peers.ask_first(wanted, _differing)
        draft = Draft(tensors, reading.sums, bool(is_for_disk), copied_ahead)
        shared_bytes, offset = sum(size for key, (_, size) in wanted.items() if key not in self._own_keys), 0
        for key, (_, size_bytes) in sorted(wanted.items()):
            is_own = key in self._own_keys
            draft.names[key] = f"{peers.rank}:{key}" if is_own else key
            if is_own or (offset + size_bytes // 2) * peers.size // (shared_bytes + 1) == peers.rank:
                draft.held[draft.names[key]] = tensors[key]
            offset += 0 if is_own else size_bytes
        return draft

    def save(self, draft: Draft, step: int, header: Header, pace: Pace) -> list[float] | None:
        """`header` lacks what is decided here. Returns the times for `Pace.end`, or None if the ranks have given up."""
        peers, subject = self._peers, self._state.subject
        if not (scratch := self._scratch or self._find_scratch(draft)):
            self.give_up("a node has too little room in /dev/shm and /tmp for its snapshots")
            self.has_given_up = True
            return None
        folder, self._taken = scratch / "saving", self._taken + 1
        is_shared = subject.is_sharded  # any rank may read what another has written
        folder = folder if is_shared else folder.with_name(f"saving-{peers.rank}")
        try:
            has_failed = self._fails(lambda: self._describe_files(draft, folder))
            if subject.has_collectives:
                # The others may be waiting for a rank that has failed. That ends in an error here, and the job is then
                # restarted from the last snapshot, and takes no more.
                patience = _AFTER_A_FAILURE if has_failed else None
                if peers.on_any_rank(self._must_give_up, patience=patience):
                    self.has_given_up = True
                    return None
            if is_shared:
                self._share_out_files(draft, folder)
            if not self._must_give_up:
                self._fails(lambda: self._copy(draft, step, header, pace))
            must_give_up, *times = peers.greatest(self._must_give_up, *pace.own_times())
            self.has_given_up = bool(must_give_up)
            return None if self.has_given_up else times
        finally:
            if not is_shared or peers.rank == self._agent.first_rank:
                # By name, since agents that share a machine share the folder.
                remove(folder / draft.name if is_shared and draft.name else folder)

    def facts_for_scripts_save(self, draft: Draft) -> Facts | None:
        """None unless such a save and these facts together hold all of the state, on every rank."""
        file, facts = io.BytesIO(), None
        with suppress(Unsavable):
            saved = self._state.describe(draft.tensors, draft.sums, {})
            saved.extra = self.extra()
            torch.save(saved.as_file(), file)
            facts = Facts(digests=self._state.digests(draft.sums), extra=file.getvalue())
        is_too_much = self._has_tensors_beside or file.tell() * self._peers.size > _MAX_NOTED_BYTES
        return None if self._peers.on_any_rank(facts is None or is_too_much) else facts

    def forget_older(self) -> None:
        """All ranks have the newest, so only that need be written to disk."""
        self._older().slot.forget()

    def release(self) -> None:
        """On giving up: the snapshots would grow ever staler, and the memory may be needed."""
        for image in self._images:
            image.release()

    def close(self) -> None:
        for image in self._images:
            image.unmap()

    def _find_scratch(self, draft: Draft) -> Path | None:
        is_written = self._state.subject.is_sharded
        need_bytes = self._agent.local_ranks * sum(it.nbytes for it in draft.tensors.values()) if is_written else 0
        self._scratch = scratch_for(self._peers, self._run.job, need_bytes + _SPARE_BYTES)
        return self._scratch

    def _describe_files(self, draft: Draft, folder: Path) -> None:
        subject, rank = self._state.subject, self._peers.rank
        saved = self._state.describe(draft.tensors, draft.sums, draft.names)
        saved.extra = self.extra()
        keys = {
            (it.data_ptr(), it.nbytes): key for key, it in draft.tensors.items() if it.is_contiguous() and it.nbytes
        }
        folder.mkdir(exist_ok=True)

        def save() -> None:
            draft.name = subject.save(folder)

        files: Files = {}
        try:
            if subject.is_sharded:
                save()
            else:
                files = _with_keys(capture(folder, save), keys)
                files |= {f"{draft.name}/{path}": it for path, it in self._weights(draft, folder, keys).items()}
        finally:  # a hook of the script's may have drawn numbers, which a run without snapshots would not have
            randomness.set_states(saved.random, gpu_generators_of(draft.tensors))
        files |= _with_keys({state_file(rank): as_torch_file(saved.as_file())}, keys)
        self._add_files(draft, files)
        used = {blob for pieces in draft.files.values() for _, blob in pieces}
        looked_after = (name for key, name in draft.names.items() if not rank or key in self._own_keys)
        self._has_tensors_beside = any(name not in used for name in looked_after)

    def _weights(self, draft: Draft, folder: Path, keys: Mapping[tuple[int, int], str]) -> Files:
        """The framework is asked only once, if it saves the live tensors as they are."""
        save_weights, files = self._state.subject.save_weights, self._weights_files
        if files is None and save_weights:
            folder = folder / "weights"
            files = _with_keys(capture(folder, lambda: save_weights(folder)), keys)
            numbers = [it for pieces in files.values() if len(pieces) > 1 for _, it in pieces if it is not None]
            is_live = all(isinstance(it, str) for it in numbers) and (numbers or not files)
            self._weights_files = files if is_live else None
        return files or {}

    def _share_out_files(self, draft: Draft, folder: Path) -> None:
        seen = {path: status.st_size for path, status in packing.files_in(folder, draft.name).items()}
        ours = self._peers.ask_first(seen, _share_out)
        self._add_files(draft, {path: contents_of(f"{folder}/{path}") for path in ours})

    def _add_files(self, draft: Draft, files: Files) -> None:
        def blob_for(numbers: str | torch.Tensor | None) -> str:
            if not isinstance(numbers, str):
                name = "" if numbers is None else f"{self._peers.rank}:{len(draft.held)}"
                draft.held.update({} if numbers is None else {name: numbers})
                return name
            if numbers not in draft.names:  # it is frozen, but the file would not load without it
                name = f"{self._peers.rank}:{numbers}"
                draft.held[name], draft.unchanging[name] = draft.tensors[numbers], draft.sums[numbers]
                return name
            return draft.names[numbers]

        draft.files |= {path: [(data, blob_for(it)) for data, it in pieces] for path, pieces in files.items()}

    def _older(self) -> Image:
        """It goes by the clock only until it has taken a snapshot itself, since the clock may be set back."""
        others = [image for image in self._images if image.slot is not self.newest]
        return min(others, key=lambda image: header.taken_at if (header := image.slot.header()) else 0.0)

    def _copy(self, draft: Draft, step: int, header: Header, pace: Pace) -> None:
        blobs, end = {}, 0
        for name in sorted(draft.held, key=lambda name: name not in draft.unchanging):  # those keep their offsets
            blobs[name] = end, draft.held[name].nbytes
            end += -(-draft.held[name].nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        facts = Facts(digests=self._state.digests(draft.sums))
        manifest = packing.Manifest(
            run=self._run, step=step, name=draft.name, files=draft.files, blobs=blobs, facts=facts
        )
        encoded, image = msgspec.msgpack.encode(manifest), self._older()
        if not has_room(self._images, end + len(encoded), self._agent.local_ranks):
            raise Unsavable("a node has too little free memory for its snapshots")
        image.slot.forget()
        if image.mapped_bytes < end + len(encoded):
            with pace.setting_up():
                gpu = next((it.device for it in draft.held.values() if it.is_cuda), None)
                image.resize(end + 2 * len(encoded) + _SPARE_BYTES, gpu)
        is_there = self._unchanging.pop(image, set())
        new = {name: offset for name, (offset, size) in blobs.items() if size}
        new = {
            name: offset for name, offset in new.items() if (offset, name, draft.unchanging.get(name)) not in is_there
        }
        with image.copying({offset: draft.held[name] for name, offset in new.items()}, draft.copied_ahead):
            image.write(end, encoded)
        self._offsets[image] = {key: new[name] for key, name in draft.names.items() if name in new}
        self._unchanging[image] = {(blobs[name][0], name, total) for name, total in draft.unchanging.items()}
        image.slot.mark_busy(header.for_disk)
        sizes = {"shard_bytes": end, "metadata_bytes": len(encoded)}
        image.slot.seal(
            msgspec.structs.replace(header, id=f"{self._token}{self._taken:08x}", taken_at=time.time(), **sizes)
        )
        self.newest = image.slot

    def _fails(self, work: Callable[[], None]) -> bool:
        """Gives up if it does. Returns whether that was for an error, as opposed to state that cannot be saved."""
        try:
            work()
        except Unsavable as error:
            self.give_up(str(error))
        except Exception as error:
            if _NOT_THE_SAVES_FAULT.search(str(error)):
                raise
            self.give_up(f"a save failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]})")
            return True
        return False

    def give_up(self, reason: str) -> None:
        """On any rank. The others learn of it at the next snapshot."""
        self._must_give_up = True
        text = f"WARNING: {reason}, so the job trains on without --autosave"
        tell_agent(self._peers.rank, Report(say=text, gives_up=True))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _with_keys(files: Mapping[str, Contents], keys: Mapping[tuple[int, int], str]) -> Files:
    def key_of(tensor: torch.Tensor | None) -> Any:
        return (
            tensor
            if tensor is None or not tensor.is_contiguous()
            else keys.get((tensor.data_ptr(), tensor.nbytes), tensor)
        )

    return {path: [(data, key_of(tensor)) for data, tensor in contents] for path, contents in files.items()}


def _differing(told: list[dict[str, Any]]) -> list[set[str]]:
    """For each rank, the keys under which not all ranks have the same."""
    keys = set[str]().union(*told)
    return [{key for key in keys if any(own.get(key) != told[0].get(key) for own in told)}] * len(told)


def _share_out(seen: list[dict[str, int]]) -> list[set[str]]:
    """Give each file to one of the ranks that see it, so that all ranks hold about as many bytes.

    `seen` has the files that each rank sees, with their sizes. Returns the names that each rank is to hold.
    """
    viewers: dict[str, list[int]] = {}
    for rank, sizes in enumerate(seen):
        for name in sizes:
            viewers.setdefault(name, []).append(rank)
    shares: list[set[str]] = [set() for _ in seen]
    loads = [0] * len(seen)
    # The largest file comes first, and each goes to the viewer that holds the fewest bytes so far.
    for name, ranks in sorted(viewers.items(), key=lambda pair: -seen[pair[1][0]][pair[0]]):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].add(name)
        loads[rank] += seen[rank][name]
    return shares
