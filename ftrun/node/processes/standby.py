"""One standby as the agent sees it. Its own side is `ftrun.worker.hook.standby`."""

from __future__ import annotations

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from ftrun import memfd
from ftrun.node.output.relay import open_stream
from ftrun.node.processes import priority, tree
from ftrun.node.processes.channel import Channel, Message, Orders, Parked, Unfit, Wake
from ftrun.node.processes.children import Children
from ftrun.node.processes.rank import Process, RankSpec, hooked

# A scheduler warns every process of the job. These wait while it is parked, and are then thrown away.
_BLOCKED = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG]
_FATAL_MASK = 1 << signal.SIGKILL - 1 | 1 << signal.SIGTERM - 1
_KILL_FIRST = "1000"
_giving_way: set[asyncio.Task[None]] = set()


class Standby:
    """One standby process. It is the first that the kernel kills for memory, until it becomes a rank."""

    def __init__(self, spec: RankSpec, orders: Orders, children: Children) -> None:
        """Start the process. Raises OSError if that fails."""
        self._spec, self._children = spec, children
        self.parked: Parked | None = None
        self.unfit: Unfit | None = None
        self.settled = asyncio.Event()  # it is parked, or never will be
        self._channel = Channel()
        self._fds: list[int] = []  # the one for stacks, then both ends of each stream
        try:
            self._spawn(orders)
        except BaseException:
            self._release()
            raise
        self._channel.theirs.close()
        self._channel.listen(self._hear, lambda _: None)
        self.child.exited.add_done_callback(self._exited)
        # Its imports would slow the training down. The task must run to its end, even after the standby is woken.
        _giving_way.add(task := asyncio.create_task(priority.give_way(self.child.pid, until=self.settled)))
        task.add_done_callback(_giving_way.discard)
        self._score = Path(f"/proc/{self.child.pid}/oom_score_adj")
        self._usual_score: str | None = None
        with suppress(OSError):
            usual = self._score.read_text()
            self._score.write_text(_KILL_FIRST)
            self._usual_score = usual

    def _spawn(self, orders: Orders) -> None:
        spec = self._spec
        self._channel.ours.send(_encode(replace(orders, blocked=tuple(_BLOCKED))))
        self._fds.append(memfd.create("stacks"))
        for route in spec.routes:
            self._fds += open_stream(route)
        shared = self._channel.theirs.fileno(), self._fds[0]
        read_fds, write_fds = self._fds[1::2], self._fds[2::2]
        env = hooked(spec.env, *shared)
        env["_FTRUN_HOOK"] += "".join(f"+{fd}" for fd in read_fds)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            self.child = self._children.spawn(
                spec.argv,
                env=env,
                stdout=write_fds[-1],
                stderr=write_fds[0],
                pass_fds=(*shared, *read_fds),
                before_exec=spec.before_exec,
                helper=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Parked):
            self.parked = message
        elif isinstance(message, Unfit):
            self.unfit = message
        self.settled.set()

    def _exited(self, _: object) -> None:
        self._channel.receive()
        self.settled.set()

    def become(self, spec: RankSpec) -> Process | str:
        """Wake the standby as this rank, and return its process. If that cannot be done, return the reason."""
        self._channel.receive()
        status = {} if self.child.exited.done() else tree.status_of(self.child.pid)
        pending = int(status.get("ShdPnd", "0"), 16) | int(status.get("SigPnd", "0"), 16)
        if self.parked and ("VmRSS" not in status or pending & _FATAL_MASK):
            return "its standby had died"
        if not self.parked or status["State"].startswith(("T", "t")):
            return "its standby was not ready"
        old = self._spec
        if [route.is_terminal for route in old.routes] != [route.is_terminal for route in spec.routes]:
            return "its output goes another way now"
        env = {name: spec.env.get(name) for name in {*old.env, *spec.env} if old.env.get(name) != spec.env.get(name)}
        try:
            if self._usual_score is not None:
                self._score.write_text(self._usual_score)
            self._channel.ours.send(_encode(Wake(env, tuple(spec.argv))))
        except OSError as error:
            return f"its standby could not be woken: {error.strerror}"
        self._children.helpers.discard(self.child.pid)
        self.child.exited.remove_done_callback(self._exited)
        fds = self._fds
        return Process(self.child, self._channel, fds[0], list(zip(fds[1::2], fds[2::2], strict=True)))

    def dismiss(self) -> None:
        if not self.child.exited.done():
            tree.signal_groups(tree.with_descendants([self.child.pid]), signal.SIGKILL)
        self._release()

    def _release(self) -> None:
        self._channel.close()
        while self._fds:
            os.close(self._fds.pop())


def _encode(order: Orders | Wake) -> bytes:
    return json.dumps(asdict(order)).encode()  # unlike msgspec, it takes variables that are not UTF-8
