"""The records that agents exchange through the store: data only, versioned, and bounded."""

from __future__ import annotations

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from ftrun.decoding import MALFORMED
from ftrun.ledger import Ledger

FORMAT_VERSION = 1
NO_PLAN = 0  # the version of a plan that is not there
MAX_RECORD_BYTES = 512 * 1024
MAX_LINE_CHARS = 1000
MAX_DETAIL_CHARS = 12_000
MAX_LISTED = 64
MAX_REWRITTEN = 256
MAX_RANKS_PER_NODE = 4096

Line = Annotated[str, Meta(max_length=MAX_LINE_CHARS)]
Detail = Annotated[str, Meta(max_length=MAX_DETAIL_CHARS)]
Word = Annotated[str, Meta(max_length=255, pattern=r"\A[^\x00]*\Z")]  # may reach a rank's environment
MemberId = Annotated[str, Meta(max_length=128, pattern=r"\A[^\x00]*\Z")]  # jobs and rosters are named after one
Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Nproc = Annotated[int, Meta(ge=1, le=MAX_RANKS_PER_NODE)]
Generation = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 before the first
Port = Annotated[int, Meta(ge=0, le=65535)]
ExitCode = Annotated[int, Meta(ge=0, le=255)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]

Phase = Literal["gathering", "running", "stopping", "succeeded", "failed", "stopped"]
Stage = Literal["new", "working", "finished", "clearing", "ready"]
CauseKind = Literal[
    "crash", "timeout", "hang", "node_lost", "node_unfit", "signal", "grow", "restart", "drain", "stop", "setup"
]
Resumed = Literal["", "read", "unsure", "no"]
DepartureKind = Literal["signal", "node_unfit", "drain", "setup"]
SCRIPT_FAULTS = ("crash", "timeout", "hang")
REQUESTED = ("signal", "grow", "restart", "drain", "stop")  # causes that are nobody's fault


