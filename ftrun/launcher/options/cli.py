"""From a command line and an environment to checked Settings."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from ftrun import __version__
from ftrun.errors import EXIT_DONE, UsageError
from ftrun.launcher.options import arguments, config_file, values
from ftrun.launcher.options.command import read_command
from ftrun.launcher.options.help import completion_scripts, help_text
from ftrun.launcher.options.rendezvous import read_rendezvous
from ftrun.launcher.options.sources import Entry, OptionValues, from_environment, quoted
from ftrun.launcher.options.table import OPTIONS
from ftrun.rendezvous.protocol.records import MAX_RANKS_PER_NODE
from ftrun.schedulers.slurm.step import read_step
from ftrun.settings import Logs, Rendezvous, Settings

_NUMA_BINDINGS = ("node", "socket", "exclusive", "core-complex")
_IDLE_OPTIONS = {
    "monitor-interval": values.positive_duration_s,
    "start-method": values.one_of("spawn", "fork", "forkserver"),
    "event-log-handler": str,
}


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """`argv` comes without the program's name. Raises UsageError; --help and --version print and raise SystemExit."""
    flags, command_words = arguments.split(argv)
    if "help" in flags or "version" in flags:
        print(help_text().rstrip() if "help" in flags else f"ftrun {__version__}")
        raise SystemExit(EXIT_DONE)
    if shell := flags.get("print-completion"):
        scripts = completion_scripts()
        print(scripts[shell.read(values.one_of(*scripts))])
        raise SystemExit(EXIT_DONE)
    options = OptionValues(*option_layers(flags, environ))
    notices: list[str] = []
    _note_idle_options(options, notices)
    _require_checkpoint_dir(options)
    max_restarts = options.read("max-restarts", values.cap, None)
    default_without_progress = Settings.max_restarts_without_progress if max_restarts is None else None
    rendezvous = read_rendezvous(options, environ, notices)
    slurm_gpus = rendezvous.slurm.step.gpus if rendezvous.slurm else 0
    nproc = options.read("nproc-per-node", lambda text: _nproc(text, environ), slurm_gpus or Settings.nproc)
    numa_binding = options.read("numa-binding", values.one_of(*_NUMA_BINDINGS), None)
    return Settings(
        rendezvous=rendezvous,
        nproc=nproc,
        role=options.read("role", values.name, Settings.role),
        logs=_logs(options, environ, notices),
        virtual_local_rank=_virtual_local_rank(options, nproc, environ),
        numa_binding=numa_binding,
        rank_cpus=_rank_cpus(numa_binding, nproc, environ, notices) if numa_binding else (),
        stop_signals=_stop_signals(options, notices),
        shutdown_timeout_s=options.read("shutdown-timeout", values.duration_s, Settings.shutdown_timeout_s),
        checkpoint_dir=options.read("checkpoint-dir", _checkpoint_dir, None),
        checkpoint_pattern=options.read("checkpoint-pattern", str, None),
        resume_arg=options.read("resume-arg", values.words, ()),
        resume_from=options.read("resume-from", _resume_from, ""),
        rehearse=options.switch("rehearse"),
        max_restarts=max_restarts,
        max_restarts_without_progress=options.read(
            "max-restarts-without-progress", values.cap, default_without_progress
        ),
        gpu_release_timeout_s=options.read("gpu-release-timeout", values.duration_s, Settings.gpu_release_timeout_s),
        hang_timeout_s=options.read("hang-timeout", values.hang_timeout_s, None),
        health_check=options.read("health-check", str, None),
        health_check_timeout_s=options.read(
            "health-check-timeout", values.positive_duration_s, Settings.health_check_timeout_s
        ),
        on_event=options.read("on-event", str, None),
        standby=not (options.switch("no-standby") or options.switch("no-hook")),
        hook=not options.switch("no-hook"),
        metrics_addr=options.read("metrics-addr", values.listening_address, None),
        debug=options.switch("debug"),
        scheduler_job=environ.get("SLURM_JOB_ID"),
        signals_may_reach_ranks="SLURM_STEP_ID" in environ,
        shared_output=_shared_output(rendezvous, environ),
        # After the options: when one of them took the script for its value, that is the error to see.
        command=read_command(options, command_words, environ, notices),
        notices=tuple(notices),
    )


def option_layers(flags: Mapping[str, Entry], environ: Mapping[str, str]) -> list[Mapping[str, Entry]]:
    """Every source of options, the strongest first."""
    layers = [flags, from_environment(environ)]
    if config := OptionValues(*layers).read("config", values.path, None):
        layers.append(config_file.from_config(config))
    layers.append(config_file.from_pyproject(Path("pyproject.toml")))
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return [*layers, {"shutdown-timeout": Entry(environ.get(variable, ""), variable)}]


def _note_idle_options(options: OptionValues, notices: list[str]) -> None:
    for name, reader in _IDLE_OPTIONS.items():
        if options.read(name, reader, None) is not None:
            notices.append(f"{options.origin(name)} has no effect: {OPTIONS[name].help}")


