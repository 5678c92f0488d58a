"""What a Checkpointer checks: that the state is finite when it is saved, and that it comes back as it was."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ftrun.snapshots.slot import Slot
from ftrun.words import listed
from ftrun.worker.saving.digests import Reading, has_plain_numbers, read
from ftrun.worker.saving.peers import Peers, warn
from ftrun.worker.saving.retrace import Witness

Digests = dict[str, tuple[int, str, tuple[int, ...]]]  # by key: a checksum, with the type and the shape


class Checks:
    """One rank's checks of its weights and optimizers, and of the steps that it trains again after a resume."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._excused: set[str] = set()  # they were not finite from the start, as a mask may be
        self._witness: Witness | None = None
        self._has_warned = False

    def read(self, trained: Mapping[str, torch.Tensor]) -> Reading:
        plain = {key: tensor for key, tensor in trained.items() if has_plain_numbers(tensor)}
        return read(plain, plain.keys() - self._excused)

    def note_start(self, trained: Mapping[str, torch.Tensor], saved: Digests) -> None:
        """After any load. Raises on all ranks if that has changed a tensor, unless the script wants another type."""
        reading = self.read(trained)
        self._excused, now = reading.not_finite, digests_of(trained, reading)
        wrong = [key for key, it in saved.items() if key not in now or (now[key] != it and now[key][1:] == it[1:])]
        if self._peers.on_any_rank(bool(wrong)):
            key = min(key for keys in self._peers.everyones(wrong[:1]) for key in keys)
            raise RuntimeError(f"{key} did not come back from the Checkpointer as it was saved; check what loads it")

    def record_next_steps(self, slot: Slot) -> None:
        self._watch(Witness(slot.keep_later_steps))

    def compare_next_steps(self, slot: Slot) -> None:
        """The script decides what its state is, so a difference is its own to mend."""
        if first_run := slot.later_steps():
            self._watch(Witness(lambda _: None, first_run, self._on_difference))

    def stop(self) -> None:
        self._watch(None)

    def _watch(self, witness: Witness | None) -> None:
        if self._witness:
            self._witness.stop()
        self._witness = witness

    def _on_difference(self, number: int, parts: list[str]) -> None:
        if not self._has_warned:
            what = f"in step {number} after the resume, {listed(parts)} of rank {self._peers.rank} differed"
            warn(f"{what} from the first time; give the Checkpointer all of the state, such as the place in the data")
        self._has_warned = True


def digests_of(trained: Mapping[str, torch.Tensor], reading: Reading) -> Any:
    return {key: (total, str(trained[key].dtype), tuple(trained[key].shape)) for key, total in reading.sums.items()}
