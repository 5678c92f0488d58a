"""Whether this rank's GPU has come to a collective, which the newer NCCL back end does not record.

The older one does so under TORCH_NCCL_ENABLE_TIMING=1. Under that variable, an event is therefore put on the stream
ahead of each collective. A rank whose peers have passed theirs, while its own is still to come, has a stuck GPU.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from typing import Any

from . import torch_parts

_HOOK_ID, _KEPT = 0x6674, 2000
_events: dict[str, deque[tuple[int, Any]]] = {}  # by group, each with the number of its operation
_newest: list[Any] = []
_is_wrapped = False


def watch_groups() -> None:
    """Called again and again while modules are imported."""
    global _is_wrapped
    if _is_wrapped or not (attach := torch_parts.find(torch_parts.ATTACH_RECORDER)):
        return
    _is_wrapped = True

    def attach_and_watch(group: Any, *arguments: Any, **options: Any) -> Any:
        if os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1" and group.bound_device_id is not None:
            _watch(group)
        return attach(group, *arguments, **options)

    setattr(sys.modules[attach.__module__], attach.__name__, attach_and_watch)


def _watch(group: Any) -> None:
    cuda, device = sys.modules["torch.cuda"], group.bound_device_id
    events = _events[str(group.group_name)] = deque(maxlen=_KEPT)

    def before(_operation: Any) -> None:
        event = None
        if not cuda.is_current_stream_capturing():
            event = cuda.current_stream(device).record_event()
            _newest[:] = [event]
        events.append((events[-1][0] + 1 if events else 0, event))

    group.register_pre_hook(_HOOK_ID, before)


def are_watched() -> bool:
    return bool(_newest)


def has_come_to_the_newest() -> bool:
    return bool(_newest[0].query())


def has_come_to(entry: dict[str, Any]) -> bool:
    """For an entry of the flight record."""
    events = list(_events.get(str(entry["process_group"][0]), ()))
    return any(number == entry.get("op_id") and event is not None and event.query() for number, event in events)
