"""What the agents and the host tell each other: a preamble each way, then msgpack behind its length."""

from __future__ import annotations

import asyncio
from typing import TypeVar

import msgspec

from ftrun.decoding import MALFORMED

PRODUCT = b"ftrun "
PREAMBLE = PRODUCT + b"2\n"  # the number is that of these messages' format
MAX_GREETING_BYTES = 1 << 16  # before a peer has shown that it belongs to the job
MAX_MESSAGE_BYTES = 32 << 20
_LENGTH_BYTES = 4

T = TypeVar("T")


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class AgentHello(_Message, tag="Hello", frozen=True):
    """An agent's first message. The host answers with HostWelcome or TurnedAway."""

    job_id: str | None  # None only asks whose port this is
    member_id: str
    ttl_s: float
    host_id: str | None  # of the host that has admitted this agent before


class HostWelcome(_Message, tag="Welcome", frozen=True):
    host_id: str  # tells this host from a later one on the same port
    version: int
    plan: bytes | None


class TurnedAway(_Message, frozen=True):
    job_id: str  # the host's
    ending: bool  # the port will soon be free for another job


class Beat(_Message, frozen=True):
    """An agent's sign of life, which renews its lease. The host sends it back."""


class Publish(_Message, frozen=True):
    member: bytes


class Goodbye(_Message, frozen=True):
    pass


class ReplacePlan(_Message, frozen=True):
    call: int
    version: int
    plan: bytes
    roster: str
    seats: dict[str, bytes] | None
    expire_s: float | None


class ReadSeats(_Message, frozen=True):
    call: int
    roster: str
    only_own: bool


class CallResult(_Message, tag="Answer", frozen=True):
    """The host's reply to the ReplacePlan or ReadSeats with the same number in `call`."""

    call: int
    written: bool = False
    seats: dict[str, bytes] = {}


class PlanChanged(_Message, frozen=True):
    version: int
    plan: bytes | None


class LeadChanged(_Message, frozen=True):
    members: dict[str, bytes] | None


class MemberChanged(_Message, frozen=True):
    member_id: str
    member: bytes | None


class Expired(_Message, frozen=True):
    """The host has dropped this agent, because its lease ran out."""


Request = Beat | Publish | Goodbye | ReplacePlan | ReadSeats
News = Beat | CallResult | PlanChanged | LeadChanged | MemberChanged | Expired

HELLO = msgspec.msgpack.Decoder(AgentHello)
GREETING: msgspec.msgpack.Decoder[HostWelcome | TurnedAway] = msgspec.msgpack.Decoder(HostWelcome | TurnedAway)
REQUEST: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
NEWS: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)


class Connection:
    """A stream of messages. Every failure, a malformed message included, is raised as an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    def send(self, message: _Message) -> None:
        if not self.writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self.writer.write(len(data).to_bytes(_LENGTH_BYTES, "big") + data)

    async def read(self, count: int) -> bytes:
        try:
            return await self.reader.readexactly(count)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None

    async def receive(self, decoder: msgspec.msgpack.Decoder[T], max_bytes: int = MAX_MESSAGE_BYTES) -> T:
        length = int.from_bytes(await self.read(_LENGTH_BYTES), "big")
        if length > max_bytes:
            raise OSError(f"a message of {length} bytes is too long")
        try:
            return decoder.decode(await self.read(length))
        except MALFORMED as error:
            raise OSError(f"a message is malformed: {error}") from None

    def close(self) -> None:
        """Close at once. What the kernel has taken still goes out, but a peer that does not read is not waited for."""
        self.writer.transport.abort()
