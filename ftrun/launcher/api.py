"""`torch.distributed.launcher`'s interface, with torch's own configuration and exceptions."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig

from ftrun.errors import EXIT_SIGNAL_BASE, EXIT_USAGE
from ftrun.journal import events
from ftrun.launcher.library import JobResult, run_job
from ftrun.node.processes import error_files
from ftrun.rendezvous.protocol.records import Cause

__all__ = ["LaunchConfig", "elastic_launch", "launch_agent"]

Entrypoint = Callable[..., Any] | str

# Older versions of torch lack some of these.
_SAME_NAME = (
    "nproc_per_node",
    "role",
    "rdzv_backend",
    "rdzv_endpoint",
    "max_restarts",
    "local_addr",
    "log_line_prefix_template",
    "signals_to_handle",
    "duplicate_stdout_filters",
    "duplicate_stderr_filters",
    "virtual_local_rank",
    "shutdown_timeout",
)


class elastic_launch:
    """`elastic_launch(config, entrypoint)(*args)`. Keywords are further options of ftrun, such as `checkpoint_dir`."""

    def __init__(self, config: LaunchConfig, entrypoint: Entrypoint, **options: object) -> None:
        self._config, self._entrypoint, self._options = config, entrypoint, options

    def __call__(self, *args: Any) -> dict[int, Any]:
        return launch_agent(self._config, self._entrypoint, args, **self._options)


def launch_agent(
    config: LaunchConfig, entrypoint: Entrypoint, args: Sequence[Any], **options: object
) -> dict[int, Any]:
    options = {**_options_of(config), "no_python": not callable(entrypoint), **options}
    try:
        outcome = run_job(entrypoint, args, options, templates=True)
    except KeyboardInterrupt:
        raise _stopped(signal.SIGINT) from None
    if outcome.code == 0:
        return outcome.results
    if outcome.code > EXIT_SIGNAL_BASE:
        raise _stopped(outcome.code - EXIT_SIGNAL_BASE)
    if outcome.code == EXIT_USAGE:
        raise ValueError(str(outcome.error()))
    if outcome.cause is None or outcome.cause.rank is None:
        raise outcome.error()
    raise ChildFailedError(_name_of(entrypoint, args), _failures(outcome, outcome.cause))


def _name_of(entrypoint: Entrypoint, args: Sequence[Any]) -> str:
    if entrypoint == sys.executable:
        return next((word for word in map(str, args) if not word.startswith("-")), "")
    return getattr(entrypoint, "__name__", str(entrypoint))


def _options_of(config: LaunchConfig) -> dict[str, object]:
    """ftrun's options for one of torch's LaunchConfigs."""
    conf, logs, numa = dict(config.rdzv_configs), config.logs_specs, getattr(config, "numa_options", None)
    return {
        **{name: getattr(config, name, None) for name in _SAME_NAME},
        "nnodes": (config.min_nodes, config.max_nodes),
        "node_rank": conf.pop("rank", None),
        "rdzv_conf": conf,
        "rdzv_id": config.run_id or (os.urandom(6).hex() if config.max_nodes == 1 else None),
        "numa_binding": numa.affinity_mode.value if numa else None,
        "log_dir": getattr(logs, "_root_log_dir", None),
        "redirects": _streams(getattr(logs, "_redirects", 0)),
        "tee": _streams(getattr(logs, "_tee", 0)),
        "local_ranks_filter": getattr(logs, "_local_ranks_filter", None),
    }


def _streams(choice: Any) -> int | dict[int, int]:
    return {rank: int(bits) for rank, bits in choice.items()} if isinstance(choice, dict) else int(choice)


def _stopped(number: int) -> SignalException:
    return SignalException(f"Process {os.getpid()} got signal: {number}", signal.Signals(number))


def _failures(outcome: JobResult, first: Cause) -> dict[int, ProcessFailure]:
    """The job's first failure, on whichever node, and then this node's others."""
    generation = outcome.launched.generation if outcome.launched else None
    own = [it.cause for it in outcome.journal if isinstance(it, events.Failed) and it.generation == generation]
    failures: dict[int, ProcessFailure] = {}
    for cause in (first, *own):
        if cause.rank is not None:
            failure = failures.setdefault(cause.rank, _failure(outcome, cause, cause.rank))
            # torch takes the earliest for the root cause.
            failure.timestamp = max(failure.timestamp, next(iter(failures.values())).timestamp)
    return failures


def _failure(outcome: JobResult, cause: Cause, rank: int) -> ProcessFailure:
    launched, started = outcome.launched, outcome.last(events.Started)
    local_rank, pid, file = -1, -1, ""
    if launched and started and 0 <= rank - launched.seat.first_rank < len(launched.pids):
        local_rank = rank - launched.seat.first_rank
        pid = launched.pids[local_rank]
        path = Path(started.log_folder or os.devnull, f"attempt_{launched.generation}", str(local_rank), "error.json")
        file = str(path) if any(error_files.read(path)) else ""
    try:
        failure = ProcessFailure(local_rank, pid, cause.status or 1, file)
    except (LookupError, TypeError, ValueError):  # the script wrote a file of its own making
        failure, file = ProcessFailure(local_rank, pid, cause.status or 1, ""), ""
    if not file:
        failure.message = f"{cause.summary}\n{cause.detail}".rstrip()
        failure.timestamp = int(cause.at or failure.timestamp)
    return failure
