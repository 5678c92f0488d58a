"""Memory for one rank's part of one snapshot. A rank fills it; its agent keeps it, and reads it once the rank is gone.

    header | the rank's DCP shard, byte for byte | DCP's .metadata (rank 0 only)

It is a memfd, so it has no name, and the kernel frees it when the last process that holds it has died.
"""

from __future__ import annotations

import os
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ftrun import memfd
from ftrun.decoding import MALFORMED

HEADER_BYTES = 4096
SLOTS_PER_RANK = 2
AGENT_VARIABLE = "_FTRUN_SNAPSHOTS"  # names the agent's socket, in the abstract namespace
OPTIONAL = "optional-"  # begins that name without --checkpoint-dir: a rank that cannot reach it does without

Count = Annotated[int, Meta(ge=0)]
# Why a checkpoint is written, which decides what it may replace. The state that a job failed with may be the reason
# that it failed, and so may the first save that follows from that state, which is "unproven".
Occasion = Literal["regular", "unproven", "failure"]


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """Present only while what follows it is complete."""

    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]  # the same on all ranks; ends in an 8-digit count
    step: Count
    rank: Count
    world_size: Count
    shard_bytes: Count
    metadata_bytes: Count
    keep: Annotated[int, Meta(ge=1)]
    taken_at: float
    unfinished_loads: Count = 0
    unsaved_s: float = 0.0  # how far the disk was behind
    occasion: Occasion = "regular"
    has_committed: bool = False  # these ranks have, though the script may have removed that checkpoint since


class Hello(msgspec.Struct, frozen=True):
    generation: int
    rank: int
    folder: bytes | None = None  # the Checkpointer's, unless it goes by --checkpoint-dir
    claim: bool = False  # it is about to write there
    restored: str | None = None  # a checkpoint's name (its path, if it is elsewhere), or "" for a snapshot


class Welcome(msgspec.Struct, frozen=True):
    """The agent's answer. For the agent's folder, the rank's slots come with it until a claim has taken them."""

    folder: bytes | None  # --checkpoint-dir
    job: str
    local_ranks: int
    resume_step: int | None  # in memory
    rival: str | None = None  # who stands in the way of the claim


class Slot:
    def __init__(self, fd: int | None = None) -> None:
        self.fd = memfd.create("ftrun-snapshot") if fd is None else fd

    def header(self) -> Header | None:
        try:
            return msgspec.json.decode(os.pread(self.fd, HEADER_BYTES, 0).partition(b"\0")[0], type=Header)
        except MALFORMED:
            return None

    def seal(self, header: Header) -> None:
        os.pwrite(self.fd, msgspec.json.encode(header) + b"\0", 0)

    def forget(self) -> None:
        if os.fstat(self.fd).st_size:
            os.pwrite(self.fd, b"\0", 0)

    def metadata(self, header: Header) -> bytes:
        return os.pread(self.fd, header.metadata_bytes, HEADER_BYTES + header.shard_bytes)

    def copy_shard(self, header: Header, target_fd: int) -> None:
        done = 0
        while done < header.shard_bytes:
            sent = os.sendfile(target_fd, self.fd, HEADER_BYTES + done, min(header.shard_bytes - done, 64 << 20))
            if not sent:
                raise OSError("the snapshot is shorter than its header says")
            done += sent

    def close(self) -> None:
        os.close(self.fd)
