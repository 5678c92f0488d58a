"""The job's one shared record."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ftrun.ledger import Ledger
from ftrun.rendezvous.protocol.records.checkpoints import Checkpoint, Resumed, Settlement
from ftrun.rendezvous.protocol.records.failures import Budget, Cause, EndRequest
from ftrun.rendezvous.protocol.records.fields import (
    MAX_LISTED,
    Count,
    Detail,
    ExitCode,
    Generation,
    Line,
    Port,
    Record,
    Seconds,
    Word,
)
from ftrun.rendezvous.protocol.records.member import JobConfig, Member
from ftrun.rendezvous.protocol.records.nodes import Blame, Departure, SuspectNode, TrialRound

NO_PLAN = 0  # the version of a plan that is not there

Phase = Literal["gathering", "running", "stopping", "succeeded", "failed", "stopped"]


class Plan(Record, frozen=True, kw_only=True):
    """The job's one shared record: what all agents are to do now, and all that a new leader must know to go on.

    Every agent watches it, so it is kept small. The seats are stored beside it, under the name in `roster`.
    """

    # Which job this is, and where it stands.
    job: Word  # unique to this use of the rendezvous id
    config: JobConfig = msgspec.field(name="shape")
    phase: Phase = "gathering"
    generation: Generation = -1  # the last one that was started
    exit_code: ExitCode = 0  # once the phase is a verdict

    # Who is let in. See admission.py and strangers.py.
    admissions: Count = 0  # raised to answer a knock, since any write shows that the job is alive
    scripts: Annotated[tuple[tuple[Word, Word], ...], Meta(max_length=MAX_LISTED)] = ()  # each role and script let in
    founders: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # each Member.kind in generation 0

    # The world of that generation.
    roster: Word = ""  # the name under which its seats are stored
    nodes: Count = 0
    world_size: Count = 0
    master_addr: Word = ""
    master_port: Port = 0

    # What that generation resumes from, and whether it did. See resuming.py.
    checkpoint: Checkpoint | None = None
    snapshot: int | None = None  # a step in memory, which goes before the checkpoint
    resume_unknown: bool = False  # there is no checkpoint, but the script may know of one that ftrun does not
    resumed: Resumed = ""  # whether the ranks were seen to load it; empty until they load or train
    loaded: Line = ""  # what they loaded
    rehearsed: Generation | None = None  # the generation that follows the kill of --rehearse

    # The job's saves.
    ledger: Ledger | None = msgspec.field(default=None, name="saves")
    has_saved: bool = False  # some node has completed a save in this job
    settlement: Settlement | None = None  # an order that the nodes must carry out before the next generation

    # Why a generation ends, and whether another follows. See policy.py.
    cause: Cause | None = None
    request: EndRequest | None = None  # to grow, restart, drain or stop; not yet carried out
    budget: Budget = Budget()
    pause_s: Seconds = 0.0  # to wait before the next generation
    divergence: Cause | None = None  # the last time that the training turned to NaN
    diverged_in: Generation = -1  # the generation in which that was

    # Whether the script may be run again. See reruns.py.
    edition: Count = 0  # how often `ftctl restart` has taken up the user's edits
    will: Member | None = None  # the leader's own findings, in case the leader is lost

    # Nodes that have gone.
    departures: Annotated[tuple[Departure, ...], Meta(max_length=MAX_LISTED)] = ()
    silent: Cause | None = None  # names the nodes whose leases are gone; they are lost unless the ranks still train
    lost: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # the names of nodes that have not come back
    lost_any: bool = False  # some agent may be cut off, and come looking for the verdict later

    # Nodes that may be at fault. See blame.py and suspects.py.
    blame: Blame = Blame()
    suspects: Annotated[tuple[SuspectNode, ...], Meta(max_length=MAX_LISTED)] = ()
    trials: TrialRound | None = None  # the round of --node-check that is under way
    checked: Generation | None = None  # the last generation after which the nodes were checked

    # What the agents tell the user.
    waiting: Line = ""  # what the leader waits for
    note: Detail = ""  # news for everyone; with a verdict, its reason
    stalled: bool = False  # all ranks stand still, and `note` has the diagnosis
    mixed_scripts: Line = ""  # which nodes of one role run different scripts
    named_stragglers: bool = False  # this has been told, and is not to be repeated
    named_slow_rank: bool = False  # likewise

    def __post_init__(self) -> None:
        if self.phase == "stopping" and self.cause is None:
            raise ValueError("it is stopping without a cause")

    @property
    def over(self) -> bool:
        return self.phase in ("succeeded", "failed", "stopped")

    @property
    def follows_saves(self) -> bool:
        """Whether the job has checkpoints to agree on: it has a --checkpoint-dir, or has been seen to save."""
        return self.config.checkpoints or self.ledger is not None

    @property
    def source(self) -> str:
        """What this generation is to resume from."""
        if self.snapshot is not None:
            return f"step {self.snapshot} in memory"
        return self.checkpoint.name if self.checkpoint else ""

    @property
    def left_out(self) -> set[str]:
        """Members that get a seat only if the job cannot do without them."""
        return {it.member for it in self.blame.benched} | {it.member for it in self.suspects}

    def has_let_in(self, member: Member) -> bool:
        """Whether the member may join: it has the job's options and, under the default id, a script that was let in."""
        is_known = (member.role, member.script) in self.scripts or not self.config.has_default_id
        return member.config == self.config and is_known

    def departure_of(self, member_id: str) -> Departure | None:
        return next((departure for departure in self.departures if departure.member == member_id), None)
