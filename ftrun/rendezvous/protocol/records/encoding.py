"""Turning a record into the bytes that a store holds, and back."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.rendezvous.protocol.records.fields import Record

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 512 * 1024

R = TypeVar("R", bound=Record)


class BadRecord(Exception):
    """The bytes in the store are too many, malformed, or of another format."""


class _Envelope(msgspec.Struct):
    format: int
    record: msgspec.Raw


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
