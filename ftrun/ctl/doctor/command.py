"""From the doctor's options to its exit code."""

from __future__ import annotations

import argparse
import os
import shutil
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ftrun.ctl.doctor.findings import CHECKS, render
from ftrun.ctl.doctor.job import examine
from ftrun.ctl.doctor.run import Wishes
from ftrun.errors import EXIT_DONE, UsageError
from ftrun.launcher.options import values
from ftrun.launcher.options.cli import option_layers
from ftrun.launcher.options.rendezvous import read_rendezvous
from ftrun.launcher.options.sources import OptionEntry, OptionValues
from ftrun.schedulers.slurm.step import number, read_step
from ftrun.settings import Rendezvous
from ftrun.text import wants_colour

EXIT_PROBLEMS = 1
TIMEOUT_S = 30.0
_ETCD_OPTIONS = ("rdzv-endpoint", "rdzv-id", "rdzv-conf")
_OPTIONS = (*_ETCD_OPTIONS, "config", "checkpoint-dir", "checkpoint-pattern", "only", "timeout")


def run(args: argparse.Namespace, print_json: Callable[[object], None]) -> int:
    wishes = read_wishes(args)
    if read_step(os.environ) and number(os.environ, "SLURM_LOCALID"):
        return EXIT_DONE  # one task on each node is enough
    result = examine(wishes)
    findings = result.findings
    if wishes.step and result.told_by_another:
        return EXIT_DONE  # srun merges the output, and may kill the first task for another's exit code
    passed = all(finding.level != "fail" for finding in findings)
    if args.json:
        print_json({"format": 1, "ok": passed, "findings": findings})
    else:
        print(render(findings, wants_colour(1)))
    return EXIT_DONE if passed else EXIT_PROBLEMS


def read_wishes(args: argparse.Namespace) -> Wishes:
    """Read the doctor's options.

    Those not typed come from where ftrun takes them, so it checks what the job will use.
    """
    typed = {
        name: OptionEntry(text, f"--{name}") for name in _OPTIONS if (text := getattr(args, name.replace("-", "_")))
    }
    layers = option_layers(typed, os.environ)
    options = OptionValues(*layers)
    uses_etcd = "rdzv-endpoint" in typed or options.read("rdzv-backend", str, "").startswith("etcd")
    etcd = _etcd(layers) if uses_etcd else None
    step, nodes = read_step(os.environ), OptionEntry(args.nnodes, "--nnodes").read(values.node_range)[1]
    if nodes > 1 and not step and not (etcd and "rdzv-id" in options):
        raise UsageError("outside srun, the nodes of --nnodes meet in etcd; give --rdzv-endpoint and --rdzv-id")
    folder = options.read("checkpoint-dir", values.path, None)
    # Several sruns of one node each meet in etcd, and not through their steps.
    is_step_used = step is not None and (len(step.nodes) > 1 or not etcd or nodes == 1)
    python = shutil.which(os.environ.get("PYTHON_EXEC") or sys.executable)
    if not python:
        raise UsageError("PYTHON_EXEC names no program; check it, or unset it")
    return Wishes(
        python=python,
        node=step.node if step else socket.gethostname(),
        checks=options.read("only", _checks, CHECKS),
        timeout_s=options.read("timeout", values.positive_duration_s, TIMEOUT_S),
        checkpoint_dir=Path(os.path.abspath(folder)) if folder else None,
        checkpoint_pattern=options.read("checkpoint-pattern", str, None),
        etcd=etcd,
        step=step if is_step_used else None,
        nodes=len(step.nodes) if step and is_step_used else nodes,
    )


def _etcd(layers: Sequence[Mapping[str, OptionEntry]]) -> Rendezvous:
    wanted = ({name: layer[name] for name in _ETCD_OPTIONS if name in layer} for layer in layers)
    return read_rendezvous(
        OptionValues({"rdzv-backend": OptionEntry("etcd", "--rdzv-backend")}, *wanted), os.environ, []
    )


def _checks(text: str) -> tuple[str, ...]:
    return tuple(map(values.one_of(*CHECKS), text.split(",")))
