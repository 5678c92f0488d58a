"""What the agent tells its guard, for the scheduler to act on."""

from __future__ import annotations

import os

import msgspec

from ftrun import memfd
from ftrun.decoding import MALFORMED

_MAX_BYTES = 1 << 17


class LastSave(msgspec.Struct, frozen=True):
    """How far the job has come on disk, by which a scheduler tells whether it has made progress."""

    series: int = 0
    position: tuple[int, ...] = ()  # compares within a series; empty if the name shows no step


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """How the job went on this node. The agent keeps it up to date, so that it is there even if the agent is killed."""

    speaks_for_job: bool = True  # one agent does, once the job has formed
    last_save: LastSave | None = None
    was_warned: bool = False  # it stops for a signal that announces the time limit

    # The rest is known at the end.
    exit_code: int = 0
    reason: str = ""
    is_verdict: bool = False  # otherwise the job may go on without this node
    lost_peer: bool = False  # it ended only because a node that it cannot do without went away
    was_signalled: bool = False
    was_killed: bool = False  # the agent, as by the out-of-memory killer, while nobody was stopping the job


class SharedOutcome:
    """A file in memory through which the agent passes its Outcome to the guard. Make it before the fork."""

    def __init__(self) -> None:
        self._fd, self._written = memfd.create("outcome"), Outcome()

    def write(self, outcome: Outcome) -> None:
        if outcome != self._written:
            self._written = outcome
            os.pwrite(self._fd, msgspec.json.encode(outcome) + b"\n", 0)

    def read(self) -> Outcome:
        try:
            return msgspec.json.decode(os.pread(self._fd, _MAX_BYTES, 0).partition(b"\n")[0], type=Outcome)
        except MALFORMED:
            return Outcome()

    def close(self) -> None:
        os.close(self._fd)
