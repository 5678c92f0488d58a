"""Where things go on the report's timeline. Its size is bounded, however long or wide the job was."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ftrun.ctl.summary import Failure, GenerationSummary, JobSummary

MAX_ROWS = 24
COLUMNS = 250  # with more spans than this, a row shows what took up most of each column
_LABEL_PERCENT = 2.5
_TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_DAY_S = 86400


@dataclass(frozen=True)
class Span:
    """A stretch of one row, in which the job did one kind of thing."""

    kind: str  # starting, kept, lost, stalled, running or recovering
    left: float  # in percent, like the width
    width: float
    generation: int | None = None


@dataclass(frozen=True)
class Row:
    """The whole job's line on the timeline, or one node's. `marks` are its failures, each at a percentage."""

    name: str
    spans: list[Span]
    marks: list[tuple[float, Failure]]


@dataclass(frozen=True)
class Timeline:
    rows: list[Row]
    labels: list[Span]  # of the generations that have room for one
    ticks: list[tuple[float, str]]
    kinds: set[str]
    condensed: bool


def draw(summary: JobSummary) -> Timeline | None:
    if not summary.generations:
        return None
    begin = min(summary.started_at or summary.as_of, summary.generations[0].started_at)
    end = max(summary.ended_at or summary.as_of, summary.generations[-1].started_at, begin + 1e-3)

    def percent(at: float) -> float:
        return min(100.0, max(0.0, 100 * (at - begin) / (end - begin)))

    spans: list[list[Span]] = []
    for each, until in zip(summary.generations, [*(g.started_at for g in summary.generations[1:]), end], strict=True):
        edges = [(kind, percent(start), percent(stop)) for kind, start, stop in _stretches(each, until)]
        spans.append([Span(kind, left, right - left, each.number) for kind, left, right in edges if right > left])
    marks = [(percent(failure.at), failure) for failure in summary.failures]
    rows = [Row("whole job", _condense([span for row in spans for span in row]), _thin(marks))]
    for name, indices, members in _node_rows(summary):
        own = [mark for mark in marks if mark[1].node in members]
        rows.append(Row(name, _condense([span for index in indices for span in spans[index]]), _thin(own)))
    whole = [Span("", span[0].left, sum(s.width for s in span), span[0].generation) for span in spans if span]
    return Timeline(
        rows=rows,
        labels=[checkpoint for checkpoint in whole if checkpoint.width >= _LABEL_PERCENT],
        ticks=[(percent(at), text) for at, text in _ticks(begin, end)],
        kinds={span.kind for row in rows for span in row.spans},
        condensed=sum(map(len, spans)) > COLUMNS,
    )


def _stretches(generation: GenerationSummary, until: float) -> Iterator[tuple[str, float, float]]:
    ended, first, last = min(generation.ended_at or until, until), generation.first_step_at, generation.last_progress_at
    if first and last:
        edges = [("starting", first), ("kept", first + (generation.kept_s or 0)), ("lost", last), ("stalled", ended)]
    else:
        edges = [("running", ended)]
    start = generation.started_at
    for kind, stop in [*edges, ("recovering", until)]:
        stop = max(start, min(stop, until))
        yield kind, start, stop
        start = stop


def _node_rows(summary: JobSummary) -> Iterator[tuple[str, list[int], set[str]]]:
    """Each row's name, the generations that it took part in, and its nodes. Those that stand out come first."""
    took_part: dict[str, set[int]] = {node.name: set() for node in summary.nodes}
    for index, generation in enumerate(summary.generations):
        for place in generation.places:
            took_part.setdefault(place.node, set()).add(index)
    names, rest = sorted(took_part), list[str]()
    if len(names) > MAX_ROWS:
        blamed = Counter(failure.node for failure in summary.failures)
        names.sort(key=lambda name: (-blamed[name], len(took_part[name])))
        names, rest = names[: MAX_ROWS - 1], names[MAX_ROWS - 1 :]
    for name in names if len(names) > 1 else ():
        yield name, sorted(took_part[name]), {name}
    if rest:
        yield f"{len(rest):,} other nodes", sorted({index for name in rest for index in took_part[name]}), set(rest)


def _condense(spans: Sequence[Span]) -> list[Span]:
    """Reduce a row to at most `COLUMNS` spans. Each column shows the kind of span that takes up most of it."""
    if len(spans) <= COLUMNS:
        return list(spans)
    width = 100 / COLUMNS  # in percent
    shares = [defaultdict[str, float](float) for _ in range(COLUMNS)]  # for each column, how much each kind covers
    for span in spans:
        right = span.left + span.width
        for column in range(int(span.left / width), min(int(right / width) + 1, COLUMNS)):
            overlap = min(right, (column + 1) * width) - max(span.left, column * width)
            shares[column][span.kind] += overlap
    main_kinds = [max(share, key=share.__getitem__, default="") for share in shares]  # "" for an empty column

    # Neighbouring columns of one kind become one span.
    merged, column = [], 0
    for kind, neighbours in groupby(main_kinds):
        count = len(list(neighbours))
        if kind:
            merged.append(Span(kind, column * width, count * width))
        column += count
    return merged


def _thin(marks: Sequence[tuple[float, Failure]]) -> list[tuple[float, Failure]]:
    """Keep only the last of any marks that would cover each other."""
    return list({round(left / 1.25): (left, failure) for left, failure in marks}.values())


def _ticks(begin: float, end: float) -> Iterator[tuple[float, str]]:
    length_s = end - begin
    step_s = next((step for step in _TICK_STEPS_S if length_s / step <= 8), _DAY_S * int(length_s / _DAY_S / 8 + 1))
    pattern = "%H:%M:%S" if step_s < 60 else "%H:%M" if step_s < 10800 else "%a %H:%M" if step_s < _DAY_S else "%b %d"
    at = begin + -(begin + time.localtime(begin).tm_gmtoff) % step_s
    while at < end:
        yield at, time.strftime(pattern, time.localtime(round(at)))
        at += step_s
