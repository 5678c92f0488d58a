"""The `ftctl` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ftrun import __version__
from ftrun.errors import EXIT_DONE, EXIT_SIGNAL_BASE, EXIT_USAGE, FtrunError, UsageError
from ftrun.text import printable, wants_colour

if TYPE_CHECKING:
    from ftrun.ctl.job import Job
    from ftrun.settings import Rendezvous

WATCH_EVERY_S = 2.0
_EXAMPLES = """examples:
  ftctl status --watch           the newest job that was started from this folder
  ftctl report 418263            a Slurm job
  ftctl checkpoints out          what a launch would resume from, and why
  ftctl drain node07 logs/       the newest job in a --log-dir
  ftctl stop --after-checkpoint --rdzv-endpoint=etcd1:2379 --rdzv-id=run1
  srun ftctl doctor --checkpoint-dir=/shared/run1"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform != "linux":
        print(f"ftctl: this is {sys.platform}, and ftctl runs on Linux only", file=sys.stderr)
        return EXIT_USAGE
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parser().parse_args(list(map(_with_hyphens, words)) or ["status"])
        code: int = args.run(args)
        sys.stdout.flush()
    except FtrunError as error:
        if "--json" in words:
            print_json({"format": 1, "error": str(error)})
        print(f"ftctl: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return EXIT_SIGNAL_BASE + 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return EXIT_DONE
    return code


def _with_hyphens(word: str) -> str:
    """Long options take - or _, as ftrun's do."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="ftctl",
        description="Look at an ftrun job, or steer it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"ftctl {__version__}")
    commands = top.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add(name: str, meaning: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=meaning, description=meaning, allow_abbrev=False)

    def command(name: str, meaning: str, *, node: bool = False, job: bool = True) -> argparse.ArgumentParser:
        """Add a command that has --json, and the options by which to reach a job's etcd."""
        made = add(name, meaning)
        made.add_argument("--json", action="store_true", help="print JSON")
        if node:
            made.add_argument("node", metavar="NODE", help="as `ftctl status` names it")
        if job:
            made.add_argument(
                "job",
                nargs="?",
                metavar="JOB",
                help="a log folder, Slurm job id or rendezvous id (default: the newest job started from this folder)",
            )
        for option, value, text in (
            ("rdzv-endpoint", "HOST:PORT,...", "the job's etcd"),
            ("rdzv-id", "ID", "the job's id there"),
            ("rdzv-conf", "K=V,...", "TLS files and the prefix, as for ftrun"),
        ):
            made.add_argument(f"--{option}", metavar=value, help=text)
        made.add_argument("--rdzv-backend", choices=("etcd", "etcd-v2"), help="accepted, as the job's options have it")
        return made

    status = command("status", "say whether the job is training, and what has broken")
    status.add_argument("--watch", action="store_true", help="keep showing it until the job ends")
    status.set_defaults(run=_status)
    report = command("report", "write one HTML page on what happened and what it cost")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="a new file (default: ftrun-report-ID.html)")
    report.set_defaults(run=_report)
    for name, meaning in (
        ("restart", "start a new generation; it costs no budget"),
        ("drain", "take a node out of the job"),
        ("stop", "end the job, with exit code 143"),
    ):
        steering = command(name, meaning, node=name == "drain")
        steering.add_argument("--after-checkpoint", action="store_true", help="wait for the next checkpoint first")
        steering.set_defaults(run=_steer)
    checkpoints = add("checkpoints", "show what a checkpoint folder holds, and what a launch would choose and move")
    checkpoints.add_argument("folder", nargs="?", metavar="DIR", help="default: as for ftrun, or the newest job's")
    checkpoints.add_argument("--checkpoint-pattern", metavar="GLOB", help="as for ftrun")
    checkpoints.add_argument("--restore", nargs="?", const="", metavar="NAME", help="undo the last move, or NAME's")
    checkpoints.add_argument("--json", action="store_true", help="print JSON")
    checkpoints.set_defaults(run=_checkpoints)
    verdict = add("verdict", "in a Slurm batch script, after srun: say how the job ended, and exit with its code")
    verdict.add_argument("--json", action="store_true", help="print JSON")
    verdict.set_defaults(run=_verdict)
    bad_nodes = add("bad-nodes", "print the nodes that were at fault lately, as a list for sbatch --exclude")
    bad_nodes.add_argument("--forget", metavar="NODE", help="take one off the list")
    bad_nodes.add_argument("--json", action="store_true", help="print JSON")
    bad_nodes.set_defaults(run=_bad_nodes)
    doctor = command("doctor", "check this node, or under srun all nodes, for what would make a job fail", job=False)
    for option, value, text in (
        ("config", "FILE", "the job's options; FTRUN_* and ./pyproject.toml count too"),
        ("checkpoint-dir", "DIR", "as for ftrun"),
        ("checkpoint-pattern", "GLOB", "as for ftrun"),
        ("only", "CHECK,...", "of torch, etcd, gpus, folder, checkpoints, stacks, shm and all-reduce"),
        ("timeout", "T", "for each check, and for the other nodes to arrive (default 30s)"),
    ):
        doctor.add_argument(f"--{option}", metavar=value, help=text)
    doctor.add_argument("--nnodes", default="1", metavar="N", help="outside srun: how many nodes meet in etcd")
    doctor.set_defaults(run=_doctor)
    return top


