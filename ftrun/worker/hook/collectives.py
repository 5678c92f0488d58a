"""Reading torch's counters of collectives. These are among `torch_parts`, so each may be missing."""

from __future__ import annotations

import _thread
import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import libraries, starts, torch_parts

if TYPE_CHECKING:
    from .messages import Blocked, Group, Pulse

_GENERAL, _NCCL = "gloo", "nccl"  # the recorders; NCCL keeps a record of its own
_NEWER_NCCL = "nccl2"  # what "nccl" stands for from torch 2.15, whose record shows only to a caller who names it
_C10D = "torch.distributed.distributed_c10d"
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # from torch 2.8, and before
_MAX_GROUPS = 64
_GLOO_PATIENCE_S = 5.0

_has_seen_version = False


def turn_recorder_on() -> None:
    """Up to torch 2.10 it is off by default. Only native code sees the variable."""
    global _has_seen_version
    version = "" if _has_seen_version else getattr(sys.modules.get("torch.version"), "__version__", "")
    if numbers := tuple(map(int, re.findall(r"\d+", version)[:2])):
        _has_seen_version = True
        if numbers <= (2, 10) and not any(name in os.environ for name in _SIZE_VARIABLES):
            os.putenv(_SIZE_VARIABLES[numbers < (2, 8)], "2000")


def wait_for_gloo() -> None:
    """At exit. A thread of gloo's frees the last collective's tensors after the script has gone on, for which it needs
    the interpreter. If that has begun to shut down by then, the process aborts, though the script has succeeded.
    """
    deadline = time.monotonic() + _GLOO_PATIENCE_S
    with suppress(OSError):  # a thread may end meanwhile
        while _C10D in sys.modules and time.monotonic() < deadline:
            if not any(map(_is_gloos_and_running, os.listdir("/proc/self/task"))):
                return
            time.sleep(0.001)


def _is_gloos_and_running(thread: str) -> bool:
    """One that was waiting for the GIL counts as running too, since the reading releases that."""
    with open(f"/proc/self/task/{thread}/stat", "rb") as file:
        return b"(pt_gloo_runloop) R" in file.read()


class Collectives:
    """Reads how far this rank's collectives have come, for the probe. It never imports torch itself.

    Where the installed torch does not show something, `blind` names it for a message.
    """

    def __init__(self) -> None:
        self.blind = ""
        self._main_thread = _thread.get_ident()
        self._may_query_events = False

    @property
    def loaded(self) -> bool:
        c10d = sys.modules.get(_C10D)
        return c10d is not None and not getattr(c10d.__spec__, "_initializing", False)

    def groups(self) -> list[Group]:
        if not self.loaded:
            return []
        try:
            known = _process_groups()
            return [
                {"name": str(group.group_name)[:200], "size": group.size(), "entered": _entered(group)}
                for group in known
            ]
        except Exception:
            self.blind = "its process groups"
            return []

    def totals(self) -> Pulse:
        """Sends and receives are numbered apart from collectives but share these counters, so only equality tells."""
        totals: Pulse = {"completed": 0, "pending": False, "nccl_pending": False, "waiting": False}
        for recorder, record in self._records(entries=False).items():
            for status in record.get("pg_status", {}).values():
                enqueued, started, done = (
                    int(status.get(f"last_{stage}_collective", -1)) for stage in ("enqueued", "started", "completed")
                )
                is_timed = recorder == _NCCL and started >= 0
                totals["completed"] += max(done, 0)
                totals["pending"] |= enqueued != done
                totals["nccl_pending"] |= enqueued != done and recorder == _NCCL
                totals["waiting"] |= started > done if is_timed else enqueued != done
        if totals["nccl_pending"] and starts.are_watched() and self._is_safe_to_query():
            totals["waiting"] = starts.has_come_to_the_newest()
        return totals

    def entries(self) -> list[dict[str, Any]]:
        """The last few thousand collectives, oldest first. This takes up to 0.1 s, so it is not for every pulse."""
        entries = [entry for record in self._records(entries=True).values() for entry in record.get("entries", ())]
        if starts.are_watched() and self._is_safe_to_query():
            for entry in entries:
                if entry.get("state") == "scheduled" and starts.has_come_to(entry):
                    entry["state"] = "started"
        return entries

    def awaiting_communicator(self) -> list[Blocked]:
        """NCCL makes it within a group's first collective, which is counted by then, but not yet recorded."""
        recorded = self._records(entries=False).get(_NCCL, {}).get("pg_status", {})
        return [
            {"group": str(group.group_name)[:200], "sequence": 1, "operation": "its first collective"}
            for group in _process_groups()
            if _entered(group) == 1 and _nccl_id(group) not in (None, *recorded)
        ]

    def save(self, path: str, analysers_path: str) -> None:
        """As JSON, and as the pickle that torchfrtrace reads."""
        records = self._records(entries=True)
        with open(path, "w") as file:
            json.dump(list(records.values()), file)
        if records:
            recorder = _NCCL if records.get(_NCCL, {}).get("entries") else next(iter(records))
            os.makedirs(os.path.dirname(analysers_path), exist_ok=True)
            with open(analysers_path, "wb") as pickled:
                pickled.write(_dumpers("")[recorder](True, False, False))  # stacks would import much

    def _records(self, entries: bool) -> dict[str, dict[str, Any]]:
        try:
            records = {
                name: json.loads(dump(entries and (name != _NCCL or self._is_safe_to_query()), False))
                for name, dump in _dumpers("_json").items()
            }
        except Exception:
            records = {}
        if not records:
            self.blind = self.blind or "its flight recorder"
        return records

    def _is_safe_to_query(self) -> bool:
        """Listing NCCL's entries queries their CUDA events. The main thread does it only once the script has ended."""
        if _thread.get_ident() == self._main_thread or not uses_gpu():
            return True
        if is_capturing():
            return False
        if not self._may_query_events:
            from .cuda import allow_event_queries

            self._may_query_events = allow_event_queries()
        return self._may_query_events