def _require_checkpoint_dir(options: OptionValues) -> None:
    unseen = ["resume-arg", "rehearse"] if options.switch("no-hook") else []  # only the hook can tell where that is
    for name in ("checkpoint-pattern", "resume-from", *unseen):
        if name in options and "checkpoint-dir" not in options:
            raise UsageError(f"{options.origin(name)} needs --checkpoint-dir, the folder where the script saves")


def _nproc(text: str, environ: Mapping[str, str]) -> int:
    expected = f"a number from 1 to {MAX_RANKS_PER_NODE}, cpu, auto, or a kind of device that this node has"
    if text in ("gpu", "auto"):
        from ftrun.node.accelerators.gpus import visible_gpu_count

        if gpus := visible_gpu_count(environ):
            return gpus
        if text == "gpu":
            raise ValueError("a number, cpu or auto, as no GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)")
    if text in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    if text.isidentifier():
        from ftrun.launcher.options.torch_plugins import device_count

        ranks = device_count(text)
    else:
        ranks = int(text) if text.strip().isdecimal() and len(text) < 20 else 0
    if not 0 < ranks <= MAX_RANKS_PER_NODE:
        raise ValueError(expected)
    return ranks


def _virtual_local_rank(options: OptionValues, nproc: int, environ: Mapping[str, str]) -> bool:
    if not options.switch("virtual-local-rank"):
        return False
    from ftrun.node.accelerators.gpus import visible_gpu_count

    if (visible := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        devices, where = visible_gpu_count(environ) or nproc, "this node has"
    else:
        devices, where = sum(bool(item.strip()) for item in visible.split(",")[:nproc]), "CUDA_VISIBLE_DEVICES lists"
    if devices < nproc:
        raise UsageError(
            f"{options.origin('virtual-local-rank')} needs a GPU for each of {nproc} rank(s), but {where} {devices}; "
            "lower --nproc-per-node"
        )
    return True


def _rank_cpus(mode: str, nproc: int, environ: Mapping[str, str], notices: list[str]) -> tuple[frozenset[int], ...]:
    from ftrun.node.accelerators import numa
    from ftrun.node.accelerators.gpus import visible_pci_addresses

    try:
        return numa.cpus_by_gpu(mode, visible_pci_addresses(environ), nproc, os.sched_getaffinity(0))
    except numa.CannotBind as why:
        notices.append(f"--numa-binding={mode} has no effect, and the ranks run unbound: {why}")
        return ()


def _shared_output(rendezvous: Rendezvous, environ: Mapping[str, str]) -> Literal["first", "other"] | None:
    step = read_step(environ)
    if step is None or len(step.nodes) == 1 or rendezvous.max_nodes == 1:
        return None
    return "other" if step.node_index else "first"


def _stop_signals(options: OptionValues, notices: list[str]) -> tuple[str, ...]:
    names = options.read("signals-to-handle", values.signal_names, Settings.stop_signals)
    for name in names:
        if not values.is_catchable(name):
            notices.append(f"ignoring {quoted(name)} in {options.origin('signals-to-handle')}: it cannot be handled")
    return tuple(filter(values.is_catchable, names))


def _logs(options: OptionValues, environ: Mapping[str, str], notices: list[str]) -> Logs:
    logs = Logs(
        directory=options.read("log-dir", _log_dir, None),
        redirects=options.read("redirects", values.streams, 0),
        tee=options.read("tee", values.streams, 0),
        console_ranks=options.read("local-ranks-filter", values.local_ranks, None),
        stdout_filters=options.read("duplicate-stdout-filters", values.substrings, ()),
        stderr_filters=options.read("duplicate-stderr-filters", values.substrings, ()),
        prefix_template=options.read(
            "log-line-prefix-template",
            str,
            environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or Logs.prefix_template,
        ),
    )
    if options.read("logs-specs", str, "default") == "default":
        return logs
    from ftrun.launcher.options.torch_plugins import apply_logs_specs

    notices.append(f"{options.origin('logs-specs')} chooses the log folder; the layout inside it is the default one")
    return options.read("logs-specs", lambda name: apply_logs_specs(name, logs), logs)


def _log_dir(text: str) -> Path:
    return Path(text) if text == os.devnull else _folder(text, os.W_OK, "written")


def _checkpoint_dir(text: str) -> Path:
    if "://" in text:
        raise ValueError("a folder on a mounted file system, since ftrun cannot look into an object store")
    return _folder(text, os.R_OK, "read")


def _resume_from(text: str) -> str:
    if "://" in text:
        raise ValueError("none, or a checkpoint on a mounted file system")
    return "none" if text.strip().lower() == "none" else os.path.abspath(values.path(text))


def _folder(text: str, access: int, verb: str) -> Path:
    """A folder that is not there yet is fine, if nothing stands in its way."""
    folder = Path(os.path.abspath(values.path(text)))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        raise ValueError(f"a folder, but {quoted(str(existing))} is a file")
    needed = access if existing == folder or access == os.W_OK else 0
    if not os.access(existing, needed | os.X_OK):
        raise ValueError(f"a folder that can be {verb}, but permission on {quoted(str(existing))} is denied")
    return folder
