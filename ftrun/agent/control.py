"""The agent's side of ftctl: it shows that it lives, and picks up requests, through its log folder."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ftrun.agent.context import AgentContext
from ftrun.journal import control_files
from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.protocol.records import BadRecord, EndRequest, decode

if TYPE_CHECKING:  # Prometheus's library would add a tenth to every agent's start
    from ftrun.agent.reporting.metrics import LastProgress

_VISITS_PER_S = 20  # of all the job's agents together, since they may share one file server


async def serve_control_files(
    context: AgentContext,
    folder: Path,
    last_progress: LastProgress,
    spent: Callable[[], control_files.TimeSpent],
    submit: Callable[[EndRequest], None],
) -> None:
    """Write this agent's state to its log folder again and again, and pass any request from ftctl to `submit`."""
    files = OffLoop("the log folder")
    while True:
        me = context.me.member
        first = me.seat is not None and me.seat.group_rank == 0
        period_s = 1.0 if first else max(1.0, me.config.max_nodes / _VISITS_PER_S)
        moved_at, step = last_progress()
        state = control_files.AgentState(
            at=time.time(), period_s=period_s, generation=me.generation, moved_at=moved_at, step=step, spent=spent()
        )
        with suppress(OSError):  # the journal says so if the folder is in trouble
            if data := await files.call(partial(_visit, folder, state), 30):
                try:
                    submit(decode(data, EndRequest))
                except BadRecord as error:
                    context.reporter.say(f"ignoring a request: {error}")
        await asyncio.sleep(period_s)


def _visit(folder: Path, state: control_files.AgentState) -> bytes | None:
    with suppress(OSError):  # a job on a full disk must still hear that it is to stop
        control_files.write_state(folder, state)
    return control_files.take_request(folder)
