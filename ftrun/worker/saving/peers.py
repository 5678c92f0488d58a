"""Whom the code that saves talks to: the other ranks, and its agent."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from ftrun.errors import UsageError
from ftrun.snapshots.slot import AGENT_VARIABLE, OPTIONAL, SLOTS_PER_RANK, Hello, Report, Slot, Welcome
from ftrun.worker.saving.interfaces import reachable_gloo

T = TypeVar("T")
_AGENT_TIMEOUT_S = 120.0
_LEAST_TIMEOUT = timedelta(minutes=30)


def scripts_timeout() -> timedelta:
    """It may allow for one rank's long evaluation. torch has no public way to ask."""
    world: Any = dist.group.WORLD
    with suppress(AttributeError, RuntimeError, ValueError):
        timeouts: list[timedelta] = [world._get_backend(device).options._timeout for device in world._device_types]
        return max(timeouts)
    return _LEAST_TIMEOUT


class Peers:
    """All ranks, over a gloo group of our own: it needs no GPU, and keeps out of the training's collectives."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        if not joined and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UsageError("make the Checkpointer after torch.distributed.init_process_group()")
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._group: Any = None
        if self.size > 1:
            self._timeout = max(scripts_timeout(), _LEAST_TIMEOUT)
            with reachable_gloo():
                self._group = dist.new_group(backend="gloo", timeout=self._timeout)

    def greatest(self, *values: float, as_the_script: bool = False, patience: timedelta | None = None) -> list[float]:
        """The maximum of each value over all ranks, which must all call this. For a flag, that is whether any has it.

        With `as_the_script`, it waits for a rank no longer than the script's next collective would have.
        """
        if not self._group:
            return [float(value) for value in values]
        # For a few numbers, gloo's all_reduce takes four times as long as this.
        ours = torch.tensor([values] * self.size, dtype=torch.float64, device="cpu")
        theirs, options = torch.empty_like(ours), dist.AllToAllOptions()
        options.timeout = patience or (scripts_timeout() if as_the_script else self._timeout)
        # An older gloo ignores the timeout of a single collective, so the wait has one too.
        self._group.alltoall_base(theirs, ours, [], [], options).wait(options.timeout + timedelta(seconds=1))
        return theirs.amax(0).tolist()

    def on_any_rank(self, holds: bool, as_the_script: bool = False, patience: timedelta | None = None) -> bool:
        return bool(self.greatest(holds, as_the_script=as_the_script, patience=patience)[0])

    def barrier(self, as_the_script: bool = False) -> None:
        self.greatest(0, as_the_script=as_the_script)

    def everyones(self, value: T) -> list[T]:
        values = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def ask_first(self, question: Any, answer: Callable[[list[Any]], Sequence[T]]) -> T:
        """Rank 0 turns everyone's questions into an answer for each. If it cannot, all ranks raise its error."""
        if not self._group:
            return answer([question])[0]
        questions = [None] * self.size if self.rank == 0 else None
        dist.gather_object(question, questions, 0, self._group)
        answers: list[Any] | None = None
        if questions:
            try:
                answers = list(answer(questions))
            except (UsageError, OSError) as error:
                answers = [error] * self.size
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, answers, 0, self._group)
        if isinstance(mine[0], Exception):
            raise mine[0]
        return mine[0]  # type: ignore[no-any-return]

    def from_first(self, work: Callable[[], T]) -> T:
        return self.ask_first(None, lambda _: [work()] * self.size)

    def hand_over(self, data: torch.Tensor, owner: int, takers: Sequence[int]) -> None:
        """By the owner and all takers."""
        if len(takers) == self.size - 1:
            dist.broadcast(data, owner, self._group)
        else:
            for taker in takers:
                self.send(data, owner, taker)

    def send(self, data: torch.Tensor, owner: int, taker: int) -> None:
        """By both."""
        if self.rank == owner:
            dist.send(data, taker, self._group)
        elif self.rank == taker:
            dist.recv(data, owner, self._group)

    def warn(self, text: str) -> None:
        """For what all ranks know."""
        if self.rank == 0:
            warn(text)


def warn(text: str) -> None:
    sys.stderr.write(f"ftrun: WARNING: {text}\n")
    sys.stderr.flush()


def ask_agent(
    rank: int, folder: Path | None, *, claim: bool = False, restored: str | None = None, autosave: Report | None = None
) -> tuple[Welcome | None, list[Slot]]:
    """Nothing, unless ftrun runs this rank."""
    name = os.environ.get(AGENT_VARIABLE)
    if not name:
        return None, []
    generation = int(os.environ.get("FTRUN_GENERATION", "-1"))
    hello = Hello(generation, rank, os.fsencode(folder) if folder else None, claim, restored, autosave)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.settimeout(_AGENT_TIMEOUT_S)
            link.connect(f"\0{name}")
            if struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.geteuid():
                raise PermissionError("it belongs to another user")
            link.send(msgspec.json.encode(hello))
            data, fds, _, _ = socket.recv_fds(link, 65536, SLOTS_PER_RANK)
            if not data:
                raise ConnectionRefusedError("it does not know this rank")
    except OSError as error:
        if name.startswith(OPTIONAL):
            return None, []
        raise UsageError(
            f"the Checkpointer cannot reach ftrun's agent ({error.strerror or error}). Either this rank's generation "
            f"is over, or it runs as another user or in another network namespace: unset {AGENT_VARIABLE} there"
        ) from None
    for fd in fds:
        os.set_inheritable(fd, False)
    return msgspec.json.decode(data, type=Welcome), [Slot(fd) for fd in fds]
