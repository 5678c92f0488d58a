"""What members and the TCPStore's host tell each other. Data only, as JSON lines."""

from __future__ import annotations

import msgspec

from ftrun.decoding import MALFORMED

HOST_BOX = "host"
FORMAT = b"1"  # the start of the host's label


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class _FromMember(_Message, frozen=True):
    box: str  # where the replies go; new with each connection


class Hello(_FromMember, frozen=True):
    job_id: str
    member_id: str
    ttl_s: float
    returning: bool


class Beat(_FromMember, frozen=True):
    pass


class Publish(_FromMember, frozen=True):
    member: bytes


class Goodbye(_FromMember, frozen=True):
    pass


class ReplacePlan(_FromMember, frozen=True):
    call: int
    version: int
    plan: bytes
    roster: str
    seats: dict[str, bytes] | None
    expire_s: float | None


class ReadSeats(_FromMember, frozen=True):
    call: int
    roster: str
    only_own: bool


class CurrentPlan(_Message, frozen=True):
    """Also the answer that accepts a Hello."""

    version: int
    plan: bytes | None


class TurnedAway(_Message, frozen=True):
    job_id: str  # the host's
    ending: bool  # the port will soon be free for another job


class Alive(_Message, frozen=True):
    pass


class Expired(_Message, frozen=True):
    pass


class Answer(_Message, frozen=True):
    call: int
    written: bool = False
    seats: dict[str, bytes] = {}


ToHost = Hello | Beat | Publish | Goodbye | ReplacePlan | ReadSeats
ToMember = CurrentPlan | TurnedAway | Alive | Expired | Answer

encode = msgspec.json.encode
_to_host: msgspec.json.Decoder[ToHost] = msgspec.json.Decoder(ToHost)
_to_member: msgspec.json.Decoder[ToMember] = msgspec.json.Decoder(ToMember)


def decode_to_host(line: bytes) -> ToHost | None:
    """None for a line that is none of ours: anybody can write to a TCPStore."""
    try:
        return _to_host.decode(line)
    except MALFORMED:
        return None


def decode_to_member(line: bytes) -> ToMember | None:
    try:
        return _to_member.decode(line)
    except MALFORMED:
        return None
