"""A job's summary in one screen."""

from __future__ import annotations

import shlex
import time
from collections import Counter

from ftrun.ctl.summary import JobSummary, NodeSummary
from ftrun.rendezvous.protocol.records import REQUESTED
from ftrun.text import printable
from ftrun.words import duration, plural, rank_ranges, some_of

RECENT_FAILURES = 5
NODES_LISTED = 12
_COLOURS = {"running": 32, "succeeded": 32, "failed": 31, "unknown": 31}


def moment(at: float) -> str:
    return time.strftime("%a %Y-%m-%d %H:%M:%S", time.localtime(at))


def render(summary: JobSummary, colour: bool) -> str:
    def ago(at: float) -> str:
        return f"{duration(max(0.0, summary.as_of - at))} ago"

    job = summary.run_id + (f" (Slurm job {summary.slurm_job})" if summary.slurm_job else "")
    phase = ("stalled" if summary.stalled else summary.phase) + (
        "" if summary.exit_code is None else f", exit code {summary.exit_code}"
    )
    rows = [("job", f"{job}: {shlex.join(summary.command)}" if summary.command else job), ("phase", phase)]
    rows += [("", row) for row in (summary.reason or summary.diagnosis).splitlines()]
    if summary.started_at:
        lasted = duration(max(0.0, (summary.ended_at or summary.as_of) - summary.started_at))
        ended = f"; ended {ago(summary.ended_at)}" if summary.ended_at else ""
        rows.append(("time", f"{moment(summary.started_at)}, for {lasted}{ended}"))
    if summary.generation is not None:
        rows.append(("generation", f"{summary.generation}, with {plural(summary.world_size, 'rank')}"))
    if summary.last_progress_at:
        rows.append(
            ("progress", ago(summary.last_progress_at) + ("" if summary.step is None else f", at step {summary.step}"))
        )
    saved = summary.checkpoint
    age = f", saved {duration(saved.age_s)} ago" if saved and saved.age_s is not None else ""
    rows.append(("checkpoint", saved.name + age if saved else "none seen"))
    left = "" if summary.restarts_left is None or summary.ended_at else f", {summary.restarts_left} left"
    rows.append(("restarts", f"{summary.restarts} after a rank failed or hung{left}"))
    if later := summary.generations[1:]:
        warm = [str(generation.number) for generation in later if generation.warm_ranks == generation.world_size]
        which = f" (generation {', '.join(warm[-5:])})" if warm else ""
        rows.append(("standbys", f"{len(warm)} of {plural(len(later), 'restart')} had every rank warm{which}"))
    if summary.goodput is not None:
        rows.append(("goodput", f"{summary.goodput:.1%}; {duration(summary.work_lost_s or 0)} of training was lost"))
    if summary.saving_s is not None:
        spent = {"saving": summary.saving_s, "loading": summary.loading_s, "skipping data": summary.skipping_s}
        rows.append(("spent", ", ".join(f"{duration(seconds or 0)} {what}" for what, seconds in spent.items())))
    if summary.divergence:
        rows.append(("NaN", summary.divergence))
    if times := [step_s for _, step_s in summary.step_times]:
        span = f"; between {_step_time(min(times))} and {_step_time(max(times))} over the job" * (len(times) > 1)
        rows.append(("step time", _step_time(times[-1]) + span))
    if summary.waiting_percent:
        rows.append(("waiting", _waiting(summary.waiting_percent)))
    if summary.pending_request:
        request = " ".join(filter(None, [summary.pending_request, summary.pending_node]))
        rows.append(("pending", f"{request}, after the next checkpoint"))
    rows += _labelled("nodes", _node_rows(summary.nodes))
    faults = [failure for failure in summary.failures if failure.kind not in REQUESTED]
    earlier = len(faults) - RECENT_FAILURES
    failures = [f"{moment(f.at)}  generation {f.generation}: {f.summary}" for f in faults[-RECENT_FAILURES:]]
    rows += _labelled("failures", [f"({earlier} earlier ones are in `ftctl report`)"] * (earlier > 0) + failures)
    rows += _labelled("missing", summary.gaps)

    def show(label: str, text: str) -> str:
        text = printable(text).replace("\n", "\\n")
        if colour and label == "phase":
            text = f"\x1b[1;{33 if summary.stalled else _COLOURS.get(summary.phase, 33)}m{text}\x1b[0m"
        return f"{label:<12}{text}"

    return "\n".join(show(*row) for row in rows)


def _step_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _waiting(percent_by_rank: dict[int, int]) -> str:
    """How much each rank waits. Those that wait least come first, since the others wait for them."""
    ranks = sorted(percent_by_rank, key=lambda rank: (percent_by_rank[rank], rank))
    return f"{some_of(f'rank {rank}: {percent_by_rank[rank]}%' for rank in ranks)} of the time, in collectives"


def _labelled(label: str, rows: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, row) for index, row in enumerate(rows)]


def _node_rows(nodes: list[NodeSummary]) -> list[str]:
    """A line for each node. In a large job, the nodes with nothing to tell share one line."""
    plain = [node for node in nodes if node.ranks and not node.reason and not node.failures]
    folded = plain if len(nodes) > NODES_LISTED else []
    rows = [f"{len(folded)} {folded[0].state}: {some_of(node.name for node in folded)}"] if folded else []
    sharing = Counter(node.name for node in nodes)
    hidden = {node.member for node in folded}
    for node in (node for node in nodes if node.member not in hidden):
        first = node.first_rank or 0
        facts = [node.state + (f" ({node.reason})" if node.reason else "")]
        facts.append(rank_ranges(range(first, first + node.ranks)) if node.ranks else "")
        facts.append(f"{plural(node.failures, 'failure')} began here" if node.failures else "")
        name = node.member if sharing[node.name] > 1 else node.name  # `ftctl drain` takes either
        rows.append(f"{name}: {', '.join(filter(None, facts))}")
    return rows
