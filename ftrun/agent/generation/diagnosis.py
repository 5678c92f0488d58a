"""Gathering the stacks of ranks that stand still."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from ftrun.node.offloop import OffLoop
from ftrun.node.processes.channel import Question
from ftrun.node.processes.rank import Rank
from ftrun.node.processes.stacks import Dump, StackReader
from ftrun.rendezvous.protocol.records import RankState, Stall, detail
from ftrun.text import printable

MAX_FRAMES, MAX_WORKER_FRAMES = 10, 6
MAX_STACKS = 8  # of one node, in its member record
DEADLINE_S = 8.0
_MULTIPROCESSINGS_OWN = re.compile(r"/multiprocessing/(resource_tracker|forkserver)\.py:")
_LIBRARY_PATH = re.compile(r"\((?:[^()]*/site-packages|[^()]*/lib/python[\d.]+)/")


async def with_stacks(stall: Stall, ranks: Sequence[Rank], reader: StackReader, logs: OffLoop) -> Stall:
    """Return the stall with the ranks' stacks added.

    The full dumps and torch's flight record are left in each rank's log folder.
    """
    tasks = [
        asyncio.create_task(_examine(rank, state, reader, logs)) for rank, state in zip(ranks, stall.ranks, strict=True)
    ]
    _, late = await asyncio.wait(tasks, timeout=DEADLINE_S) if tasks else ((), ())
    for task in late:
        task.cancel()
    texts = ["" if task in late else task.result() for task in tasks]
    # Where there is not room for all, the ranks that are not waiting matter most.
    by_interest = sorted(zip(stall.ranks, texts, strict=True), key=lambda state: _waits(state[0]))
    stacks = tuple(dict.fromkeys(text for _, text in by_interest))[:MAX_STACKS]
    states = (
        replace(state, stack=stacks.index(text) if text in stacks else None)
        for state, text in zip(stall.ranks, texts, strict=True)
    )
    return replace(stall, ranks=tuple(states), stacks=stacks)


def _waits(state: RankState) -> bool:
    return any(position.waiting_in for position in state.positions)


async def _examine(rank: Rank, state: RankState, reader: StackReader, logs: OffLoop) -> str:
    dumps = [] if rank.raised else await reader.read(rank, with_workers=not _waits(state))
    if dumps and rank.spec.error_file:
        folder = rank.spec.error_file.parent
        with suppress(OSError):
            await logs.call(partial(_keep, folder / "stacks.txt", dumps), 1)
        if state.condition != "stopped" and state.positions:
            paths = folder / "flight_record.json", folder.parent / "flight_records" / f"rank_{rank.spec.rank}"
            await rank.ask(2, Question(record=str(paths[0]), record_for_analyser=str(paths[1])))
    return detail(printable(_condense(dumps))) if dumps else ""


def _keep(path: Path, dumps: Sequence[Dump]) -> None:
    with path.open("a") as file:
        file.writelines(f"=== pid {dump.pid}\n{dump.text}\n" for dump in dumps)


def _condense(dumps: Sequence[Dump]) -> str:
    """One rank's stack in a few lines, followed by the rarest stacks among its worker processes."""
    rows = _shorten(dumps[0].frames, MAX_FRAMES)
    # Beyond _bootstrap is the stack that forked it.
    stacks = (tuple(takewhile(lambda frame: "_bootstrap (" not in frame, dump.frames)) for dump in dumps[1:])
    workers = Counter(own for own in stacks if own and not any(map(_MULTIPROCESSINGS_OWN.search, own)))
    for own, count in workers.most_common()[::-1][:3]:
        rows.append(f"{count} of its worker processes:")
        rows += [f"    {row}" for row in _shorten(own, MAX_WORKER_FRAMES)]
    return "\n".join(rows)


def _shorten(frames: Sequence[str], limit: int) -> list[str]:
    """Cut a stack down to its innermost frames, and beyond those the script's own."""
    own = [frame for frame in frames[limit // 2 :] if not _LIBRARY_PATH.search(frame)]
    kept = list(frames) if len(frames) <= limit else [*frames[: limit // 2], "...", *own[: limit // 2]]
    return [_LIBRARY_PATH.sub("(", frame)[:200] for frame in kept]
