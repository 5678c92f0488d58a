"""A job's story as one HTML page, which holds no script and loads nothing."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shlex
import time
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import jinja2
from markupsafe import Markup

from ftrun import __version__
from ftrun.ctl import timeline
from ftrun.ctl.status import moment
from ftrun.ctl.summary import Failure, JobSummary, NodeSummary
from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.records import REQUESTED
from ftrun.text import printable
from ftrun.words import duration, plural, rank_ranges

T = TypeVar("T")
FIRST_SHOWN, LAST_SHOWN = 10, 90  # of the failures, and of the generations
MAX_ROWS = 100  # of any other list
_KINDS = {
    "timeout": "collective timeout",
    "node_lost": "lost node",
    "node_unfit": "unfit node",
    "grow": "more nodes",
    "setup": "set-up",
}
_STAGES = {
    "detect": "noticing",
    "teardown": "ending the ranks",
    "gpu_release": "GPU release",
    "node_wait": "waiting for a node",
    "rendezvous": "rendezvous",
    "start": "start-up",
    "first_step": "to the first step",
}
_VERDICTS = {
    "succeeded": ("good", "The job succeeded"),
    "running": ("good", "The job is running"),
    "gathering": ("warn", "The job is waiting to start a generation"),
    "stopping": ("warn", "The job is ending a generation"),
    "stopped": ("warn", "The job was stopped"),
    "failed": ("bad", "The job failed"),
}


@dataclass
class _Host:
    """All agents that ran under one node name."""

    name: str
    agents: list[NodeSummary] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    work_lost_s: float = 0.0


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": duration, "moment": moment, "plural": plural, "kind": _kind, "ranks": _ranks}
    return environment.from_string(files("ftrun.ctl").joinpath("report.html").read_text(encoding="utf-8"))


def render(summary: JobSummary) -> str:
    faults = [failure for failure in summary.failures if failure.kind not in REQUESTED]
    shown = _ends(summary.failures)
    unknown = "The job has gone silent" if summary.nodes else "The job's journal cannot be read"
    tone, headline = _VERDICTS.get(summary.phase, ("bad", unknown))
    if summary.stalled:
        tone, headline = "bad", "The job is stalled"
    recovery_s = {name: sum(_stages_of(failure).get(name, 0) for failure in summary.failures) for name in _STAGES}
    return _template().render(
        summary=summary,
        version=__version__,
        zone=time.strftime("%Z"),
        tone=tone,
        headline=headline,
        command=shlex.join(summary.command),
        faults=faults,
        fault_kinds=Counter(fault.kind for fault in faults).most_common(),
        requested=REQUESTED,
        failures=shown,
        anchors={failure.generation for failure in shown},
        longest_recovery_s=max((sum(failure.recovery_s.values()) for failure in shown), default=0) or 1,
        recovery_s=recovery_s,
        recoveries=sum(bool(failure.recovery_s) for failure in summary.failures),
        stages=_STAGES,
        stages_of=_stages_of,
        generations=_ends(summary.generations),
        hosts=_hosts(summary, faults),
        timeline=timeline.draw(summary),
        first_shown=FIRST_SHOWN,
        max_rows=MAX_ROWS,
    )


def write(summary: JobSummary, wanted: Path | None) -> Path:
    """Write the report, and return its path. It is always a new file, as private as the journals that it quotes."""
    page = render(summary).encode()
    stem = "ftrun-report-" + re.sub(r"[^\w.-]", "-", summary.run_id, flags=re.ASCII)[:60]
    for number in itertools.count(1):
        path = wanted or Path(f"{stem}.html" if number == 1 else f"{stem}-{number}.html")
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(page)
            break
        except FileExistsError:
            if wanted:
                raise UsageError(f"{path} exists, and is left alone; give -o another name") from None
        except OSError as error:
            raise UsageError(f"cannot write {path} ({error.strerror}); give -o another place") from None
    return path.absolute()


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _kind(kind: str) -> str:
    return _KINDS.get(kind, kind)


def _ranks(node: NodeSummary) -> str:
    return rank_ranges(range(node.first_rank, node.first_rank + node.ranks)) if node.first_rank is not None else ""


def _ends(items: list[T]) -> list[T]:
    return items[:FIRST_SHOWN] + items[FIRST_SHOWN:][-LAST_SHOWN:]


def _hosts(summary: JobSummary, faults: list[Failure]) -> list[_Host]:
    """Group the agents and the faults by node name. The nodes with the most faults come first."""
    hosts: dict[str, _Host] = {}
    for node in summary.nodes:
        hosts.setdefault(node.name, _Host(node.name)).agents.append(node)
    for fault in faults:
        if fault.node:
            host = hosts.setdefault(fault.node, _Host(fault.node))
            host.kinds[fault.kind] += 1
            host.work_lost_s += fault.work_lost_s or 0
    return sorted(hosts.values(), key=lambda h: (-h.kinds.total(), not any(a.reason for a in h.agents), h.name))


def _stages_of(failure: Failure) -> dict[str, float]:
    """The stages of a recovery, with the wait for a node as a stage of its own.

    In JSON it is part of the rendezvous.
    """
    seconds = dict(failure.recovery_s)
    if "rendezvous" in seconds:
        seconds["node_wait"] = min(failure.node_wait_s, seconds["rendezvous"])
        seconds["rendezvous"] -= seconds["node_wait"]
    return {name: seconds[name] for name in _STAGES if name in seconds}
