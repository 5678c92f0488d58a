"""Asking whether all ranks have come to one place, where a collective would wait for ever for one that does not."""

from __future__ import annotations

import time

import torch.distributed as dist

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0002, 0.02


def do_all_come(place: str, patience_s: float, is_willing: bool = True) -> bool:
    """Whether every rank comes to `place` within `patience_s`, and is willing. All ranks get the same answer.

    The last rank to come knows that the answer is yes. One that is unwilling, or has waited too long, knows that it is
    no. The first rank to know stores the answer, and no other can change it, so one that comes late gets the same.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return is_willing
    store, key = dist.distributed_c10d._get_default_store(), f"ftrun/{place}"
    is_last = is_willing and store.add(f"{key}/count", 1) == dist.get_world_size()
    deadline, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while is_willing and not is_last and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(1.2 * pause_s, _LONGEST_PAUSE_S)
    return bool(store.compare_set(key, "", "all" if is_last else "some") == b"all")


def forget(place: str) -> None:
    """Once all ranks have had their answer."""
    if dist.is_initialized() and dist.get_rank() == 0:
        for key in (f"ftrun/{place}", f"ftrun/{place}/count"):
            dist.distributed_c10d._get_default_store().delete_key(key)
