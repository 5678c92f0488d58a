"""Starting and reaping the agent's children. A subreaper must reap strays too, so one place waits for all."""

from __future__ import annotations

import asyncio
import fcntl
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ftrun import memfd
from ftrun.node.processes import tree

MAX_CAPTURE_BYTES = 1 << 20


@dataclass(frozen=True)
class Child:
    """A process that the agent has started, as the leader of a session of its own."""

    pid: int
    exited: asyncio.Future[int]  # its exit code, or minus its signal

    def send(self, number: int) -> None:
        """Signal its process group, unless its pid may already be somebody else's."""
        if not self.exited.done():
            tree.signal_groups([self.pid], number)


class _Lifeline:
    """Has the kernel kill a process group when we die, for when the guard and the agent are killed together.

    The closing of a pipe raises the signal. PR_SET_PDEATHSIG would reach one process only, and needs a slow fork.
    """

    def __init__(self) -> None:
        self.held_fd, self._ours = os.pipe()

    def tie(self, group: int) -> None:
        fcntl.fcntl(self.held_fd, fcntl.F_SETOWN, -group)
        fcntl.fcntl(self.held_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.held_fd, fcntl.F_SETFL, os.O_ASYNC)

    def untie(self, kill_group: bool = False) -> None:
        if not kill_group:
            fcntl.fcntl(self.held_fd, fcntl.F_SETFL, 0)
        os.close(self._ours)
        os.close(self.held_fd)


class Children:
    """Starts every child of the agent, and reaps them. Children that are not `helpers` belong to the ranks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._known: dict[int, tuple[subprocess.Popen[bytes], Child, _Lifeline]] = {}
        self.helpers: set[int] = set()  # children that are not ranks, and that a teardown leaves alone
        self._reaped = asyncio.Event()
        tree.adopt_orphans()
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)

    def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: int | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
        before_exec: Callable[[], None] | None = None,
        helper: bool = False,
    ) -> Child:
        lifeline = _Lifeline()
        try:
            process = subprocess.Popen(
                argv,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(*pass_fds, lifeline.held_fd),
                start_new_session=True,
                preexec_fn=before_exec,
            )
        except BaseException:
            lifeline.untie()
            raise
        lifeline.tie(process.pid)
        child = Child(process.pid, self._loop.create_future())
        self._known[child.pid] = process, child, lifeline
        if helper:
            self.helpers.add(child.pid)
        return child

    async def run(
        self, argv: Sequence[str], timeout_s: float, *, env: Mapping[str, str] | None = None, stdin: bytes = b""
    ) -> tuple[int | None, str]:
        """Run a helper to its end. Returns its status, or None if it ran out of time, and the end of its output."""
        with open(memfd.create("input"), "w+b") as source, open(memfd.create("output"), "w+b") as sink:
            source.write(stdin)
            source.seek(0)
            out = sink.fileno()
            child = self.spawn(argv, env=env, stdin=source.fileno(), stdout=out, stderr=out, helper=True)
            deadline = self._loop.time() + timeout_s
            try:
                while not child.exited.done() and (left_s := deadline - self._loop.time()) > 0:
                    await asyncio.wait([child.exited], timeout=min(left_s, 0.1))
                    if os.fstat(out).st_size > 16 * MAX_CAPTURE_BYTES:  # endless output must not fill the memory
                        sink.truncate(0)
                        os.lseek(out, 0, os.SEEK_SET)
            finally:
                if not child.exited.done():
                    tree.signal_groups(tree.with_descendants([child.pid]), signal.SIGKILL)
            output = os.pread(out, MAX_CAPTURE_BYTES, max(0, os.fstat(out).st_size - MAX_CAPTURE_BYTES))
        return child.exited.result() if child.exited.done() else None, output.decode(errors="replace")

    async def run_shell(self, command: str, timeout_s: float, env: Mapping[str, str], stdin: bytes = b"") -> str | None:
        """Run a command of the user's. Returns how it failed, if it did."""
        try:
            status, output = await self.run(["/bin/sh", "-c", command], timeout_s, env=env, stdin=stdin)
        except OSError as error:
            return f"could not be run: {error}"
        if status == 0:
            return None
        last_words = output.strip().rpartition("\n")[2][-300:]
        outcome = f"took more than {timeout_s:g} s" if status is None else f"exited with code {status}"
        return f"{outcome}: {last_words}" if last_words else outcome

    def reap(self) -> None:
        for _ in range(1000):  # a fork bomb must not hold the loop; each further death signals again
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if pid == 0:
                break
            self.helpers.discard(pid)
            if pid in self._known:
                process, child, lifeline = self._known.pop(pid)
                lifeline.untie(kill_group=not tree.PROC_IS_OURS)  # there is no finding what it left behind later
                process.returncode = os.waitstatus_to_exitcode(status)
                child.exited.set_result(process.returncode)
        self._reaped.set()

    def job_pids(self) -> list[int]:
        """The ranks and everything that they started."""
        if not tree.PROC_IS_OURS:
            return [pid for pid in self._known if pid not in self.helpers]
        return tree.descendants(self.helpers)

    async def next_death(self, timeout_s: float) -> None:
        self._reaped.clear()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._reaped.wait(), timeout_s)

    async def kill_job(self, timeout_s: float) -> list[int]:
        """Kill until nothing is left, and return what outlived the deadline."""
        deadline = self._loop.time() + timeout_s
        while (pids := self.job_pids()) and self._loop.time() < deadline:
            tree.signal_groups(pids, signal.SIGKILL)
            await self.next_death(0.02)
            self.reap()
        return pids
