"""A job's story in one screen."""

from __future__ import annotations

import shlex
import time
from collections import Counter

from ftrun.ctl.story import Node, Story
from ftrun.rendezvous.records import REQUESTED
from ftrun.text import printable
from ftrun.words import duration, plural, rank_ranges, some_of

RECENT_FAILURES = 5
NODES_LISTED = 12
_COLOURS = {"running": 32, "succeeded": 32, "failed": 31, "unknown": 31}


def moment(at: float) -> str:
    return time.strftime("%a %Y-%m-%d %H:%M:%S", time.localtime(at))


def render(story: Story, colour: bool) -> str:
    def ago(at: float) -> str:
        return f"{duration(max(0.0, story.as_of - at))} ago"

    job = story.run_id + (f" (Slurm job {story.slurm_job})" if story.slurm_job else "")
    phase = story.phase + ("" if story.exit_code is None else f", exit code {story.exit_code}")
    rows = [("job", f"{job}: {shlex.join(story.command)}" if story.command else job), ("phase", phase)]
    rows += [("", row) for row in story.reason.splitlines()]
    if story.started_at:
        lasted = duration(max(0.0, (story.ended_at or story.as_of) - story.started_at))
        rows.append(
            (
                "time",
                f"{moment(story.started_at)}, for {lasted}"
                + (f"; ended {ago(story.ended_at)}" if story.ended_at else ""),
            )
        )
    if story.generation is not None:
        rows.append(("generation", f"{story.generation}, with {plural(story.world_size, 'rank')}"))
    if story.last_progress_at:
        rows.append(
            ("progress", ago(story.last_progress_at) + ("" if story.step is None else f", at step {story.step}"))
        )
    saved = story.checkpoint
    age = f", saved {duration(saved.age_s)} ago" if saved and saved.age_s is not None else ""
    rows.append(("checkpoint", saved.name + age if saved else "none seen"))
    left = "" if story.restarts_left is None or story.ended_at else f", {story.restarts_left} left"
    rows.append(("restarts", f"{story.restarts} after the script's failures{left}"))
    if story.goodput is not None:
        rows.append(("goodput", f"{story.goodput:.1%}; {duration(story.work_lost_s or 0)} of training was lost"))
    if story.pending_request:
        request = " ".join(filter(None, [story.pending_request, story.pending_node]))
        rows.append(("pending", f"{request}, after the next checkpoint"))
    rows += _labelled("nodes", _node_rows(story.nodes))
    faults = [each for each in story.failures if each.kind not in REQUESTED]
    earlier = len(faults) - RECENT_FAILURES
    failures = [f"{moment(f.at)}  generation {f.generation}: {f.summary}" for f in faults[-RECENT_FAILURES:]]
    rows += _labelled("failures", [f"({earlier} earlier ones are in `ftctl report`)"] * (earlier > 0) + failures)
    rows += _labelled("missing", story.gaps)

    def show(label: str, text: str) -> str:
        text = printable(text).replace("\n", "\\n")
        if colour and label == "phase":
            text = f"\x1b[1;{_COLOURS.get(story.phase, 33)}m{text}\x1b[0m"
        return f"{label:<12}{text}"

    return "\n".join(show(*row) for row in rows)


def _labelled(label: str, rows: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, row) for index, row in enumerate(rows)]


def _node_rows(nodes: list[Node]) -> list[str]:
    """Of a large job, only the nodes that stand out get a line each."""
    plain = [each for each in nodes if each.ranks and not each.reason and not each.failures]
    folded = plain if len(nodes) > NODES_LISTED else []
    rows = [f"{len(folded)} {folded[0].state}: {some_of(each.name for each in folded)}"] if folded else []
    sharing = Counter(each.name for each in nodes)
    hidden = {each.member for each in folded}
    for node in (each for each in nodes if each.member not in hidden):
        first = node.first_rank or 0
        facts = [node.state + (f" ({node.reason})" if node.reason else "")]
        facts.append(rank_ranges(range(first, first + node.ranks)) if node.ranks else "")
        facts.append(f"{plural(node.failures, 'failure')} began here" if node.failures else "")
        name = node.member if sharing[node.name] > 1 else node.name  # `ftctl drain` takes either
        rows.append(f"{name}: {', '.join(filter(None, facts))}")
    return rows
