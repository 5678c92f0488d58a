"""Everything that the user decided, checked and in one place."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ftrun.rendezvous.stores.contract import Credentials, Endpoint

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
PASSED_ON = (*WARNINGS, signal.SIGWINCH)  # to the ranks; they stop nothing
ETCD_USER_VARIABLE, ETCD_PASSWORD_VARIABLE = "FTRUN_ETCD_USER", "FTRUN_ETCD_PASSWORD"
DEFAULT_JOB_ID = "none"  # as under torchrun
STDOUT, STDERR = 1, 2  # also the bits of --redirects and --tee


@dataclass(frozen=True)
class Command:
    """What a rank runs. `args` still hold `${local_rank}`."""

    kind: Literal["script", "module", "program", "run_path"]
    target: str
    args: tuple[str, ...] = ()
    python: str = sys.executable


@dataclass(frozen=True)
class OpenMeeting:
    """Stands in `Rendezvous.meeting` when the options leave it to the scheduler where the agents meet."""

    size_given: bool = False
    tcp_only: bool = False
    port: int = 0  # for a store that a node hosts


@dataclass(frozen=True)
class Rendezvous:
    """Where the job's agents meet, how many there are, and how long they wait for each other."""

    job_id: str
    store: Literal["memory", "etcd", "tcp"] = "memory"
    endpoints: tuple[Endpoint, ...] = ()
    endpoint_option: str = "--rdzv-endpoint"  # the option to name when the endpoint is at fault
    credentials: Credentials = field(default_factory=Credentials)
    etcd_prefix: str = "/ftrun"
    is_host: bool | None = None  # of the rendezvous; None finds out by trying to bind
    static: bool = False  # every node has a node_rank of its own
    min_nodes: int = 1
    max_nodes: int = 1
    node_multiple: int = 1
    node_rank: int | None = None
    node_name: str | None = None  # None is the host name
    local_addr: str | None = None  # what the ranks are told as MASTER_ADDR when this node is the first
    master_port: int | None = None  # one node only: the ranks' port
    connect_timeout_s: float = 15.0  # for the store to answer at the start
    join_timeout_s: float = 600.0
    last_call_s: float = 5.0
    node_timeout_s: float = 10.0
    expected_nodes: int = 0  # that the scheduler is known to be starting
    nodes_return: bool = False  # the scheduler starts a node that goes away again, under its name
    meeting: OpenMeeting | None = None  # until it is over, the store and its endpoints mean nothing


@dataclass(frozen=True)
class Logs:
    """Where the ranks' output goes."""

    directory: Path | None = None  # None is the default place; /dev/null keeps no files
    redirects: int | Mapping[int, int] = 0  # bits for all ranks, or by local rank
    tee: int | Mapping[int, int] = 0
    console_ranks: frozenset[int] | None = None  # --local-ranks-filter
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()
    prefix_template: str = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Deadlines:
    """The long waits that no option sets. Tests shorten them."""

    suspicious_s: float = 10.0  # before this, ranks that stand still are not even looked at
    proof_s: float = 60.0  # of standing still, before the evidence of a hang counts
    start_up_s: float = 300.0  # the least that --hang-timeout allows before the first step
    auto_s: float = 60.0  # the least that --hang-timeout=auto allows
    auto_until_first_save_s: float = 600.0  # the first evaluation and save are yet to be seen
    lagging_mount_s: float = 10.0  # for a node to see the newest checkpoint
    stale_mount_s: float = 90.0  # for a node to see any
    lingering_s: float = 15.0  # for exit handlers, once the main thread has ended with an error
    trial_s: float = 20.0  # for a pair of nodes on CPUs to finish its test under --node-check
    kill_s: float = 65.0  # for a process to die of SIGKILL


@dataclass(frozen=True)
class Settings:
    """The result of parsing the options. A scheduler may adjust it, and the agent then only reads it."""

    command: Command
    rendezvous: Rendezvous
    nproc: int = 1
    role: str = "default"
    logs: Logs = field(default_factory=Logs)
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    rank_cpus: tuple[frozenset[int], ...] = ()  # by local rank, if the binding applies
    stop_signals: tuple[str, ...] = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    shutdown_timeout_s: float = 30.0

    checkpoint_dir: Path | None = None  # absolute
    checkpoint_pattern: str | None = None
    resume_arg: tuple[str, ...] = ()  # split into words; `{}` stands for the path
    resume_from: str = ""  # an absolute path, or "none"
    rehearse: bool = False
    restart_on_nan: bool = False
    autosave: bool = False
    max_restarts: int | None = None
    max_restarts_without_progress: int | None = 3
    restart_delay_s: float = 15.0
    gpu_release_timeout_s: float = 300.0
    hang_timeout_s: float | Literal["auto"] | None = None
    requeue: bool = False
    node_check: bool = False
    health_check: str | None = None
    health_check_timeout_s: float = 120.0
    on_event: str | None = None
    standby: bool = True
    standby_imports: tuple[str, ...] = ()
    hook: bool = True
    metrics_addr: Endpoint | None = None

    debug: bool = False
    deadlines: Deadlines = field(default_factory=Deadlines)

    scheduler_job: str | None = None  # the scheduler's id for the job
    time_left_s: Callable[[], float | None] | None = None  # asks it about the job's time limit, and may block
    signals_may_reach_ranks: bool = False  # the scheduler may signal every process, and not ftrun alone
    shared_output: Literal["first", "other"] | None = None  # our place among the nodes whose output is merged
    journal_copy: Path | None = None  # a folder, for the Python caller that waits for us
    notices: tuple[str, ...] = ()  # lines to print once at the start
