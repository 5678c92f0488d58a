"""Ending a generation's processes: let a save finish, ask, wait for those that work, kill."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.node.processes import tree
from ftrun.node.processes.activity import WorkWatch
from ftrun.node.processes.children import Children
from ftrun.node.processes.rank import Rank
from ftrun.node.processes.spared import Spared, failing_first, is_data_loader
from ftrun.node.processes.writers import checkpoint_being_written
from ftrun.words import rank_ranges

LEFTOVERS_S = 0.5  # for what the ranks started, once they themselves are gone
BETWEEN_FILES_S = 0.3  # a checkpoint may be several files
_TIMEOUTS_FOR_A_TRANSFER = 20
_PEERS_MAY_FOLLOW_S = 0.1
_QUIET_KILL_S = 5.0
_POLL_S = 0.05
_FORK_SERVER = b"from multiprocessing.forkserver import main"
_CLOCK_REALTIME_COARSE = 5


@dataclass(frozen=True)
class StopMode:
    """How the ranks are to be ended: with which signal, and with how much patience."""

    number: int = signal.SIGTERM
    graceful: bool = False  # a stop and not a failure: ranks get the whole shutdown timeout
    delivered: bool = False  # the scheduler has signalled the ranks already
    exit_handlers_s: float = 0.5  # for a rank that raised to end by itself, even if it shows no work


class RankStopper:
    """Ends all processes of a generation, without cutting short a save that is under way.

    `timeout_s` is --shutdown-timeout. `kill_s` is how long a process may take to die of SIGKILL, and is long because
    freeing pinned memory can take a minute.
    """

    def __init__(
        self,
        children: Children,
        checkpoint_dir: Path | None,
        timeout_s: float,
        kill_s: float,
        say: Callable[[str], None],
        is_output_held_up: Callable[[], bool],
    ) -> None:
        self._kill_s, self._is_output_held_up = kill_s, is_output_held_up
        self._children, self._folder, self._timeout_s, self._say = children, checkpoint_dir, timeout_s, say
        self._files = OffLoop("the file system")
        self._saw_writer_at = float("-inf")
        self._announced, self._written = False, ""
        self.is_hurried = False
        self.cut_short = ""  # the checkpoint whose writer the last run had to kill

    def hurry(self) -> None:
        """Skip all grace from now on."""
        self.is_hurried = True

    async def run(self, ranks: Sequence[Rank], mode: StopMode) -> list[int]:
        """End the ranks and all that they started. Returns the processes that could not be killed."""
        self._saw_writer_at, self._announced = float("-inf"), False
        self.cut_short = ""
        began, deadline = time.time(), time.monotonic() + self._timeout_s
        if pids := self._children.job_pids():
            tree.signal_groups(pids, signal.SIGCONT)
            # While a failed rank runs its exit handlers, its peers may be about to fail in the same way.
            while time.time() < began + _PEERS_MAY_FOLLOW_S and any(not it.spent for it in failing_first(ranks)):
                await asyncio.sleep(0.002)
            while not mode.delivered and self._may_wait(deadline) and await self._saving():
                await asyncio.sleep(_POLL_S)
            # File times come from a coarse clock. Let it pass `began`, so that a save on SIGTERM dates from after it.
            while self._folder and 0 <= began - time.clock_gettime(_CLOCK_REALTIME_COARSE) < 0.05:
                await asyncio.sleep(0.001)
            deadline = await self._ask_and_wait(ranks, mode, deadline)
            if mode.graceful and not self.is_hurried and time.monotonic() >= deadline:
                await self._saving()  # a save on SIGTERM has not been looked for yet
            self._tell_of_kills(ranks, mode, deadline)
        if await self._children.kill_job(_QUIET_KILL_S):
            self._say(f"waiting for {tree.describe(self._children.job_pids())} to die of SIGKILL")
        return await self._children.kill_job(_QUIET_KILL_S if self.is_hurried else self._kill_s - _QUIET_KILL_S)

    def _tell_of_kills(self, ranks: Sequence[Rank], mode: StopMode, deadline: float) -> None:
        now, when = time.monotonic(), f"after {self._timeout_s:g} s (--shutdown-timeout)"
        alive = [rank.spec.rank for rank in ranks if rank.status is None]
        if now >= deadline and self._saw_writer_at > deadline - BETWEEN_FILES_S:
            self.cut_short = self._written
            self._say(
                f"WARNING: killed the process that was writing {self._written} {when}, so that file is incomplete"
            )
        elif alive and not self.is_hurried:
            name = signal.Signals(mode.number).name
            self._say(f"killed {rank_ranges(alive)}, still running {when if now >= deadline else f'after {name}'}")
        elif now >= deadline and (pids := self._children.job_pids()):
            self._say(f"killed {tree.describe(pids)}, still running {when}")

    def _may_wait(self, deadline: float) -> bool:
        return not self.is_hurried and time.monotonic() < deadline

    async def _ask_and_wait(self, ranks: Sequence[Rank], mode: StopMode, deadline: float) -> float:
        """Send the signal, and wait while any process is saving or still at work.

        Returns the deadline, which after a success moves on for as long as results are being sent.
        """
        asked_at = ranks_seen_at = time.monotonic()
        pids = [] if mode.delivered else self._children.job_pids()
        spared, work = Spared(ranks, pids, mode.number), WorkWatch()
        # A rank raises when one of its DataLoader workers dies, and then never gets to save.
        loaders = _loaders_among([pid for pid in pids if pid not in spared.pids]) if mode.graceful else []
        send = tree.signal_each if loaders or spared.has_orphans else tree.signal_groups
        send((pid for pid in pids if pid not in spared.pids and pid not in loaders), mode.number)
        blocked: dict[int, object] = {}
        while (pids := self._children.job_pids()) and self._may_wait(deadline):
            await self._children.next_death(_POLL_S / 10 if spared.failing else _POLL_S)
            now, alive = time.monotonic(), [rank for rank in ranks if rank.status is None]
            spinning = [rank.child.pid for rank in alive if rank.pulse and (rank.pulse.pending or rank.pulse.closing)]
            if spared.follows_a_success and self._is_output_held_up():
                spared.work.note_transfer()  # a filter such as `sort` waits for whoever reads our output
                asked_at = now
            if spared.follows_a_success:
                last_chance = asked_at + _TIMEOUTS_FOR_A_TRANSFER * self._timeout_s
                deadline = min(max(deadline, spared.work.transferred_at + self._timeout_s), last_chance)
            if spared.is_idle(pids, spinning) and now > asked_at + mode.exit_handlers_s and not await self._saving():
                if spared.follows_a_success:
                    self._say(f"ending {tree.describe(sorted(spared.pids))}, which the script left behind")
                spared.release()
            if loaders and not alive:
                tree.signal_each(set(loaders) & set(pids), mode.number)
                loaders = []
            ranks_seen_at = now if alive or spared.pids else ranks_seen_at
            if alive and (mode.graceful or now < asked_at + 2 * _POLL_S):
                continue
            # Orphans that ignore the signal are mostly stuck, so after a failure they get no benefit of the doubt.
            is_working = work.is_working(pids, spinning) and (alive or mode.graceful or work.has_seen_work)
            if (not alive and now < ranks_seen_at + LEFTOVERS_S) or await self._saving():
                continue
            if not (spared.pids or is_working):
                break
            await _kill_blocked([rank for rank in alive if rank not in spared.failing], blocked)
        # The time is up, and what the script left behind was still sending only a moment ago.
        if pids and spared.follows_a_success and spared.work.transferred_at > deadline - self._timeout_s / 2:
            self.cut_short = f"what {tree.describe(pids)} was sending"
        return deadline

    async def _file_being_written(self) -> str | None:
        pids, folder = self._children.job_pids(), self._folder
        try:
            return await self._files.call(lambda: checkpoint_being_written(pids, folder), 1)
        except NoAnswer:
            return None  # a save cannot finish on a file system that does not answer

    async def _saving(self) -> bool:
        """Whether a checkpoint file is being written, or was a moment ago."""
        if path := await self._file_being_written():
            if not self._announced and self._saw_writer_at > 0:
                self._announced = True
                self._say(f"waiting up to {self._timeout_s:g} s (--shutdown-timeout) for {path} to be written")
            self._saw_writer_at, self._written = time.monotonic(), path
        return time.monotonic() < self._saw_writer_at + BETWEEN_FILES_S


def _loaders_among(pids: Sequence[int]) -> list[int]:
    """DataLoader workers, and the fork server that started them: a worker exits when its parent does."""
    workers = {pid for pid in pids if is_data_loader(pid)}
    parents = (pid for pid in pids if workers and not workers.isdisjoint(tree.children_of(pid)))
    return [*workers, *(pid for pid in parents if _FORK_SERVER in tree.command_line(pid))]


async def _kill_blocked(ranks: Sequence[Rank], before: dict[int, object]) -> None:
    """Kill the ranks that still wait in the same collective as at the last call, which `before` remembers.

    A rank that waits for a dead peer never gets to run its SIGTERM handler.
    """
    for rank, pulse in zip(ranks, await asyncio.gather(*(rank.ask(_POLL_S) for rank in ranks)), strict=True):
        place = (pulse.groups, pulse.completed) if pulse and pulse.pending and not pulse.handling_signal else None
        if place and before.get(rank.spec.rank) == place:
            rank.child.send(signal.SIGKILL)
        before[rank.spec.rank] = place
