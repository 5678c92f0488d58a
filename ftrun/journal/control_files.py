"""The two small files beside a journal: an agent's latest state, and a request that waits for it.

The log folder is closed to other users, so only the job's owner can leave a request there.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from ftrun.decoding import MALFORMED

STATE_FILE, REQUEST_FILE = "state.json", "request.json"
_MAX_BYTES = 64 * 1024
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # what a calendar can show


class TimeSpent(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a node's ranks have done with their time in one generation. The first three are the slowest rank's."""

    saving_s: Time = 0
    loading_s: Time = 0
    skipping_s: Time = 0
    step_s: Time = 0  # over the last minute or so
    waiting_percent: dict[int, int] = {}  # by rank, in collectives


class AgentState(msgspec.Struct, frozen=True, kw_only=True):
    """What an agent writes again and again, so that ftctl can see that it lives and how far its ranks have come."""

    format: int = 1
    at: Time
    period_s: Time  # the next one is due after this long
    generation: int
    moved_at: Time | None = None  # the ranks' last progress
    step: int | None = None
    spent: TimeSpent = TimeSpent()


def write_state(folder: Path, state: AgentState) -> None:
    _put(folder, msgspec.json.encode(state)).replace(folder / STATE_FILE)


def read_state(folder: Path) -> AgentState | None:
    with suppress(OSError, *MALFORMED), open(folder / STATE_FILE, "rb") as file:
        return msgspec.json.decode(file.read(_MAX_BYTES), type=AgentState)
    return None


def leave_request(folder: Path, request: bytes) -> None:
    _put(folder, request).replace(folder / REQUEST_FILE)


def take_request(folder: Path) -> bytes | None:
    """Remove the waiting request, and return it. The agent does so to act on it, and ftctl to withdraw it."""
    if REQUEST_FILE not in os.listdir(folder):  # listing makes NFS forget that the file was missing
        return None
    with suppress(FileNotFoundError), open(os.open(folder / REQUEST_FILE, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        request, owner = file.read(_MAX_BYTES), os.fstat(file.fileno()).st_uid
        (folder / REQUEST_FILE).unlink()
        return request if owner in (os.geteuid(), 0) else None
    return None


def _put(folder: Path, content: bytes) -> Path:
    staged = folder / f".staged-{os.getpid()}"
    staged.write_bytes(content)
    return staged
