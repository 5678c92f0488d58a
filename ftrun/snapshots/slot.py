"""Memory for one rank's part of one snapshot. A rank fills it; its agent keeps it, and reads it once the rank is gone.

    header | the rank's DCP shard, byte for byte | DCP's .metadata (rank 0 only)     from the Checkpointer
    header | blobs of a framework's save         | their manifest                    from --autosave

It is a memfd, so it has no name, and the kernel frees it when the last process that holds it has died.
"""

from __future__ import annotations

import mmap
import os
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ftrun import memfd
from ftrun.decoding import MALFORMED

HEADER_BYTES = 4096
_STEPS_AT, _BUSY_AT = HEADER_BYTES // 4, HEADER_BYTES - 1
SLOTS_PER_RANK = 2
_CHUNK_BYTES = 64 << 20
AGENT_VARIABLE = "_FTRUN_SNAPSHOTS"  # names the agent's socket, in the abstract namespace
OPTIONAL = "optional-"  # begins that name without --checkpoint-dir: a rank that cannot reach it does without

Count = Annotated[int, Meta(ge=0)]
# Why a checkpoint is written, which decides what it may replace. The state that a job failed with may be the reason
# that it failed, and so may the first save that follows from that state, which is "unproven".
Occasion = Literal["regular", "unproven", "failure"]
Claimant = Literal["Checkpointer", "framework", "own loop"]  # of a folder


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the snapshot in a slot. A slot has a header only while its contents are complete."""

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
    is_autosave: bool = False
    has_failed_to_write: bool = False  # this rank's last write to disk has
    for_disk: bool = False  # the agent is to write it there in the background

    @property
    def size_bytes(self) -> int:
        return self.shard_bytes + self.metadata_bytes


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One call of a framework's train() or fit(). It is stored with autosaves, so add fields and never rename one."""

    job: str
    call: Count  # how many came before it in the script
    folder: str
    script: str  # the rest are digests
    arguments: str
    settings: str
    model: str
    # The rest tell only between jobs, and are empty where they are not known.
    modules: str = ""  # the user's own
    configs: str = ""  # that the script has read
    seed: str = ""
    weights: str = ""  # that it began with
    optimizer: str = ""  # its settings
    layers: str = ""  # the settings of torch's own, such as the rate of dropout
    variables: dict[str, str] | None = None  # of the environment, that the user's files name


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What one rank notes beside a framework's save. It is stored with autosaves, too."""

    digests: dict[str, int] = {}  # by part of the state, to check a resume by
    extra: bytes = b""  # for a save of the script's own: the state that it lacks


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """What --autosave in a rank tells its agent, as part of a Hello."""

    is_own_loop: bool = False  # its folder is ftrun's own, and holds no checkpoints of the script's
    say: str = ""
    gives_up: bool = False  # on saving, for the rest of the job
    forbids_resuming: bool = False  # from what it has saved so far
    rejects: int | None = None  # the step of a state that has failed its check
    optimizer: str = ""  # the digest of this job's settings, which the state that was loaded does not have
    resumed_from: str = ""
    saved_at: float | None = None  # what it resumed from
    finished: Run | None = None


class Hello(msgspec.Struct, frozen=True):
    """What a rank sends to the agent's snapshot socket: to ask for slots, to claim a folder, or to report."""

    generation: int
    rank: int
    folder: bytes | None = None  # the Checkpointer's, unless it goes by --checkpoint-dir
    claim: bool = False  # it is about to write there
    restored: str | None = None  # a checkpoint's name (its path, if it is elsewhere), or "" for a snapshot
    autosave: Report | None = None  # it speaks, and no Checkpointer


class Welcome(msgspec.Struct, frozen=True):
    """The agent's answer to a Hello. If the rank may take snapshots, the descriptors of its slots come with it."""

    folder: bytes | None  # --checkpoint-dir
    job: str
    local_ranks: int
    resume_step: int | None  # in memory
    rival: str | None = None  # who stands in the way of the claim
    first_rank: int = 0  # the rest is for --autosave
    nodes: str = ""  # the size that the job was asked to have
    has_given_up: bool = False
    may_resume: bool = True
    rejected: tuple[int, ...] = ()
    optimizer: str = ""
    has_finished_a_call: bool = False
    autosave_folders: tuple[bytes, ...] = ()  # of this job so far
    start_from: bytes = b""  # --resume-from


class Slot:
    """A handle on one slot's memory. The rank and its agent each have one."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memfd.create("ftrun-snapshot") if fd is None else fd

    def header(self) -> Header | None:
        try:
            return msgspec.json.decode(os.pread(self.fd, HEADER_BYTES, 0).partition(b"\0")[0], type=Header)
        except MALFORMED:
            return None

    def seal(self, header: Header) -> None:
        """Write the header, which marks the contents as complete."""
        os.pwrite(self.fd, msgspec.json.encode(header) + b"\0", 0)

    def forget(self) -> None:
        """Erase the header, which marks the slot as empty."""
        if os.fstat(self.fd).st_size:
            os.pwrite(self.fd, bytes(_STEPS_AT + 2), 0)

    def later_steps(self) -> bytes:
        """The rank's record of the steps that followed this snapshot."""
        return os.pread(self.fd, int.from_bytes(os.pread(self.fd, 2, _STEPS_AT), "big"), _STEPS_AT + 2)

    def keep_later_steps(self, record: bytes) -> None:
        if _STEPS_AT + 2 + len(record) < _BUSY_AT:
            os.pwrite(self.fd, len(record).to_bytes(2, "big") + record, _STEPS_AT)

    @property
    def is_busy(self) -> bool:
        """Whether the agent is reading this slot, and asks the ranks to put off their next snapshot."""
        return os.pread(self.fd, 1, _BUSY_AT) == b"\1"

    def mark_busy(self, is_busy: bool) -> None:
        if os.fstat(self.fd).st_size:
            os.pwrite(self.fd, bytes([is_busy]), _BUSY_AT)

    def still_holds(self, header: Header) -> bool:
        """Whether the slot still holds this snapshot.

        Ask after reading: a rank erases the header before it overwrites.
        """
        return (now := self.header()) is not None and now.id == header.id

    def metadata(self, header: Header) -> bytes:
        return os.pread(self.fd, header.metadata_bytes, HEADER_BYTES + header.shard_bytes)

    def copy_shard(self, header: Header, target_fd: int) -> None:
        copy_bytes(self.fd, HEADER_BYTES, header.shard_bytes, target_fd)

    def close(self) -> None:
        os.close(self.fd)


def copy_bytes(source_fd: int, offset: int, count: int, target_fd: int) -> None:
    """Copy a range of one file to the target's current position.

    It does not use `sendfile`, which some versions of Lustre and GPFS refuse.
    """
    end = offset + count
    if os.fstat(source_fd).st_size < end:
        raise OSError("the snapshot is shorter than its header says")
    while offset < end:
        page = offset - offset % mmap.PAGESIZE
        length = min(end - page, _CHUNK_BYTES)
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        with (
            mmap.mmap(source_fd, length, flags, mmap.PROT_READ, offset=page) as chunk,
            memoryview(chunk)[offset - page :] as wanted,
        ):
            offset += os.write(target_fd, wanted)
