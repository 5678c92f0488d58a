"""Records about how a generation ends: its cause, where the ranks stood, and what the restart policy remembers."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from ftrun.rendezvous.protocol.records.checkpoints import Checkpoint
from ftrun.rendezvous.protocol.records.fields import MAX_LISTED, Count, Detail, Line, Record, Seconds, Word

CauseKind = Literal[
    "crash", "timeout", "hang", "node_lost", "node_unfit", "signal", "grow", "restart", "drain", "stop", "setup"
]
SCRIPT_FAULTS = ("crash", "timeout", "hang")
REQUESTED = ("signal", "grow", "restart", "drain", "stop")  # causes that are nobody's fault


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
    is_step_rough: bool = False  # no loss has shown it, so it may have begun a few steps earlier
    step: int | None = None  # the step in which the script failed, counted from the start of the training
    collective: Count | None = None  # for a script that shows no steps: how many it had entered since its start
    raised_by: Word = ""  # the line of the script's own `raise` or `assert`
    rehearsal: bool = False  # ftrun killed the rank itself, under --rehearse
    followers: Count = 0  # ranks that failed only because of it


class EndRequest(Record, frozen=True, kw_only=True):
    """A wish to end the running generation, from ftctl or, to grow, from the leader."""

    kind: Literal["grow", "restart", "drain", "stop"]
    node: Word = ""
    after_checkpoint: bool = False
    id: Word = ""  # by which the agent that passes it on knows that it has arrived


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


class Fault(Record, frozen=True, kw_only=True):
    """Enough of a script's failure to tell whether the next is the same."""

    what: Count  # a digest
    place: int  # a step, or else a collective
    is_step_rough: bool = False  # as in Cause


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
