"""Wording the causes that no rank reports."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import Cause, Departure, EndRequest, Seat, line
from ftrun.words import rank_ranges, some_of


def brief(cause: Cause) -> Cause:
    """Return the cause without its traceback, to keep the plan small. The traceback is in its own node's output."""
    return replace(cause, detail="", exception="")


def departure_cause(departure: Departure) -> Cause:
    summary = line(f"node {departure.node} leaves: {departure.reason}")
    return Cause(kind=departure.kind, summary=summary, member=departure.member, node=departure.node)


def request_cause(request: EndRequest) -> Cause:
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
