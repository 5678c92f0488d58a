"""Records about nodes: their seats, their leaving, their faults, and the trials of --node-check."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from ftrun.rendezvous.protocol.records.fields import (
    MAX_LISTED,
    Count,
    ExitCode,
    Generation,
    Line,
    Nproc,
    Port,
    Positive,
    Record,
    Seconds,
    Word,
)

DepartureKind = Literal["signal", "node_unfit", "drain", "setup"]


class Peer(Record, frozen=True, kw_only=True):
    """Where an agent takes copies of snapshots, and the public key by which it is known."""

    member: Word
    address: Word
    port: Port
    key: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Seat(Record, frozen=True, kw_only=True):
    """A member's place in a generation."""

    member: Word
    node: Word
    group_rank: Count
    first_rank: Count
    nproc: Nproc
    first_role_rank: Count
    role_size: Positive
    copies_to: Peer | None = None  # the seats form a ring, in which each holds copies of the last one's snapshots
    copies_from: Peer | None = None


class Departure(Record, frozen=True, kw_only=True):
    """Why a node leaves the job before its verdict."""

    member: Word
    node: Word
    kind: DepartureKind
    reason: Line
    exit_code: ExitCode


class Benched(Record, frozen=True, kw_only=True):
    """A node that stays out of the plan because failures kept beginning there."""

    member: Word
    node: Word
    reason: Line


class Blame(Record, frozen=True, kw_only=True):
    """What `blame.py` remembers from one failure to the next."""

    suspect: Word = ""  # the member that the last failure began on
    benched: Annotated[tuple[Benched, ...], Meta(max_length=MAX_LISTED)] = ()
    moved_rank: Count | None = None  # the rank that failed on the last benched node, and now runs elsewhere
    script_at_fault: bool = False  # the fault followed that rank, so no more nodes are benched until there is progress


class SuspectNode(Record, frozen=True, kw_only=True):
    """A node that stays out of the plan for a fault of the machine."""

    member: Word
    node: Word
    reason: Line
    failed_check: bool = False  # otherwise it is cleared when its trouble ends


class TesterOffer(Record, frozen=True, kw_only=True):
    """A node's word that it can take part in --node-check."""

    gpus: Count
    port: Port  # free for its next trial


class TrialGroup(Record, frozen=True, kw_only=True):
    """The nodes that run one trial together, and where they meet."""

    members: tuple[Word, ...]
    ranks: tuple[Nproc, ...]  # of each
    address: Word  # of the first
    port: Port

    def __post_init__(self) -> None:
        if len(self.members) != len(self.ranks):
            raise ValueError("a trial's members and ranks differ in number")


class TrialRound(Record, frozen=True, kw_only=True):
    """The leader's order for one round of --node-check, whose groups run at the same time."""

    number: Positive
    groups: tuple[TrialGroup, ...]
    on_gpus: bool
    timeout_s: Seconds


class Trial(Record, frozen=True, kw_only=True):
    """How a node fared in one round of --node-check."""

    generation: Generation = -1  # the last before the check
    round: Count
    group: tuple[Word, ...]
    error: Line = ""
    is_own: bool = False  # the error cannot be a partner's
    compute_s: Seconds = 0.0
    exchange_s: Seconds = 0.0