def print_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value)), flush=True)  # escapes all but ASCII, so a terminal obeys none of it


def _etcd_options(args: argparse.Namespace) -> Rendezvous:
    from ftrun.launcher.options import table
    from ftrun.launcher.options.rendezvous import read_rendezvous
    from ftrun.launcher.options.sources import OptionEntry, OptionValues

    typed = (
        (table.RDZV_BACKEND, "etcd"),
        (table.RDZV_ENDPOINT, args.rdzv_endpoint),
        (table.RDZV_ID, args.rdzv_id),
        (table.RDZV_CONF, args.rdzv_conf),
    )
    entries = {option.name: OptionEntry(text, option.flag) for option, text in typed if text}
    return read_rendezvous(OptionValues(entries), os.environ, [])


def _job_of(args: argparse.Namespace) -> Job:
    from ftrun.ctl.job import EtcdBackedJob, LoggedJob

    if not args.rdzv_endpoint:
        return LoggedJob(args.job or args.rdzv_id, os.environ)
    args.rdzv_id = args.rdzv_id or args.job
    if not args.rdzv_id:
        raise UsageError("--rdzv-endpoint needs the job's --rdzv-id")
    return EtcdBackedJob(_etcd_options(args), os.environ)


def _status(args: argparse.Namespace) -> int:
    from ftrun.ctl.status import render

    job = _job_of(args)
    while True:
        summary = job.summary()
        if args.json:
            print_json(summary)
        else:
            fresh_screen = "\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n"
            print(fresh_screen * args.watch + render(summary, wants_colour(1)), flush=True)
        if not args.watch or summary.ended_at:
            return EXIT_DONE
        time.sleep(WATCH_EVERY_S)


def _report(args: argparse.Namespace) -> int:
    from ftrun.ctl import report

    summary = _job_of(args).summary()
    if args.output or not args.json:
        path = report.write(summary, args.output)
        print(printable(f"wrote {path}"), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print_json(summary)
    return EXIT_DONE


def _checkpoints(args: argparse.Namespace) -> int:
    from ftrun.ctl import checkpoints

    return checkpoints.run(args, print_json)


def _verdict(args: argparse.Namespace) -> int:
    from ftrun.ctl import verdict

    return verdict.run(os.environ, print_json if args.json else None)


def _bad_nodes(args: argparse.Namespace) -> int:
    from ftrun.ctl import bad_nodes

    return bad_nodes.run(args, print_json)


def _doctor(args: argparse.Namespace) -> int:
    from ftrun.ctl.doctor import command

    return command.run(args, print_json)


def _steer(args: argparse.Namespace) -> int:
    from ftrun.ctl.steer import steer

    node = getattr(args, "node", "")
    outcome = steer(_job_of(args), args.command, node, args.after_checkpoint)
    if args.json:
        print_json(outcome)
    else:
        when = "after its next checkpoint" if args.after_checkpoint else "now"
        print(printable(f"job {outcome['run_id']} will {' '.join([args.command, *filter(None, [node])])} {when}"))
    return EXIT_DONE
