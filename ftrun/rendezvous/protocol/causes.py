"""Choosing and wording the one cause that ended a generation."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import Cause, Departure, Member, Request, Seat, detail, line
from ftrun.words import rank_ranges, some_of


def brief(cause: Cause) -> Cause:
    """For a plan that every agent watches. The traceback is in its own node's output."""
    return replace(cause, detail="")


def departure_cause(departure: Departure) -> Cause:
    summary = line(f"node {departure.node} leaves: {departure.reason}")
    return Cause(kind=departure.kind, summary=summary, member=departure.member, node=departure.node)


def request_cause(request: Request) -> Cause:
    summary = {
        "grow": "more nodes have arrived",
        "restart": "a restart was requested",
        "drain": f"node {request.node} is being drained on request",
        "stop": "a stop was requested",
    }[request.kind]
    return Cause(kind=request.kind, summary=summary, node=request.node)


def lost_cause(seats: Sequence[Seat]) -> Cause:
    places = some_of(
        f"{seat.node} ({rank_ranges(range(seat.first_rank, seat.first_rank + seat.nproc))})" for seat in seats
    )
    summary = f"node {places} was lost" if len(seats) == 1 else f"nodes {places} were lost"
    return Cause(kind="node_lost", summary=line(summary), member=seats[0].member, node=seats[0].node)


def first_cause(opening: Cause, members: Sequence[Member], lost: Sequence[Seat]) -> Cause:
    """The cause that the others followed from. `opening` won the race to stop the world, which needs no clocks."""
    failures = sorted((member.failure for member in members if member.failure), key=lambda failure: failure.at)
    primary = [failure for failure in failures if not failure.secondary]
    departures = [member.departure for member in members if member.departure]
    same = [failure for failure in failures if (failure.member, failure.rank) == (opening.member, opening.rank)]
    cause = same[0] if same else opening  # the member's copy has the traceback
    explains = cause.secondary or cause.kind == "timeout"
    # A signal or a broken GPU kills ranks before its agent has said so.
    if own := [departure for departure in departures if explains or departure.member == cause.member]:
        evidence = f"{cause.summary}\n{cause.detail}" if same and own[0].kind == "node_unfit" else ""
        cause = replace(departure_cause(own[0]), detail=detail(evidence.strip()))
    elif cause.secondary and primary:
        cause = primary[0]
    elif explains and lost:
        cause = lost_cause(lost)
    followers = sum(failure.followers + failure.secondary for failure in failures) - cause.secondary
    return replace(cause, followers=max(followers, 0), at=cause.at or opening.at)
