"""What a node reports about itself. `states.apply` turns each into the member record that the leader reads."""

from __future__ import annotations

from dataclasses import dataclass

from ftrun.ledger import Ledger
from ftrun.rendezvous.protocol.records import (
    Cause,
    DepartureKind,
    Edits,
    Listing,
    Loads,
    Peer,
    Stall,
    TesterOffer,
    Trial,
)


@dataclass(frozen=True)
class Connected:
    address: str
    serves_store: bool


@dataclass(frozen=True)
class Ready:
    """No rank is left, the GPUs are free, and the checkpoint folder has been listed."""

    port: int  # free for the next generation's ranks


@dataclass(frozen=True)
class RankFailed:
    cause: Cause


@dataclass(frozen=True)
class RanksFinished:
    """All of them, with exit code 0."""


@dataclass(frozen=True)
class Stepped:
    """A rank has made its first step or heartbeat."""


@dataclass(frozen=True)
class Saved:
    """A rank has completed a save."""


@dataclass(frozen=True)
class RanksEnding:
    ran_s: float
    longest_pause_s: float


@dataclass(frozen=True)
class Leaving:
    """Only the first reason counts."""

    kind: DepartureKind
    reason: str
    exit_code: int


@dataclass(frozen=True)
class StallChanged:
    stall: Stall | None


@dataclass(frozen=True)
class PaceMeasured:
    waiting_percent: tuple[int, ...]
    samples: int


@dataclass(frozen=True)
class Diverged:
    cause: Cause


@dataclass(frozen=True)
class LoadsSeen:
    loads: Loads


@dataclass(frozen=True)
class EditsSeen:
    edits: Edits


@dataclass(frozen=True)
class ScriptChanged:
    """The node has taken up an edit."""

    script: str


@dataclass(frozen=True)
class RerunRefused:
    """Only the first reason counts."""

    reason: str


@dataclass(frozen=True)
class ResultsBegun:
    path: str


@dataclass(frozen=True)
class SavesSeen:
    ledger: Ledger | None


@dataclass(frozen=True)
class FolderListed:
    listing: Listing | None


@dataclass(frozen=True)
class SnapshotsHeld:
    steps: tuple[int, ...]
    roster: str  # of the world that took them; empty once they have left memory
    are_late: bool = False  # all that are new were taken only after the failure
    are_autosaves: bool = False


@dataclass(frozen=True)
class CopiesOffered:
    """This agent can hold a peer's snapshots."""

    peer: Peer


@dataclass(frozen=True)
class CopiesHeld:
    member: str  # whose snapshots; empty if it holds none


@dataclass(frozen=True)
class Examined:
    trouble: str
    doubt: str


@dataclass(frozen=True)
class TesterChanged:
    tester: TesterOffer | None


@dataclass(frozen=True)
class Tried:
    trial: Trial


NodeEvent = (
    Connected
    | Ready
    | RankFailed
    | RanksFinished
    | Stepped
    | Saved
    | RanksEnding
    | Leaving
    | StallChanged
    | PaceMeasured
    | Diverged
    | LoadsSeen
    | EditsSeen
    | ScriptChanged
    | RerunRefused
    | ResultsBegun
    | SavesSeen
    | FolderListed
    | SnapshotsHeld
    | CopiesOffered
    | CopiesHeld
    | Examined
    | TesterChanged
    | Tried
)
