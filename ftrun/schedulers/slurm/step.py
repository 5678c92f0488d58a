"""What Slurm tells a task about itself."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftrun.errors import UsageError
from ftrun.node.processes import tree

MAX_HOSTS = 100_000
_MAX_NAME_CHARS = 255
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's interactive shell is such a step


@dataclass(frozen=True)
class SlurmStep:
    """One srun, as this task's variables describe it."""

    cluster: str
    job: int
    requeues: int
    number: int
    nodes: tuple[str, ...]
    node_index: int
    tasks: int
    gpus: int

    @property
    def node(self) -> str:
        return self.nodes[self.node_index]

    @property
    def job_id(self) -> str:
        return f"slurm-{self.job}-{self.requeues}"


def read_step(environ: Mapping[str, str]) -> SlurmStep | None:
    """The step that this process is a task of.

    That is None outside Slurm, and in a batch or interactive shell, where no other node runs the same command.
    """
    needed = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_NODEID"
    if not all(environ.get(name) for name in needed) or _is_interactive_shell(environ) or _is_batch(environ):
        return None
    job, step, index = (number(environ, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID"))
    if not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    nodes = expand_hosts(environ["SLURM_STEP_NODELIST"])
    if environ.get("SLURMD_NODENAME") in nodes:
        index = nodes.index(environ["SLURMD_NODENAME"])
    if not 0 <= index < len(nodes):
        raise UsageError(f"SLURM_NODEID is {index}, but SLURM_STEP_NODELIST has {len(nodes)} nodes; do not set them")
    return SlurmStep(
        cluster=cluster_name(environ),
        job=job,
        requeues=number(environ, "SLURM_RESTART_COUNT"),
        number=step,
        nodes=nodes,
        node_index=index,
        tasks=number(environ, "SLURM_STEP_NUM_TASKS") or number(environ, "SLURM_NTASKS") or len(nodes),
        gpus=_gpus(environ),
    )


def _is_interactive_shell(environ: Mapping[str, str]) -> bool:
    """Whether this runs in the shell of `srun --pty`.

    Steps started from there inherit its variable, but no terminal.
    """
    if "SLURM_PTY_PORT" not in environ:
        return False
    task = number(environ, "SLURM_TASK_PID")
    if task == os.getpid():
        return False
    has_terminal = tree.has_terminal(task)
    return os.isatty(0) if has_terminal is None else has_terminal  # a container may hide the task


def _is_batch(environ: Mapping[str, str]) -> bool:
    """Whether this runs in a batch script.

    A job that was submitted from inside a step inherits that step's variables.
    """
    with suppress(OSError):
        words = Path(f"/proc/{number(environ, 'SLURM_TASK_PID')}/cmdline").read_bytes().split(b"\0")
        return any(word.endswith(b"/slurm_script") for word in words[:3])  # the interpreter may have an option
    return False


def cluster_name(environ: Mapping[str, str]) -> str:
    return re.sub(r"\W", "-", environ.get("SLURM_CLUSTER_NAME", "slurm"))


def number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ.get(name) or 0)
    except ValueError:
        raise UsageError(f"{name} is {environ[name][:50]!r}, which is no number; leave it to Slurm") from None


def _gpus(environ: Mapping[str, str]) -> int:
    """How many GPUs Slurm has granted on this node, or fewer if CUDA_VISIBLE_DEVICES shows fewer."""
    granted = number(environ, "SLURM_GPUS_ON_NODE") or _count(environ.get("SLURM_STEP_GPUS", ""))
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    return granted if visible is None else min(granted, _count(visible))


def _count(comma_list: str) -> int:
    return sum(bool(item.strip()) for item in comma_list.split(","))


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """Expand a host list: `a[01-02,7],b` is a01, a02, a7 and b. scontrol could do it, but containers often lack it."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\]]|\[[^\]\[]*\])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = (_expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces))
        names = [""]
        for endings in choices:
            if len(hosts) + len(names) * len(endings) > MAX_HOSTS or len(names[0] + endings[0]) > _MAX_NAME_CHARS:
                raise _odd_list("is too long")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return tuple(hosts)


def _expand_ranges(ranges: str) -> list[str]:
    found: list[str] = []
    for item in ranges.split(","):
        bounds = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", item)
        numbers = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
        if not bounds or not 0 < len(numbers) <= MAX_HOSTS - len(found):
            raise _odd_list(f"has the odd range {item[:50]!r}")
        found += (str(value).zfill(len(bounds[1])) for value in numbers)
    return found


def _odd_list(why: str) -> UsageError:
    return UsageError(f"SLURM_STEP_NODELIST {why}; leave it to Slurm")
