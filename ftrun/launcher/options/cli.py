"""From a command line and an environment to checked Settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ftrun import __version__
from ftrun.errors import EXIT_DONE, UsageError
from ftrun.launcher.options import arguments, config_file, devices, table, values
from ftrun.launcher.options.command import read_command
from ftrun.launcher.options.help import completion_scripts, help_text
from ftrun.launcher.options.option import Option
from ftrun.launcher.options.rendezvous import read_rendezvous
from ftrun.launcher.options.sources import OptionEntry, OptionValues, from_environment
from ftrun.launcher.options.values import quoted
from ftrun.schedulers.detect import detect_scheduler
from ftrun.settings import Logs, Settings


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """Turn a command line, without the program's name, into Settings.

    Raises UsageError. --help and --version print, and raise SystemExit.
    """
    return settle(*arguments.split(argv), environ)


def settle(flags: Mapping[str, OptionEntry], command_words: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """The same as `parse`, for a command line that has been split already."""
    if answer := _answer_at_once(flags):
        print(answer)
        raise SystemExit(EXIT_DONE)
    options = OptionValues(*option_layers(flags, environ))
    notices: list[str] = []
    _note_options_without_effect(options, notices)
    _require_checkpoint_dir(options)
    for option in (table.AUTOSAVE, table.RESTART_ON_NAN):
        if options[option] and options[table.NO_HOOK]:
            wanted, no_hook = options.origin(option), options.origin(table.NO_HOOK)
            raise UsageError(f"{wanted} works from inside the ranks, which {no_hook} forbids; drop one of the two")
    rendezvous = read_rendezvous(options, environ, notices)
    scheduler = detect_scheduler(environ)
    nproc = devices.read_nproc(options, environ, scheduler.granted_gpus() if rendezvous.meeting else 0, notices)
    if options[table.REQUEUE] and not scheduler.job:
        notices.append(f"{options.origin(table.REQUEUE)} has no effect outside a Slurm job")
    if options[table.NODE_CHECK] and rendezvous.max_nodes == 1 and rendezvous.store == "memory":
        notices.append(f"{options.origin(table.NODE_CHECK)} has no effect on one node; ftctl doctor checks that")
    if nproc > 1 and "OMP_NUM_THREADS" not in environ:
        notices.append(
            "OMP_NUM_THREADS is set to 1 for each rank, as under torchrun; set it yourself to use more threads"
        )
    return Settings(
        **_plain_fields(options),
        rendezvous=rendezvous,
        nproc=nproc,
        logs=_logs(options, environ, notices),
        virtual_local_rank=devices.read_virtual_local_rank(options, nproc, environ),
        rank_cpus=devices.read_rank_cpus(options, nproc, environ, notices),
        stop_signals=_stop_signals(options, notices),
        max_restarts_without_progress=_max_restarts_without_progress(options),
        standby=not (options[table.NO_STANDBY] or options[table.NO_HOOK]),
        hook=not options[table.NO_HOOK],
        scheduler_job=scheduler.job,
        time_left_s=scheduler.time_left_s if scheduler.job and options[table.AUTOSAVE] else None,
        signals_may_reach_ranks=scheduler.signals_may_reach_ranks,
        shared_output=scheduler.shared_output() if rendezvous.max_nodes > 1 else None,
        # After the options: when one of them took the script for its value, that is the error to see.
        command=read_command(options, command_words, environ, notices),
        notices=tuple(notices),
    )


def option_layers(flags: Mapping[str, OptionEntry], environ: Mapping[str, str]) -> list[Mapping[str, OptionEntry]]:
    """Every source of options, the strongest first."""
    layers = [flags, from_environment(environ)]
    if config := OptionValues(*layers)[table.CONFIG]:
        layers.append(config_file.from_config(config))
    layers.append(config_file.from_pyproject(Path("pyproject.toml")))
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return [*layers, {table.SHUTDOWN_TIMEOUT.name: OptionEntry(environ.get(variable, ""), variable)}]


def _answer_at_once(flags: Mapping[str, OptionEntry]) -> str | None:
    if table.HELP.name in flags:
        return help_text().rstrip()
    if table.VERSION.name in flags:
        return f"ftrun {__version__}"
    entry = flags.get(table.PRINT_COMPLETION.name)
    shell = entry.read(table.PRINT_COMPLETION.reader) if entry else None
    return completion_scripts()[shell] if shell else None


def _plain_fields(options: OptionValues) -> dict[str, Any]:
    return {option.field: options[option] for option in table.OPTIONS.values() if option.field}


def _note_options_without_effect(options: OptionValues, notices: list[str]) -> None:
    for option in table.WITHOUT_EFFECT.options:
        if options[option] is not None:
            notices.append(f"{options.origin(option)} has no effect: {option.help}")


def _require_checkpoint_dir(options: OptionValues) -> None:
    dependents: list[Option[object]] = [table.CHECKPOINT_PATTERN, table.RESUME_FROM]
    if options[table.NO_HOOK]:  # only the hook can tell where the script saves
        dependents += [table.RESUME_ARG, table.REHEARSE]
    for option in dependents:
        if option in options and table.CHECKPOINT_DIR not in options:
            raise UsageError(f"{options.origin(option)} needs --checkpoint-dir, the folder where the script saves")


def _max_restarts_without_progress(options: OptionValues) -> int | None:
    option = table.MAX_RESTARTS_WITHOUT_PROGRESS
    return options.get(option, None if table.MAX_RESTARTS in options else option.default)


def _stop_signals(options: OptionValues, notices: list[str]) -> tuple[str, ...]:
    names, origin = options[table.SIGNALS_TO_HANDLE], options.origin(table.SIGNALS_TO_HANDLE)
    for name in names:
        if not values.is_catchable(name):
            notices.append(f"ignoring {quoted(name)} in {origin}: it cannot be handled")
    return tuple(filter(values.is_catchable, names))


def _logs(options: OptionValues, environ: Mapping[str, str], notices: list[str]) -> Logs:
    template = environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or table.LOG_LINE_PREFIX_TEMPLATE.default
    logs = Logs(
        directory=options[table.LOG_DIR],
        redirects=options[table.REDIRECTS],
        tee=options[table.TEE],
        console_ranks=options[table.LOCAL_RANKS_FILTER],
        stdout_filters=options[table.DUPLICATE_STDOUT_FILTERS],
        stderr_filters=options[table.DUPLICATE_STDERR_FILTERS],
        prefix_template=options.get(table.LOG_LINE_PREFIX_TEMPLATE, template),
    )
    if options[table.LOGS_SPECS] == table.LOGS_SPECS.default:
        return logs
    from ftrun.launcher.options.torch_plugins import apply_logs_specs

    origin = options.origin(table.LOGS_SPECS)
    notices.append(f"{origin} chooses the log folder; the layout inside it is the default one")
    return options.read(table.LOGS_SPECS, lambda name: apply_logs_specs(name, logs), logs)
