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
from ftrun.launcher.library import Event, Outcome, run_job
from ftrun.node.processes import error_files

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
    if "rank" not in outcome.cause:
        raise outcome.error()
    raise ChildFailedError(_name_of(entrypoint, args), _failures(outcome))


def _name_of(entrypoint: Entrypoint, args: Sequence[Any]) -> str:
    if entrypoint == sys.executable:
        return next((word for word in map(str, args) if not word.startswith("-")), "")
    return getattr(entrypoint, "__name__", str(entrypoint))


def _options_of(config: LaunchConfig) -> dict[str, object]:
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


def _failures(outcome: Outcome) -> dict[int, ProcessFailure]:
    """The job's first failure, on whichever node, and then this node's others."""
    generation = outcome.launched.get("generation")
    own = [
        event["cause"] for event in outcome.events if event["event"] == "failure" and event["generation"] == generation
    ]
    failures = {outcome.cause["rank"]: _failure(outcome, outcome.cause)}
    first_at = failures[outcome.cause["rank"]].timestamp
    for cause in own:
        failure = failures.setdefault(cause["rank"], _failure(outcome, cause))
        failure.timestamp = max(failure.timestamp, first_at)  # torch takes the earliest for the root cause
    return failures


def _failure(outcome: Outcome, cause: Event) -> ProcessFailure:
    launched, folder = outcome.launched, outcome.last("agent").get("log_folder")
    local_rank = cause["rank"] - launched["seat"]["first_rank"] if launched else -1
    pid, file = -1, ""
    if 0 <= local_rank < len(launched.get("pids", ())):
        pid = launched["pids"][local_rank]
        path = Path(folder or os.devnull, f"attempt_{launched['generation']}", str(local_rank), "error.json")
        file = str(path) if any(error_files.read(path)) else ""
    else:
        local_rank = -1
    try:
        failure = ProcessFailure(local_rank, pid, cause.get("status") or 1, file)
    except (LookupError, TypeError, ValueError):  # the script wrote a file of its own making
        failure, file = ProcessFailure(local_rank, pid, cause.get("status") or 1, ""), ""
    if not file:
        failure.message = f"{cause['summary']}\n{cause.get('detail', '')}".rstrip()
        failure.timestamp = int(cause.get("at", failure.timestamp))
    return failure
