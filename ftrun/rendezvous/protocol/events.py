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
    """The agent has reached the store. `address` is where other nodes can reach this one."""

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
    """All of this node's ranks have exited with code 0."""


@dataclass(frozen=True)
class RankStepped:
    """A rank has made its first step or heartbeat."""


@dataclass(frozen=True)
class SaveCompleted:
    """A rank has completed a save."""


@dataclass(frozen=True)
class RanksEnding:
    """The ranks are about to be ended. The restart policy needs to know how long they ran."""

    ran_s: float
    longest_pause_s: float


@dataclass(frozen=True)
class Leaving:
    """This node is going to leave the job. If it gives several reasons, the first is kept."""

    kind: DepartureKind
    reason: str
    exit_code: int


@dataclass(frozen=True)
class StallChanged:
    """This node's ranks stand still, or, with None, they are moving."""

    stall: Stall | None


@dataclass(frozen=True)
class PaceMeasured:
    """How much of its time each rank has lately spent waiting in collectives."""

    waiting_percent: tuple[int, ...]
    samples: int


@dataclass(frozen=True)
class RankDiverged:
    """A rank's weights or loss have turned to NaN or infinity."""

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
    """The script must not be run again. If the node gives several reasons, the first is kept."""

    reason: str


@dataclass(frozen=True)
class ResultsBegun:
    """Ranks that have never trained append results to this file. An empty path withdraws that."""

    path: str


@dataclass(frozen=True)
class SavesSeen:
    """This node's share of the ledger has changed."""

    ledger: Ledger | None


@dataclass(frozen=True)
class FolderListed:
    listing: Listing | None


@dataclass(frozen=True)
class SnapshotsHeld:
    """The steps of which this node holds a complete snapshot in memory."""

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
    """The node has looked at its own links and mounts. See `Member.trouble` and `Member.doubt`."""

    trouble: str
    doubt: str


@dataclass(frozen=True)
class TesterChanged:
    """The node can take part in --node-check, or, with None, it cannot."""

    tester: TesterOffer | None


@dataclass(frozen=True)
class Tried:
    """The node has finished a trial of --node-check."""

    trial: Trial


NodeEvent = (
    Connected
    | Ready
    | RankFailed
    | RanksFinished
    | RankStepped
    | SaveCompleted
    | RanksEnding
    | Leaving
    | StallChanged
    | PaceMeasured
    | RankDiverged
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
