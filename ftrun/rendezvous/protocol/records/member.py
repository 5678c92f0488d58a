"""The record that each agent keeps about itself."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ftrun.ledger import Ledger
from ftrun.rendezvous.protocol.records.checkpoints import Listing, Loads
from ftrun.rendezvous.protocol.records.failures import Cause, Stall
from ftrun.rendezvous.protocol.records.fields import (
    MAX_LISTED,
    Count,
    Generation,
    Line,
    MemberId,
    Nproc,
    Port,
    Positive,
    Record,
    Seconds,
    Word,
)
from ftrun.rendezvous.protocol.records.nodes import Departure, Peer, Seat, TesterOffer, Trial

MAX_REWRITTEN = 256

Stage = Literal["new", "working", "finished", "clearing", "ready"]


class JobConfig(Record, frozen=True, kw_only=True):
    """What all agents of a job must agree on."""

    min_nodes: Positive = 1
    max_nodes: Positive = 1
    node_multiple: Positive = 1
    max_restarts: Count | None = None
    max_restarts_without_progress: Count | None = 3
    checkpoints: bool = False  # --checkpoint-dir was given
    static: bool = False  # every node has a --node-rank of its own
    autosave: bool = False
    restart_on_nan: bool = False
    node_check: bool = False
    user: Word = ""
    has_default_id: bool = False  # no --rdzv-id was given, so another job may well have the same id


class Edits(Record, frozen=True, kw_only=True):
    """How the files that a node's ranks have run and read compare with their first versions."""

    edition: Count = 0  # as in the plan
    has_run: bool = False  # so the node holds the first version of the user's modules
    changed: Annotated[tuple[Line, ...], Meta(max_length=MAX_LISTED)] = ()  # with no way to use the first version
    rewritten: Annotated[tuple[int, ...], Meta(max_length=MAX_REWRITTEN)] = ()  # digests of paths that its ranks change
    pinned_module: Line = ""  # these two have been edited, and the node runs their first versions
    pinned_script: Line = ""


class Member(Record, frozen=True, kw_only=True):
    """What one agent tells the leader about its node. Only that agent writes it, and only through `states.apply`."""

    # Who it is, and how it was started.
    id: MemberId
    node: Word  # the node's name, for messages
    address: Word  # at which other nodes can reach it
    config: JobConfig = msgspec.field(name="shape")
    nproc: Nproc = 1
    role: Word = "default"
    script: Word = ""  # the script's name, and a digest of its text
    folder: Word = ""  # a digest of --checkpoint-dir
    node_rank: Count | None = None
    serves_store: bool = False  # the store runs in this agent, so the job cannot outlive it
    returns: bool = False  # its scheduler starts it again under its name, as Kubernetes does with a pod

    # Where it stands in the protocol.
    job: Word = ""  # the job that it has joined; empty until then
    knock: int | None = None  # the plan version at which it asked to join
    stage: Stage = "new"
    generation: Generation = -1  # the one that `stage` is about; "ready" means ready for the one after
    seat: Seat | None = None  # the last that it had
    port: Port = 0  # free for the next generation's ranks
    departure: Departure | None = None  # set once it is going to leave

    # How its ranks have fared in that generation: the evidence for the cause, and for the restart policy.
    failure: Cause | None = None  # the best explanation of their failures so far
    failed_imports: Count = 0  # how many of them failed at an import
    has_stepped: bool = False
    has_saved: bool = False
    ran_s: Seconds = 0.0  # how long they had run when they were ended
    longest_pause_s: Seconds = 0.0  # for --hang-timeout=auto
    stall: Stall | None = None  # set while they stand still
    waiting_percent: tuple[Count, ...] = ()  # how much of its time each rank has lately spent in collectives
    waiting_samples: Count = 0  # how many samples those shares rest on
    divergence: Cause | None = None  # where NaN has begun among them

    # Checkpoints on disk.
    listing: Listing | None = None  # its last look at the checkpoint folder
    ledger: Ledger | None = msgspec.field(default=None, name="share")  # its share of this generation's saves
    loads: Loads | None = None  # what its ranks have loaded

    # Snapshots in memory.
    snapshots: Annotated[tuple[int, ...], Meta(max_length=MAX_LISTED)] = ()  # the steps that it holds in full
    snapshots_roster: Word = ""  # the Plan.roster that took them; empty once they have left its memory for the disk
    late_snapshot: bool = False  # all of this generation's were taken only after the failure
    autosaved: bool = False  # they are --autosave's, whose steps do not compare with the checkpoints' numbers
    peer: Peer | None = None  # where it takes copies of another node's snapshots
    copies_of: Word = ""  # the member whose copies it holds

    # Whether the script may be run again. See reruns.py.
    edits: Edits | None = None
    refusal: Line = ""  # why it must not
    results: Line = ""  # a file to which its ranks, having never trained, append results

    # The health of its machine. See suspects.py.
    trouble: Line = ""  # a link or a mount that it has lost
    doubt: Line = ""  # something less than trouble, which is only a reason to prefer a spare
    tester: TesterOffer | None = None  # set if it can take part in --node-check
    trials: Annotated[tuple[Trial, ...], Meta(max_length=MAX_LISTED)] = ()  # its results in the latest check

    @property
    def kind(self) -> str:
        """The member's script and checkpoint folder as one value, by which `strangers.py` tells members apart."""
        return f"{self.script[:200]} {self.folder[:50]}"

    @property
    def has_no_ranks(self) -> bool:
        return self.stage in ("new", "ready")

    def has_tried(self, generation: int, number: int) -> bool:
        return any((trial.generation, trial.round) == (generation, number) for trial in self.trials)

    def is_in_another_pod_than(self, member_id: str) -> bool:
        """Whether this member and that one are in different Kubernetes pods. It is always False outside Kubernetes.

        That matters because a pod that goes away is started again, while an agent whose pod lives on is not.
        """
        return self.returns and not is_one_machine(self.id, member_id)


def is_one_machine(member_id: str, other_id: str) -> bool:
    """Whether two member ids are of one machine.

    A container that is started again counts as another, unless it gets its old pid namespace's number.
    """
    return member_id.partition("-")[0] == other_id.partition("-")[0]
