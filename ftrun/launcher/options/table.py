"""The table of options. A row is all there is to know about one: the help, the variables and TOML follow from it.

A row with a `field` goes straight into Settings. The others are read as `options[table.NAME]` by the code that combines
them. A few are kept as text, because their meaning depends on the node or on another option.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from ftrun.launcher.options import values
from ftrun.launcher.options.option import (
    BY_RANK,
    COMMA_LIST,
    KEYS_AND_VALUES,
    RANGE,
    SHELL_WORDS,
    TEXT_LIST,
    Option,
    OptionGroup,
)
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.settings import DEFAULT_JOB_ID, Logs, Rendezvous, Settings

# Name, value, reader, default; then the help; then the rest. The formatter would give each a line of its own.
# fmt: off

_RUN = OptionGroup("What to run")
NPROC_PER_NODE: Option[str] = _RUN.add(Option(
    "nproc-per-node", "N", str, "1",
    "ranks on this node: a number, gpu, cpu, xpu or auto (default 1)",
    from_torchrun=True,
))
MODULE: Option[bool] = _RUN.add(Option(
    "module", None, values.boolean, False,
    "the script is a module, as with python -m",
    short="m", from_torchrun=True,
))
NO_PYTHON: Option[bool] = _RUN.add(Option(
    "no-python", None, values.boolean, False,
    "the script is a program; run it without Python",
    from_torchrun=True,
))
RUN_PATH: Option[bool] = _RUN.add(Option(
    "run-path", None, values.boolean, False,
    "run the script with runpy.run_path, in ftrun's own interpreter",
    from_torchrun=True,
))
WRAP: Option[bool] = _RUN.add(Option(
    "wrap", None, values.boolean, False,
    "run the command that follows, and take over wherever it starts torchrun",
    is_for_command_line=True,
))
ROLE: Option[str] = _RUN.add(Option(
    "role", "NAME", values.name, Settings.role,
    "the role of this node's ranks (default: default)",
    field="role", from_torchrun=True,
))
VIRTUAL_LOCAL_RANK: Option[bool] = _RUN.add(Option(
    "virtual-local-rank", None, values.boolean, False,
    "each rank sees only its own GPU, and LOCAL_RANK=0",
    from_torchrun=True,
))
NUMA_BINDING: Option[str | None] = _RUN.add(Option(
    "numa-binding", "MODE", values.one_of("node", "socket", "exclusive", "core-complex"), Settings.numa_binding,
    "bind ranks to CPUs near their GPU: node, socket, exclusive or core-complex",
    field="numa_binding", has_pet_variable=False, from_torchrun=True,
))

_CHECKPOINTS = OptionGroup("Checkpoints")
AUTOSAVE: Option[bool] = _CHECKPOINTS.add(Option(
    "autosave", None, values.boolean, Settings.autosave,
    "save and resume the training on the script's behalf",
    field="autosave",
))
CHECKPOINT_DIR: Option[Path | None] = _CHECKPOINTS.add(Option(
    "checkpoint-dir", "DIR", values.checkpoint_dir, Settings.checkpoint_dir,
    "where the script saves (default: learnt from its first save)",
    field="checkpoint_dir",
))
CHECKPOINT_PATTERN: Option[str | None] = _CHECKPOINTS.add(Option(
    "checkpoint-pattern", "GLOB", values.pattern, Settings.checkpoint_pattern,
    "the checkpoints' names, if ftrun does not recognise them",
    field="checkpoint_pattern",
))
RESUME_ARG: Option[tuple[str, ...]] = _CHECKPOINTS.add(Option(
    "resume-arg", "TEMPLATE", values.resume_template, Settings.resume_arg,
    "arguments to append when there is a checkpoint, with {} for its path and {step} for its step",
    field="resume_arg", form=SHELL_WORDS,
))
RESUME_FROM: Option[str] = _CHECKPOINTS.add(Option(
    "resume-from", "PATH|none", values.resume_from, Settings.resume_from,
    "roll back to this checkpoint, or start afresh; applied once",
    field="resume_from",
))
REHEARSE: Option[bool] = _CHECKPOINTS.add(Option(
    "rehearse", None, values.boolean, Settings.rehearse,
    "kill a rank after the first save, and say whether the script resumed",
    field="rehearse",
))

_RECOVERY = OptionGroup("Recovery")
MAX_RESTARTS: Option[int | None] = _RECOVERY.add(Option(
    "max-restarts", "N", values.cap, Settings.max_restarts,
    "a cap on restarts for the whole job (default: no cap)",
    field="max_restarts", from_torchrun=True,
))
MAX_RESTARTS_WITHOUT_PROGRESS: Option[int | None] = _RECOVERY.add(Option(
    "max-restarts-without-progress", "N", values.cap, Settings.max_restarts_without_progress,
    "restarts in a row without a newer checkpoint (default 3, unless --max-restarts is given)",
))
RESTART_DELAY: Option[float] = _RECOVERY.add(Option(
    "restart-delay", "T", values.duration_s, Settings.restart_delay_s,
    "the first pause between restarts that get nowhere (default 15s)",
    field="restart_delay_s",
))
RESTART_ON_NAN: Option[bool] = _RECOVERY.add(Option(
    "restart-on-nan", None, values.boolean, Settings.restart_on_nan,
    "go back to the last finite state when the weights turn to NaN or infinity",
    field="restart_on_nan",
))
HANG_TIMEOUT: Option[float | Literal["auto"] | None] = _RECOVERY.add(Option(
    "hang-timeout", "T", values.hang_timeout_s, Settings.hang_timeout_s,
    "restart when no rank has progressed for this long, or auto (default: off)",
    field="hang_timeout_s",
))
GPU_RELEASE_TIMEOUT: Option[float] = _RECOVERY.add(Option(
    "gpu-release-timeout", "T", values.duration_s, Settings.gpu_release_timeout_s,
    "how long to wait for GPU memory to come free (default 5m)",
    field="gpu_release_timeout_s",
))
NODE_TIMEOUT: Option[float] = _RECOVERY.add(Option(
    "node-timeout", "T", values.positive_duration_s, Rendezvous.node_timeout_s,
    "silence after which a node counts as lost (default 10s)",
))
SHUTDOWN_TIMEOUT: Option[float] = _RECOVERY.add(Option(
    "shutdown-timeout", "T", values.duration_s, Settings.shutdown_timeout_s,
    "how long a rank may take to save when it is stopped (default 30s)",
    field="shutdown_timeout_s", from_torchrun=True,
))
SIGNALS_TO_HANDLE: Option[tuple[str, ...]] = _RECOVERY.add(Option(
    "signals-to-handle", "LIST", values.signal_names, Settings.stop_signals,
    "signals that stop the job (default SIGTERM,SIGINT,SIGHUP,SIGQUIT)",
    form=COMMA_LIST, from_torchrun=True,
))
REQUEUE: Option[bool] = _RECOVERY.add(Option(
    "requeue", None, values.boolean, Settings.requeue,
    "under Slurm, requeue the job after a time limit, a preemption or failed machines",
    field="requeue",
))
NODE_CHECK: Option[bool] = _RECOVERY.add(Option(
    "node-check", None, values.boolean, Settings.node_check,
    "test the nodes in pairs before the first launch, and after a failure that names none",
    field="node_check",
))
HEALTH_CHECK: Option[str | None] = _RECOVERY.add(Option(
    "health-check", "COMMAND", str, Settings.health_check,
    "a check that this node must pass before each launch",
    field="health_check", form=SHELL_WORDS,
))
HEALTH_CHECK_TIMEOUT: Option[float] = _RECOVERY.add(Option(
    "health-check-timeout", "T", values.positive_duration_s, Settings.health_check_timeout_s,
    "how long that check may take (default 2m)",
    field="health_check_timeout_s",
))
NO_STANDBY: Option[bool] = _RECOVERY.add(Option(
    "no-standby", None, values.boolean, False,
    "always start ranks cold",
))
STANDBY_IMPORT: Option[tuple[str, ...]] = _RECOVERY.add(Option(
    "standby-import", "MODULE", values.modules, Settings.standby_imports,
    "let standbys preload this library too; may be repeated",
    field="standby_imports", form=COMMA_LIST, is_repeatable=True,
))
NO_HOOK: Option[bool] = _RECOVERY.add(Option(
    "no-hook", None, values.boolean, False,
    "run nothing of ftrun's inside the ranks",
))

_NODES = OptionGroup("Several nodes")
NNODES: Option[tuple[int, int]] = _NODES.add(Option(
    "nnodes", "N|MIN:MAX", values.node_range, (1, 1),
    "how many nodes train (default 1)",
    form=RANGE, from_torchrun=True,
))
NODE_MULTIPLE: Option[int] = _NODES.add(Option(
    "node-multiple", "N", values.positive_count, Rendezvous.node_multiple,
    "train only on a multiple of this many nodes (default 1)",
))
STANDALONE: Option[bool] = _NODES.add(Option(
    "standalone", None, values.boolean, False,
    "one node, whatever the other rendezvous options say",
    from_torchrun=True,
))
RDZV_BACKEND: Option[str] = _NODES.add(Option(
    "rdzv-backend", "NAME", values.one_of("static", "c10d", "etcd", "etcd-v2"), "static",
    "static (default), c10d, or etcd, which survives the loss of any node",
    from_torchrun=True,
))
RDZV_ENDPOINT: Option[str] = _NODES.add(Option(
    "rdzv-endpoint", "HOST:PORT", str, "",
    "where the agents meet; for etcd, a comma list",
    form=COMMA_LIST, from_torchrun=True,
))
RDZV_ID: Option[str] = _NODES.add(Option(
    "rdzv-id", "ID", values.name, DEFAULT_JOB_ID,  # nodes that were given no id must still agree on one
    "the job's id, the same on every node",
    from_torchrun=True,
))
RDZV_CONF: Option[str] = _NODES.add(Option(
    "rdzv-conf", "KEY=VALUE,...", str, "",
    "timeouts and TLS files of the rendezvous",
    form=KEYS_AND_VALUES, from_torchrun=True,
))
NODE_RANK: Option[int | None] = _NODES.add(Option(
    "node-rank", "N", values.count, None,
    "this node's place in the order of nodes",
    from_torchrun=True,
))
MASTER_ADDR: Option[str] = _NODES.add(Option(
    "master-addr", "HOST", values.host, "127.0.0.1",
    "static: the address of node 0 (default 127.0.0.1)",
    from_torchrun=True,
))
MASTER_PORT: Option[int] = _NODES.add(Option(
    "master-port", "PORT", values.port, 29500,
    "static: the agents' port (default 29500); on one node, the ranks' port",
    from_torchrun=True,
))
LOCAL_ADDR: Option[str | None] = _NODES.add(Option(
    "local-addr", "HOST", values.host, None,
    "this node's address (default: the one that reached the rendezvous)",
    from_torchrun=True,
))

_OUTPUT = OptionGroup("Output and monitoring")
LOG_DIR: Option[Path | None] = _OUTPUT.add(Option(
    "log-dir", "DIR", values.log_dir, Logs.directory,
    "where logs are kept",
    from_torchrun=True,
))
REDIRECTS: Option[int | Mapping[int, int]] = _OUTPUT.add(Option(
    "redirects", "STREAMS", values.streams, Logs.redirects,
    "to files only: 1 stdout, 2 stderr, 3 both, or by rank as 0:1,1:3",
    form=BY_RANK, short="r", from_torchrun=True,
))
TEE: Option[int | Mapping[int, int]] = _OUTPUT.add(Option(
    "tee", "STREAMS", values.streams, Logs.tee,
    "to files and, with a prefix, to the console; values as for --redirects",
    form=BY_RANK, short="t", from_torchrun=True,
))
LOG_LINE_PREFIX_TEMPLATE: Option[str] = _OUTPUT.add(Option(
    "log-line-prefix-template", "TEXT", str, Logs.prefix_template,
    "that prefix, with ${role_name}, ${local_rank}, ${rank}, ${hostname}",
    since_torch_2_14=True, from_torchrun=True,
))
LOCAL_RANKS_FILTER: Option[frozenset[int] | None] = _OUTPUT.add(Option(
    "local-ranks-filter", "LIST", values.local_ranks, Logs.console_ranks,
    "show only these local ranks on the console",
    form=COMMA_LIST, from_torchrun=True,
))
DUPLICATE_STDOUT_FILTERS: Option[tuple[str, ...]] = _OUTPUT.add(Option(
    "duplicate-stdout-filters", "LIST", values.substrings, Logs.stdout_filters,
    "copy teed stdout lines that hold any of these texts to a file",
    form=TEXT_LIST, from_torchrun=True,
))
DUPLICATE_STDERR_FILTERS: Option[tuple[str, ...]] = _OUTPUT.add(Option(
    "duplicate-stderr-filters", "LIST", values.substrings, Logs.stderr_filters,
    "the same for stderr",
    form=TEXT_LIST, from_torchrun=True,
))
LOGS_SPECS: Option[str] = _OUTPUT.add(Option(
    "logs-specs", "NAME", str, "default",
    "a torchrun.logs_specs plug-in, which chooses the log folder",
    has_pet_variable=False, from_torchrun=True,
))
ON_EVENT: Option[str | None] = _OUTPUT.add(Option(
    "on-event", "COMMAND", str, Settings.on_event,
    "a notifier that gets each event as JSON on stdin",
    field="on_event", form=SHELL_WORDS,
))
DEBUG: Option[bool] = _OUTPUT.add(Option(
    "debug", None, values.boolean, Settings.debug,
    "print each decision of this agent, with its reason",
    field="debug",
))
METRICS_ADDR: Option[Endpoint | None] = _OUTPUT.add(Option(
    "metrics-addr", "HOST:PORT", values.listening_address, Settings.metrics_addr,
    "serve Prometheus metrics there (default: off)",
    field="metrics_addr",
))

WITHOUT_EFFECT = OptionGroup("Accepted for torchrun's sake, with no effect")
MONITOR_INTERVAL: Option[float | None] = WITHOUT_EFFECT.add(Option(
    "monitor-interval", "T", values.positive_duration_s, None,
    "ftrun hears of a rank's exit at once",
    from_torchrun=True,
))
START_METHOD: Option[str | None] = WITHOUT_EFFECT.add(Option(
    "start-method", "NAME", values.one_of("spawn", "fork", "forkserver"), None,
    "every rank is a process of its own, started afresh",
    from_torchrun=True,
))
EXIT_BARRIER_TIMEOUT: Option[float | None] = WITHOUT_EFFECT.add(Option(
    "exit-barrier-timeout", "T", values.duration_s, None,
    "a node that has finished waits for as long as the others work",
    since_torch_2_14=True, from_torchrun=True,
))
EVENT_LOG_HANDLER: Option[str | None] = WITHOUT_EFFECT.add(Option(
    "event-log-handler", "NAME", str, None,
    "events go to the journal and to --on-event",
    from_torchrun=True,
))

_GENERAL = OptionGroup("General")
CONFIG: Option[Path | None] = _GENERAL.add(Option(
    "config", "FILE", values.path, None,
    "read options from this TOML file",
))
VERSION: Option[bool] = _GENERAL.add(Option(
    "version", None, values.boolean, False,
    "print the version",
    is_for_command_line=True,
))
PRINT_COMPLETION: Option[str | None] = _GENERAL.add(Option(
    "print-completion", "SHELL", values.one_of("bash", "zsh", "tcsh"), None,
    "print a script that completes the options in bash, zsh or tcsh",
    is_for_command_line=True, since_torch_2_14=True, from_torchrun=True,
))
HELP: Option[bool] = _GENERAL.add(Option(
    "help", None, values.boolean, False,
    "print this help",
    is_for_command_line=True, short="h", from_torchrun=True,
))

# fmt: on

GROUPS = (_RUN, _CHECKPOINTS, _RECOVERY, _NODES, _OUTPUT, WITHOUT_EFFECT, _GENERAL)
OPTIONS = {option.name: option for group in GROUPS for option in group.options}