class Record(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The base of all records. A field that has its default is left out of the stored form."""


class Cause(Record, frozen=True, kw_only=True):
    """Why a generation ended."""

    kind: CauseKind
    summary: Line
    exception: Line = ""  # its type and first line, if the rank raised one
    detail: Detail = ""  # a traceback, or the last output
    why: Line = ""  # why this cause was blamed, and no other
    diagnosis: Detail = ""  # who waited for whom, and where
    member: Word = ""  # whose node it began on, if that is known
    node: Word = ""
    rank: Count | None = None
    at: Seconds = 0.0  # by the clock of the node that saw it; shown and used to break ties, never for liveness
    status: int | None = None  # the rank's exit code, or minus its signal
    secondary: bool = False  # it looks like the effect of a peer's failure
    permanent: bool = False  # no retry can mend it
    failed_import: bool = False  # an import failed, which is permanent only if it fails on every rank
    undecodable: bool = False  # the loader could not decode the agreed checkpoint
    out_of_space: bool = False  # a disk or a quota was full
    not_finite: bool = False  # the weights or the loss have turned to NaN or infinity
    step: int | None = None  # the step in which the script failed, counted from the start of the training
    collective: Count | None = None  # for a script that shows no steps: how many it had entered since its start
    raised_by: Word = ""  # the line of the script's own `raise` or `assert`
    rehearsal: bool = False  # ftrun killed the rank itself, under --rehearse
    followers: Count = 0  # ranks that failed only because of it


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


class Checkpoint(Record, frozen=True, kw_only=True):
    """One checkpoint, in the terms in which nodes compare what they see."""

    name: Line  # relative to its folder
    order: tuple[int, ...] = ()  # its place in its series; the greater is the newer
    stamp: Word = ""  # tells one content from the next under a name that is overwritten
    series: int = 0  # identifies its series; orders compare only within one
    folder: Line = ""  # empty for --checkpoint-dir
    step: int | None = None
    mark: int | None = None  # a digest of the script's own counters, where `order` is ftrun's count of steps
    is_remote: bool = False  # it went to a bucket or the like, so it counts only as progress


class Listing(Record, frozen=True, kw_only=True):
    """One node's look at its checkpoint folder."""

    whole: Annotated[tuple[Checkpoint, ...], Meta(max_length=MAX_LISTED)] = ()  # newest first
    late: Count = 0  # how many at the head of `whole` were begun only after the failure
    ours: Count = 0  # how many at the head of `whole` this job wrote
    saved: Checkpoint | None = None  # the last that the generation completed in time, whether it is still there or not
    foreign: bool = False  # another live job owns the folder
    emptied: bool = False  # the folder is the one that held checkpoints, so none there means that they were taken
    writer: Word = ""  # another member of this job that owns the folder, and seems to be alive
    ledger_serial: int = 0  # the digest of the plan's ledger when the node looked
    torn: Line = ""  # the first thing that must be set aside, and why
    is_provisional: bool = False  # `whole` may change once `torn` has been undone
    refusal: Line = ""  # why no generation may start from what is there
    unrecognised: bool = False  # the folder holds what sounds like checkpoints, but none was recognised
    error: Line = ""  # why the node could not look
    settled: Count = 0  # the last Settlement.number that it carried out


class Loads(Record, frozen=True, kw_only=True):
    """What a node's ranks have loaded, in a generation that has a checkpoint to resume from."""

    read: Line = ""  # that checkpoint or another name for it, once a rank has read it
    other: Line = ""  # some other state that a rank has loaded
    blind: bool = False  # they may have loaded something that ftrun could not see
    training: bool = False  # they have begun to train or to save
    held: Line = ""  # a save of this job that a rank waits to overwrite or delete


class Edits(Record, frozen=True, kw_only=True):
    """How the files that a node's ranks have run and read compare with their first versions."""

    edition: Count = 0  # as in the plan
    has_run: bool = False  # so the node holds the first version of the user's modules
    changed: Annotated[tuple[Line, ...], Meta(max_length=MAX_LISTED)] = ()  # with no way to use the first version
    rewritten: Annotated[tuple[int, ...], Meta(max_length=MAX_REWRITTEN)] = ()  # digests of paths that its ranks change
    pinned_module: Line = ""  # these two have been edited, and the node runs their first versions
    pinned_script: Line = ""


class Position(Record, frozen=True, kw_only=True):
    """How far a rank has come in one process group."""

    group: Word
    size: Count = 0
    entered: Count = 0  # collectives; gloo counts sends and receives among them
    waiting_in: Word = ""  # the collective that has not returned
    sequence: Count = 0  # its number among the group's collectives
    is_p2p: bool = False  # it is a send or a receive instead
    on_gpu: Literal["", "queued", "started"] = ""  # torch knows of the start only where its timing is on


class RankState(Record, frozen=True, kw_only=True):
    """Where one rank stands, in a Stall."""

    rank: Count
    condition: Literal["running", "stopped", "debugged", "left", "failed"] = "running"
    stopped_long: bool = False
    leaving: bool = False  # on its way out, but its process is still there
    joining: bool = False  # inside init_process_group
    positions: Annotated[tuple[Position, ...], Meta(max_length=MAX_LISTED)] = ()
    in_flight: Line = ""  # an exception that its main thread is handling
    stack: Count | None = None  # an index into Stall.stacks


class Stall(Record, frozen=True, kw_only=True):
    """The report of a node whose ranks have all stood still for a while. `hangs.py` judges these."""

    ranks: tuple[RankState, ...]
    long: bool = False  # they have stood still for long enough to count as proof
    overdue: bool = False  # they have stood still for longer than --hang-timeout
    blank: bool = False  # --hang-timeout has passed, but they have never shown anything to tell progress by
    quiet_s: Seconds = 0.0  # for how long they had stood still when this was written
    stacks: tuple[Detail, ...] = ()


class Departure(Record, frozen=True, kw_only=True):
    """Why a node leaves the job before its verdict."""

    member: Word
    node: Word
    kind: DepartureKind
    reason: Line
    exit_code: ExitCode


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


class TesterOffer(Record, frozen=True, kw_only=True):
    """A node's word that it can take part in --node-check."""

    gpus: Count
    port: Port  # free for its next trial


class Trial(Record, frozen=True, kw_only=True):
    """How a node fared in one round of --node-check."""

    generation: Generation = -1  # the last before the check
    round: Count
    group: tuple[Word, ...]
    error: Line = ""
    is_own: bool = False  # the error cannot be a partner's
    compute_s: Seconds = 0.0
    exchange_s: Seconds = 0.0


class Member(Record, frozen=True, kw_only=True):
    id: MemberId
    node: Word
    address: Word
    config: JobConfig = msgspec.field(name="shape")
    nproc: Nproc = 1
    role: Word = "default"
    script: Word = ""  # its name, and a digest of its text
    folder: Word = ""  # a digest of --checkpoint-dir
    node_rank: Count | None = None
    serves_store: bool = False  # the job cannot outlive this agent
    returns: bool = False  # its scheduler starts it again under its name, as Kubernetes does with a pod

    job: Word = ""  # empty until it has joined
    knock: int | None = None  # the plan version at which it asked to join
    stage: Stage = "new"
    generation: Generation = -1  # the one that `stage` is about; ready means ready for the one after
    seat: Seat | None = None  # its last one
    port: Port = 0  # free for the next generation's ranks
    failure: Cause | None = None
    failed_imports: Count = 0  # of its ranks
    has_stepped: bool = False  # these two in this generation
    has_saved: bool = False
    departure: Departure | None = None
    listing: Listing | None = None
    ledger: Ledger | None = msgspec.field(default=None, name="share")  # its share of this generation's saves
    loads: Loads | None = None
    edits: Edits | None = None
    refusal: Line = ""  # why the script must not be run again
    results: Line = ""  # a file to which its ranks, having never trained, append results
    snapshots: Annotated[tuple[int, ...], Meta(max_length=MAX_LISTED)] = ()  # steps that are complete in its memory
    snapshots_roster: Word = ""  # the Plan.roster that took them; empty once they have left its memory for the disk
    late_snapshot: bool = False  # all that are new were taken only after the failure
    autosaved: bool = False  # they are --autosave's, whose steps do not compare with the checkpoints' numbers
    peer: Peer | None = None
    copies_of: Word = ""  # the member whose snapshots it also holds
    stall: Stall | None = None
    waiting_percent: tuple[Count, ...] = ()  # how much of its time each rank lately spent in collectives
    waiting_samples: Count = 0  # on which those shares rest
    divergence: Cause | None = None  # where NaN has begun among its ranks
    ran_s: Seconds = 0.0
    longest_pause_s: Seconds = 0.0
    trouble: Line = ""  # a link or a mount that it has lost
    doubt: Line = ""  # less than that: only a reason to prefer a spare
    tester: TesterOffer | None = None
    trials: Annotated[tuple[Trial, ...], Meta(max_length=MAX_LISTED)] = ()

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


class Fault(Record, frozen=True, kw_only=True):
    """Enough of a script's failure to tell whether the next is the same."""

    what: Count  # a digest
    place: int  # a step, or else a collective


class Budget(Record, frozen=True, kw_only=True):
    """The restart policy's memory."""

    restarts: Count = 0  # after the script's failures
    without_progress: Count = 0  # of those, since the last progress
    machine_restarts: Count = 0  # after lost nodes and resizes, since the last progress
    churn: Count = 0  # nodes that went away lately
    best: Checkpoint | None = None  # the furthest so far, which a save must pass to count as progress
    best_is_ours: bool = False  # this job has written it
    best_snapshot: int | None = None  # the furthest step that was held in memory
    overwrite_credit: float = 0.0  # restarts lately earned by overwriting one file; drains with time
    has_trained: bool = False  # some generation has made a step
    false_starts: Count = 0  # restarted generations in a row that died before their first step
    decode_failures: Count = 0  # how often a checkpoint could not be decoded, since the last progress
    rejected: Checkpoint | None = None  # looks whole, but cannot be decoded
    went_back: bool = False  # a checkpoint has been rejected since the last progress, and no second one may be
    last_fault: Fault | None = None
    own_raises: tuple[Word, ...] = ()  # the lines at which the script has raised an exception itself
    longest_pause_s: Seconds = 0.0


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


class Request(Record, frozen=True, kw_only=True):
    """A wish to end the running generation, from ftctl or, to grow, from the leader."""

    kind: Literal["grow", "restart", "drain", "stop"]
    node: Word = ""
    after_checkpoint: bool = False
    id: Word = ""  # by which the agent that passes it on knows that it has arrived


class Settlement(Record, frozen=True, kw_only=True):
    """The leader's order to set aside whatever is torn or newer than `keep`, or else to write snapshots to disk."""

    number: Positive
    keep: Line | None
    newest: Line | None = None  # a node that sees beyond this knows more than the order did, and moves nothing
    rejection: bool = False  # the checkpoint after `keep` could not be decoded
    persist: bool = False  # instead, write the snapshots in memory to disk
    absent: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # and the copies of these members' too


class Plan(Record, frozen=True, kw_only=True):
    job: Word  # unique to this use of the rendezvous id
    config: JobConfig = msgspec.field(name="shape")
    phase: Phase = "gathering"
    generation: Generation = -1  # the last one that was started
    roster: Word = ""  # names the seats
    nodes: Count = 0
    world_size: Count = 0
    master_addr: Word = ""
    master_port: Port = 0
    checkpoint: Checkpoint | None = None
    resume_unknown: bool = False  # the folder holds something that was not recognised
    snapshot: int | None = None
    resumed: Resumed = ""  # whether the ranks were seen to load that; empty until they load or train
    loaded: Line = ""  # what they loaded
    ledger: Ledger | None = msgspec.field(default=None, name="saves")
    edition: Count = 0  # how often `ftctl restart` has taken up the user's edits
    will: Member | None = None  # the leader's own findings on running the script again
    rehearsed: Generation | None = None  # the generation that follows the rehearsal's kill
    cause: Cause | None = None
    budget: Budget = Budget()
    blame: Blame = Blame()
    suspects: Annotated[tuple[SuspectNode, ...], Meta(max_length=MAX_LISTED)] = ()
    trials: TrialRound | None = None
    checked: Generation | None = None  # the last after which the nodes were checked
    departures: Annotated[tuple[Departure, ...], Meta(max_length=MAX_LISTED)] = ()
    silent: Cause | None = None  # nodes that count as lost unless the ranks still make progress
    lost: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # nodes that have not come back
    lost_any: bool = False  # some agent may be cut off, and come looking for the verdict later
    request: Request | None = None
    settlement: Settlement | None = None
    stalled: bool = False  # all ranks stand still, and `note` has the diagnosis
    has_saved: bool = False  # this job, on any node
    pause_s: Seconds = 0.0  # before the next generation
    founders: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # Member.kind, of the first generation
    scripts: Annotated[tuple[tuple[Word, Word], ...], Meta(max_length=MAX_LISTED)] = ()  # by role, those let in
    mixed_scripts: Line = ""  # nodes of one role that run different scripts
    named_stragglers: bool = False
    named_slow_rank: bool = False
    divergence: Cause | None = None  # the last time that the training turned to NaN
    diverged_in: Generation = -1
    admissions: Count = 0
    waiting: Line = ""  # what the leader waits for
    note: Detail = ""  # news for everyone; with a verdict, its reason
    exit_code: ExitCode = 0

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


class BadRecord(Exception):
    """The bytes in the store are too many, malformed, or of another format."""


class _Envelope(msgspec.Struct):
    format: int
    record: msgspec.Raw


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return msgspec.json.encode({"format": FORMAT_VERSION, "record": record})


def decode(data: bytes, kind: type[R]) -> R:
    name = kind.__name__.lower()
    if len(data) > MAX_RECORD_BYTES:
        raise BadRecord(f"the {name} record has {len(data)} bytes, over the limit of {MAX_RECORD_BYTES}")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format != FORMAT_VERSION:
            raise BadRecord(
                f"the {name} record has format {envelope.format} and this ftrun reads format {FORMAT_VERSION}; "
                "run the same ftrun on every node"
            )
        return msgspec.json.decode(envelope.record, type=kind)
    except MALFORMED as error:
        raise BadRecord(f"the {name} record is malformed ({str(error)[:200]})") from None


def is_one_machine(member_id: str, other_id: str) -> bool:
    """Whether two member ids are of one machine.

    A container that is started again counts as another, unless it gets its old pid namespace's number.
    """
    return member_id.partition("-")[0] == other_id.partition("-")[0]


def line(text: str) -> str:
    """Text cut down to fit a Line."""
    text = _encodable(text)
    return text if len(text) <= MAX_LINE_CHARS else text[: MAX_LINE_CHARS - 3] + "..."


def detail(text: str) -> str:
    """Text cut down to fit a Detail. The middle goes: a traceback says most at its ends."""
    text, half = _encodable(text), MAX_DETAIL_CHARS // 2 - 10
    return text if len(text) <= MAX_DETAIL_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # file names can hold lone surrogates
