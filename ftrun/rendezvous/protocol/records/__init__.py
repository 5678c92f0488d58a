"""The records that agents exchange through the store. They hold data only, and each has a size limit.

The store holds three kinds: the job's `Plan`, a `Member` for each agent, and a `Seat` for each node of a generation.
All other records are parts of those. Start with `plan.py` and `member.py`, and import any of them from here.

The names of the fields are a stored format. A new field needs a default, and no field may be renamed.
"""

from ftrun.rendezvous.protocol.records.checkpoints import Checkpoint, Listing, Loads, Settlement
from ftrun.rendezvous.protocol.records.encoding import FORMAT_VERSION, BadRecord, decode, encode
from ftrun.rendezvous.protocol.records.failures import (
    REQUESTED,
    SCRIPT_FAULTS,
    Budget,
    Cause,
    CauseKind,
    EndRequest,
    Fault,
    Position,
    RankState,
    Stall,
)
from ftrun.rendezvous.protocol.records.fields import MAX_LISTED, MAX_RANKS_PER_NODE, Generation, Record, detail, line
from ftrun.rendezvous.protocol.records.member import MAX_REWRITTEN, Edits, JobConfig, Member, Stage
from ftrun.rendezvous.protocol.records.nodes import (
    Benched,
    Blame,
    Departure,
    DepartureKind,
    Peer,
    Seat,
    SuspectNode,
    TesterOffer,
    Trial,
    TrialGroup,
    TrialRound,
)
from ftrun.rendezvous.protocol.records.plan import NO_PLAN, Phase, Plan

__all__ = [
    "FORMAT_VERSION",
    "MAX_LISTED",
    "MAX_RANKS_PER_NODE",
    "MAX_REWRITTEN",
    "NO_PLAN",
    "REQUESTED",
    "SCRIPT_FAULTS",
    "BadRecord",
    "Benched",
    "Blame",
    "Budget",
    "Cause",
    "CauseKind",
    "Checkpoint",
    "Departure",
    "DepartureKind",
    "Edits",
    "EndRequest",
    "Fault",
    "Generation",
    "JobConfig",
    "Listing",
    "Loads",
    "Member",
    "Peer",
    "Phase",
    "Plan",
    "Position",
    "RankState",
    "Record",
    "Seat",
    "Settlement",
    "Stage",
    "Stall",
    "SuspectNode",
    "TesterOffer",
    "Trial",
    "TrialGroup",
    "TrialRound",
    "decode",
    "detail",
    "encode",
    "line",
]
