"""One rank as the agent sees it: its process, its output, and what its hook has reported."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ftrun import memfd
from ftrun.node.output.relay import Relay, Route
from ftrun.node.processes import tree
from ftrun.node.processes.channel import (
    Channel,
    Message,
    Pulse,
    Question,
    Raised,
    Recipe,
    Spent,
)
from ftrun.node.processes.children import Child, Children
from ftrun.node.processes.watchdog import WatchdogLine, find_watchdog_line

BOOT_FOLDER = str(Path(__file__).resolve().parents[2] / "worker" / "boot")


@dataclass(frozen=True)
class RankSpec:
    """All that is needed to start one rank."""

    rank: int
    local_rank: int
    argv: Sequence[str]
    env: Mapping[str, str]
    stdout: Route
    stderr: Route
    error_file: Path | None = None
    before_exec: Callable[[], None] | None = None
    has_hook: bool = True

    @property
    def routes(self) -> list[Route]:
        """The route of stderr, and then that of stdout.

        If they are the same there is one, which keeps the two in order.
        """
        return [self.stderr] if self.stdout == self.stderr else [self.stderr, self.stdout]


@dataclass(frozen=True)
class Process:
    """A standby's running process with its channel and its streams, as it is handed over to become a Rank."""

    child: Child
    channel: Channel
    stacks_fd: int
    streams: Sequence[tuple[int, int]]  # both ends, for each route


def hooked(env: Mapping[str, str], channel_fd: int, stacks_fd: int) -> dict[str, str]:
    """The environment that makes Python load our hook, which then puts the user's own back."""
    path = BOOT_FOLDER + (os.pathsep + env["PYTHONPATH"] if "PYTHONPATH" in env else "")
    return {**env, "PYTHONPATH": path, "_FTRUN_HOOK": f"{os.getpid()}:{channel_fd}:{stacks_fd}"}


class Rank:
    """One rank's process, with its latest reports.

    `on_message` gets each message from its hook. `on_news` is called after that, and whenever else its state may have
    changed.
    """

    def __init__(
        self,
        spec: RankSpec,
        on_message: Callable[[Rank, Message], None],
        on_news: Callable[[Rank], None],
        warn: Callable[[str], None],
    ) -> None:
        self.spec = spec
        self.pulse: Pulse | None = None
        self._moved_at = 0.0
        self.raised: Raised | None = None
        self.watchdog: WatchdogLine | None = None
        self.lingers_with = 0  # the code with which its main thread has ended, while the process lives on
        self.spent = False  # it raised, and nothing is lost if it is killed now
        self._recipe: Recipe | None = None
        self._on_message, self._on_news, self._warn = on_message, on_news, warn
        self._loop = asyncio.get_running_loop()
        self._questions = 0
        self._heard = asyncio.Event()
        self.relays: list[Relay] = []

    def start(self, children: Children) -> None:
        """Start the rank as a new process. Raises OSError if the program cannot be run."""
        self.channel, self.stacks_fd = Channel(), memfd.create("stacks")
        stdout, stderr = self._open_output([None, None])
        shared = self.channel.theirs.fileno(), self.stacks_fd
        try:
            self.child: Child = children.spawn(
                self.spec.argv,
                env=hooked(self.spec.env, *shared) if self.spec.has_hook else self.spec.env,
                stdout=stdout,
                stderr=stderr,
                pass_fds=shared if self.spec.has_hook else (),
                before_exec=self.spec.before_exec,
            )
        except BaseException:
            self.close()
            raise
        finally:
            for fd in {stdout, stderr}:
                os.close(fd)
        self.channel.theirs.close()
        self._listen()

    def adopt(self, process: Process) -> None:
        """Take over a standby's process as this rank."""
        self.child, self.channel, self.stacks_fd = process.child, process.channel, process.stacks_fd
        for fd in set(self._open_output(process.streams)):
            os.close(fd)
        self._listen()

    def _listen(self) -> None:
        self.channel.listen(self._hear, lambda why: self._warn(f"ignoring malformed messages from a rank: {why}"))
        self.child.exited.add_done_callback(self._exited)

    def _open_output(self, streams: Sequence[tuple[int, int] | None]) -> tuple[int, int]:
        def warn(text: str) -> None:
            self._loop.call_soon_threadsafe(self._warn, text)

        for route, scan, ends in zip(self.spec.routes, (self._scan, None), streams, strict=False):
            self.relays.append(Relay(route, warn, scan, ends))
        return self.relays[-1].rank_fd, self.relays[0].rank_fd

    def _scan(self, data: bytes) -> None:
        if not self.watchdog and (found := find_watchdog_line(data)):
            self.watchdog = found
            self._loop.call_soon_threadsafe(self._on_news, self)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Pulse):
            if self.pulse is None or message.place != self.pulse.place:
                self._moved_at = self._loop.time()
            self.pulse = message
        elif isinstance(message, Raised):
            self.raised = self.raised or message
        elif isinstance(message, Recipe):
            self._recipe = message
        elif isinstance(message, Spent):
            self.spent = True
        self._on_message(self, message)
        self._heard.set()
        self._on_news(self)

    def _exited(self, _: object) -> None:
        self.channel.receive()
        self._heard.set()
        self._on_news(self)

    @property
    def status(self) -> int | None:
        """The exit code, or minus the signal that killed the rank. It is None while the rank runs."""
        return self.child.exited.result() if self.child.exited.done() else None

    @property
    def waiting_for_nccl_s(self) -> float:
        return self._loop.time() - self._moved_at if self.pulse and self.pulse.nccl_pending else 0.0

    @property
    def leaving(self) -> bool:
        """Whether the rank is on its way out without having said why.

        Its peers may already have lost their connections.
        """
        if self.status is not None or self.raised:
            return False
        return bool(self.pulse and (self.pulse.left or self.pulse.hung_up)) or tree.is_dying(self.child.pid)

    @property
    def last_output(self) -> str:
        """The end of its stderr, or of its stdout if it wrote no errors."""
        return next((relay.tail for relay in self.relays if relay.tail.strip()), b"").decode(errors="replace")

    async def ask(self, timeout_s: float, question: Question | None = None) -> Pulse | None:
        """Ask the probe for a fresh Pulse.

        Returns None if the rank is gone, is stopped, or holds the GIL for too long.
        """
        self._questions += 1
        number, deadline = self._questions, self._loop.time() + timeout_s
        self.channel.send(replace(question or Question(), number=number))
        while self.pulse and self.status is None and (left_s := deadline - self._loop.time()) > 0:
            if self.pulse.answers >= number:
                break
            self._heard.clear()
            timer = self._loop.call_later(left_s, self._heard.set)
            await self._heard.wait()
            timer.cancel()
        return self.pulse if self.pulse and self.pulse.answers >= number else None

    async def ask_recipe(self, timeout_s: float) -> Recipe | None:
        self._recipe = None
        if self.pulse and await self.ask(timeout_s, Question(recipe=True)):
            return self._recipe or Recipe()  # too long to be sent
        return None

    async def drain(self, timeout_s: float, to_the_end: bool = False) -> None:
        """Wait until the rank's output so far has been read or, with `to_the_end`, until its streams are closed."""
        deadline = self._loop.time() + timeout_s
        while self._loop.time() < deadline:
            if all(relay.ended if to_the_end else relay.caught_up for relay in self.relays):
                return
            await asyncio.sleep(0.001)

    def resize(self) -> None:
        for relay in self.relays:
            relay.resize()

    def close(self) -> None:
        self.channel.close()
        os.close(self.stacks_fd)
