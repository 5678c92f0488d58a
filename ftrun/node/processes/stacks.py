"""Where a rank and its workers are: by py-spy, which reads even a stopped process, or else by faulthandler."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass

from ftrun.node.processes import tree
from ftrun.node.processes.channel import Question
from ftrun.node.processes.children import Children
from ftrun.node.processes.rank import Rank

DUMP_SIGNAL = signal.SIGRTMIN + 11  # the hook registers the same one
MAX_WORKERS = 32
_SPY_TIMEOUT_S = 3.0
_SPY_FRAME = re.compile(r"^ {4}(\S.*)$", re.MULTILINE)
_HANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass(frozen=True)
class Dump:
    """The Python stacks of one process."""

    pid: int
    text: str  # every thread
    frames: tuple[str, ...]  # of the main thread, innermost first


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


class StackReader:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._turns = asyncio.Semaphore(8)

    async def read(self, rank: Rank, *, with_workers: bool) -> list[Dump]:
        """Dump the stacks of a rank, and then those of its workers. The list is empty once the rank is gone."""
        if rank.status is not None:
            return []
        pids = tree.with_descendants([rank.child.pid])[: 1 + MAX_WORKERS] if with_workers else [rank.child.pid]
        spied = await asyncio.gather(*map(self._spy, pids))
        dumps = [dump or await _by_faulthandler(rank, pid) for pid, dump in zip(pids, spied, strict=True)]
        return [dumps[0] or Dump(pids[0], "", ()), *filter(None, dumps[1:])]

    async def _spy(self, pid: int) -> Dump | None:
        program = find_py_spy()
        if program is None or not tree.PROC_IS_OURS:
            return None
        async with self._turns:
            try:
                argv = [program, "dump", "--nonblocking", "--full-filenames", f"--pid={pid}"]
                status, text = await self._children.run(argv, _SPY_TIMEOUT_S)
            except OSError:
                return None
        threads = text.split("\nThread ")[1:]
        if status != 0 or not threads:
            return None
        main = next((thread for thread in threads if re.match(rf'{pid} |.*: "MainThread"', thread)), threads[-1])
        return Dump(pid, text, tuple(_SPY_FRAME.findall(main)))


async def _by_faulthandler(rank: Rank, pid: int) -> Dump | None:
    """Dump a process's stacks through the hook's faulthandler, if it has that.

    Forked workers inherit the handler and its file. Any other process would die of the signal.
    """
    status = tree.status_of(pid)
    if not int(status.get("SigCgt", "0"), 16) >> (DUMP_SIGNAL - 1) & 1 or status.get("State", "T")[0] in "TtZ":
        return None
    start = size = os.fstat(rank.stacks_fd).st_size
    # Under the GIL no frame can change during the dump, so the probe is the safer way in.
    if pid != rank.child.pid or not await rank.ask(0.3, Question(stacks=True)):
        with suppress(ProcessLookupError):
            os.kill(pid, DUMP_SIGNAL)
    for _ in range(25):
        await asyncio.sleep(0.02)
        before, size = size, os.fstat(rank.stacks_fd).st_size
        if size == before > start:
            break
    text = os.pread(rank.stacks_fd, min(size - start, 1 << 20), start).decode(errors="replace")
    main = text.strip().rpartition("\n\n")[2]  # the oldest thread is written last
    frames = tuple(f"{name} ({path}:{row})" for path, row, name in _HANDLER_FRAME.findall(main))
    return Dump(pid, text, frames) if frames else None