def _process_groups() -> list[Any]:
    return list(torch_parts.find(torch_parts.WORLD).pg_map)[:_MAX_GROUPS]


def _dumpers(form: str) -> dict[str, Callable[..., Any]]:
    """By recorder."""
    general, nccl = (torch_parts.find(f"{part}{form}") for part in (torch_parts.RECORD, torch_parts.NCCL_RECORD))
    if general and _uses_newer_nccl():
        nccl = functools.partial(general, backend=_NEWER_NCCL)
    return {name: dump for name, dump in ((_GENERAL, general), (_NCCL, nccl)) if dump}


def _uses_newer_nccl() -> bool:
    """A build may have both back ends, and then the one that knows of a group is in use."""
    try:
        record = json.loads(torch_parts.find(f"{torch_parts.RECORD}_json")(False, False, backend=_NEWER_NCCL))
    except TypeError:
        return False
    return bool(record.get("pg_config") or record.get("pg_status"))


def is_capturing() -> bool:
    """An event that a graph has captured may be queried by no thread. Ending the capture takes a moment too."""
    return bool(libraries.captures) and time.time() < libraries.captures[-1][1] + 1


def _nccl_id(group: Any) -> str | None:
    try:
        return str(group._get_backend(sys.modules["torch"].device("cuda")).uid)
    except (AttributeError, RuntimeError):
        return None


def uses_gpu() -> bool:
    return any(getattr(sys.modules.get(name), "_initialized", False) for name in ("torch.cuda", "torch.xpu"))


def _entered(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group()) % 2**31
    except (AttributeError, RuntimeError):  # not every backend counts; the recorder's totals still show progress
        return 0


def blocked_in(entries: list[dict[str, Any]], failed: bool) -> list[Blocked]:
    """For each group its oldest unfinished collective, or else such a send or receive.

    One that failed counts as finished, so then it is the last.
    """
    batches = {_place(entry) for entry in entries if _closes_a_batch(entry)}
    with_sends = {_place(entry) for entry in entries if _is_send_or_receive(entry)}
    unfinished = [
        entry
        for entry in entries
        if not entry.get("retired", True) and entry.get("state") != "completed"
        # The parts of a batch are never retired. Its closing entry stands for them. Nor is what a graph captured.
        if _closes_a_batch(entry) or _place(entry) not in batches
        if not any(began <= entry["time_created_ns"] / 1e9 <= ended for began, ended in libraries.captures)
    ]
    started = {str(entry["process_group"][0])[:200] for entry in unfinished if entry.get("state") == "started"}
    oldest: dict[str, Blocked] = {}
    for entry in unfinished or (entries[-1:] if failed else []):
        is_batch_of_sends = _closes_a_batch(entry) and _place(entry) in with_sends
        wait: Blocked = {
            "group": str(entry["process_group"][0])[:200],
            "sequence": entry["collective_seq_id"] % 2**31,
            "operation": "a batch of sends and receives" if is_batch_of_sends else _operation(entry),
            "is_p2p": is_batch_of_sends or _is_send_or_receive(entry),
        }
        if entry["profiling_name"].startswith("nccl"):
            wait["on_gpu"] = "started" if wait["group"] in started else "queued"
        if wait["group"] not in oldest or (oldest[wait["group"]]["is_p2p"] and not wait["is_p2p"]):
            oldest[wait["group"]] = wait
    return list(oldest.values())[:_MAX_GROUPS]


def _closes_a_batch(entry: dict[str, Any]) -> bool:
    return bool(entry["profiling_name"].startswith("nccl") and entry["profiling_name"].endswith("coalesced"))


def _place(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry.get("pg_id"), entry["collective_seq_id"], entry.get("p2p_seq_id")


def _operation(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2][:200].replace("all_reduce_barrier", "barrier")


def _is_send_or_receive(entry: dict[str, Any]) -> bool:
    return bool(entry.get("is_p2p")) or _operation(entry).startswith(("send", "recv"))


def reduction_times(entries: list[dict[str, Any]]) -> list[float]:
    """When gradients were reduced, which is the nearest thing to a step that shows from outside."""
    return [entry["time_created_ns"] / 1e9 for entry in entries if "reduce" in _operation(entry)]


def nccl_aborts_on_timeout() -> bool:
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    return handling not in ("0", "2") and os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "1"
