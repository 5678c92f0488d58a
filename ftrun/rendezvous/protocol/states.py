"""The protocol's two state machines. Every change of a phase or a stage goes through this file.

A job has one shared record, the plan, and its PHASE says what the job as a whole is doing. Each agent has one record
of its own, its member, and its STAGE says what that node's ranks are doing. Agents settle nothing directly. They read
the plan, write their members, and the leader, which alone watches all members, writes the next plan.

    plan      gathering ──start──> running ──interrupt──> stopping ──regroup──> gathering ...
    member    ready ──Launch──> working ──Teardown──> clearing ──Ready──> ready ...

The two turn each other. A plan that is `running` makes each seated member Launch. A member whose ranks fail writes
`stopping`, and that makes all the others Teardown. When every seated member is `ready` again or is lost, the leader
regroups, and when enough are ready and agree on a checkpoint, it starts the next generation.

Three facts make this safe.

1. The plan is written only by compare-and-swap, on the version that the decision saw. Two leaders at once, a stale
   view, or a write whose outcome is unknown cost a retry and nothing else.
2. A member is `ready` only after a Teardown has ended its ranks and seen its GPUs free, and it says for which
   generation. There is no other way into `ready`, even for a node that has run nothing. So a leader that waits for
   `ready` never starts a world beside the last one.
3. A verdict has no way out. Whoever reads one exits with its code.

A member may skip phases: a watch shows only the latest plan. So it acts on how the plan's generation compares with its
own, and never on having seen a change.

`advance` moves a plan, and `apply` moves a member. Both raise on a move that their table lacks.
"""

from __future__ import annotations

from typing import Literal

from msgspec.structs import replace

from ftrun.ledger import Ledger
from ftrun.rendezvous.protocol import actions, divergence, events, root_cause
from ftrun.rendezvous.protocol.records import Departure, Member, Phase, Plan, Stage

Move = Literal["start", "interrupt", "regroup", "succeed", "fail", "stop"]
MemberEvent = actions.Knock | actions.Join | actions.Launch | actions.Teardown | events.NodeEvent

PHASES: dict[Phase, dict[Move, Phase]] = {
    "gathering": {"start": "running", "fail": "failed", "stop": "stopped"},
    "running": {"interrupt": "stopping", "succeed": "succeeded", "fail": "failed", "stop": "stopped"},
    "stopping": {"regroup": "gathering", "fail": "failed", "stop": "stopped"},
    "succeeded": {},
    "failed": {},
    "stopped": {},
}

# An event that is in no row, such as a report of a failure, leaves the stage as it is and may come in any.
STAGES: dict[Stage, dict[type[MemberEvent], Stage]] = {
    "new": {actions.Join: "new", actions.Teardown: "clearing"},
    "clearing": {events.Ready: "ready"},
    # Join: the plan that it had joined was replaced before it ever had a seat. Teardown: a spare catches up.
    "ready": {actions.Launch: "working", actions.Teardown: "clearing", actions.Join: "new"},
    "working": {events.RanksFinished: "finished", actions.Teardown: "clearing"},
    "finished": {actions.Teardown: "clearing"},  # a peer's ranks may still fail
}
_CHANGES_STAGE = {kind for row in STAGES.values() for kind in row}


class IllegalTransition(Exception):
    """A move that is not in the tables above. It means a bug in ftrun."""


def advance(plan: Plan, move: Move) -> Plan:
    if move not in PHASES[plan.phase]:
        raise IllegalTransition(f"a plan that is {plan.phase} cannot {move}")
    return replace(plan, phase=PHASES[plan.phase][move], generation=plan.generation + (move == "start"))


def apply(member: Member, event: MemberEvent) -> Member:
    if type(event) in _CHANGES_STAGE:
        if type(event) not in STAGES[member.stage]:
            raise IllegalTransition(f"a member that is {member.stage} cannot take {type(event).__name__}")
        member = replace(member, stage=STAGES[member.stage][type(event)])
    return _record(member, event)


def _record(member: Member, event: MemberEvent) -> Member:
    """What the event adds to the member, besides its stage."""
    match event:
        case actions.Knock():
            return replace(member, knock=event.version)
        case actions.Join():
            return replace(member, job=event.job, knock=None, generation=-1)
        case actions.Launch():
            return replace(_without_evidence(member), generation=event.plan.generation, seat=event.seat)
        case actions.Teardown():  # with a cause, the leader has yet to read the evidence
            return replace(member if event.cause else _without_evidence(member), generation=event.generation)
        case events.Ready():
            return replace(member, port=event.port)
        case events.RanksFinished():
            return member
        case events.Connected():
            return replace(member, address=event.address, serves_store=event.serves_store)
        case events.RankFailed():
            failure = root_cause.on_one_node(member.failure, event.cause)
            return replace(member, failure=failure, failed_imports=member.failed_imports + event.cause.failed_import)
        case events.RankStepped():
            return replace(member, has_stepped=True)
        case events.SaveCompleted():
            return replace(member, has_saved=True)
        case events.RanksEnding():
            return replace(member, ran_s=event.ran_s, longest_pause_s=event.longest_pause_s)
        case events.Leaving():
            departure = Departure(
                member=member.id, node=member.node, kind=event.kind, reason=event.reason, exit_code=event.exit_code
            )
            return replace(member, departure=member.departure or departure)
        case events.StallChanged():
            return replace(member, stall=event.stall)
        case events.PaceMeasured():
            return replace(member, waiting_percent=event.waiting_percent, waiting_samples=event.samples)
        case events.RankDiverged():
            return replace(member, divergence=divergence.earliest([event.cause, member.divergence]))
        case events.LoadsSeen():
            return replace(member, loads=event.loads)
        case events.EditsSeen():
            return replace(member, edits=event.edits)
        case events.ScriptChanged():
            return replace(member, script=event.script)
        case events.RerunRefused():
            return replace(member, refusal=member.refusal or event.reason)
        case events.ResultsBegun():
            return replace(member, results=event.path)
        case events.SavesSeen():
            return replace(member, ledger=None if event.ledger == Ledger() else event.ledger)
        case events.FolderListed():
            return replace(member, listing=event.listing)
        case events.SnapshotsHeld():
            member = replace(member, snapshots=event.steps, snapshots_roster=event.roster)
            return replace(member, late_snapshot=event.are_late, autosaved=event.are_autosaves)
        case events.CopiesOffered():
            return replace(member, peer=event.peer)
        case events.CopiesHeld():
            return replace(member, copies_of=event.member)
        case events.Examined():
            return replace(member, trouble=event.trouble, doubt=event.doubt)
        case events.TesterChanged():
            return replace(member, tester=event.tester)
        case events.Tried():
            earlier = (trial for trial in member.trials if trial.generation == event.trial.generation)
            return replace(member, trials=(*earlier, event.trial))


def _without_evidence(member: Member) -> Member:
    """Return the member without what it reported about its last generation's ranks."""
    member = replace(member, failure=None, failed_imports=0, has_stepped=False, has_saved=False)
    return replace(
        member, loads=None, stall=None, waiting_percent=(), waiting_samples=0, divergence=None, ran_s=0.0, trials=()
    )
