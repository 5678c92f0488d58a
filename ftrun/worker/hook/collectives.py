"""Reading torch's counters of collectives. All of these calls are private, so each may be missing."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .messages import Blocked, Group

_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # NCCL keeps a record of its own
_C10D = "torch.distributed.distributed_c10d"
_MAX_GROUPS = 64


class Collectives:
    """Looks only at what the script has imported."""

    def __init__(self) -> None:
        self.blind = ""

    @property
    def loaded(self) -> bool:
        c10d = sys.modules.get(_C10D)
        return c10d is not None and not getattr(c10d.__spec__, "_initializing", False)

    def groups(self) -> list[Group]:
        if not self.loaded:
            return []
        try:
            known = list(sys.modules[_C10D]._world.pg_map)[:_MAX_GROUPS]
            return [
                {"name": str(group.group_name)[:200], "size": group.size(), "entered": _entered(group)}
                for group in known
            ]
        except Exception:
            self.blind = "its process groups"
            return []

    def totals(self) -> tuple[int, bool, bool]:
        """How many collectives have completed, whether one may be unfinished, and whether one of NCCL's may."""
        completed, pending, nccl_pending = 0, False, False
        for record in self.records(entries=False):
            is_nccl = record["recorder"] == _RECORDERS[1]
            for status in record.get("pg_status", {}).values():
                done = int(status["last_completed_collective"])
                completed += max(done, 0)
                is_behind = int(status["last_enqueued_collective"]) > done
                pending, nccl_pending = pending or is_behind, nccl_pending or (is_behind and is_nccl)
        return completed, pending, nccl_pending

    def entries(self) -> list[dict[str, Any]]:
        """The last few thousand collectives, oldest first. This takes up to 0.1 s, so it is not for every pulse."""
        return [entry for record in self.records(entries=True) for entry in record.get("entries", ())]

    def records(self, entries: bool) -> list[dict[str, Any]]:
        module = sys.modules.get("torch._C._distributed_c10d")
        names = [name for name in _RECORDERS if hasattr(module, name)]
        try:
            records = [{**json.loads(getattr(module, name)(entries, False)), "recorder": name} for name in names]
        except Exception:
            records = []
        if not records:
            self.blind = self.blind or "its flight recorder"
        return records


def _entered(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group()) % 2**31
    except (AttributeError, RuntimeError):  # not every backend counts; the recorder's totals still show progress
        return 0


def blocked_in(entries: list[dict[str, Any]], failed: bool) -> list[Blocked]:
    """The oldest unfinished collective of each group. One that failed counts as finished, so then it is the last."""
    unfinished = [entry for entry in entries if not entry.get("retired", True) and entry.get("state") != "completed"]
    oldest = {entry["process_group"][0]: entry for entry in reversed(unfinished or (entries[-1:] if failed else []))}
    return [
        {
            "group": str(group)[:200],
            "sequence": entry["collective_seq_id"] % 2**31,
            "operation": entry["profiling_name"].rpartition(":")[2][:200],
        }
        for group, entry in list(oldest.items())[:_MAX_GROUPS]
    ]


def reduction_times(entries: list[dict[str, Any]]) -> list[float]:
    """When gradients were reduced, which is the nearest thing to a step that shows from outside."""
    names = ((entry["time_created_ns"], entry["profiling_name"]) for entry in entries)
    return [at_ns / 1e9 for at_ns, name in names if "reduce" in name and "barrier" not in name]


def nccl_aborts_on_timeout() -> bool:
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    return handling not in ("0", "2") and os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "1"
