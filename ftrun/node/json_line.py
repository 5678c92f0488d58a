"""Typed messages over a blocking socket, one line of JSON each."""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from typing import TypeVar

import msgspec

from ftrun.decoding import MALFORMED

T = TypeVar("T")
_MAX_MESSAGE_BYTES = 4 << 20


class JsonConnection:
    """A connection to another process. If a message is late or not what was expected, `receive` closes it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._pending = connection, bytearray()

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.connection.settimeout(5)
            self.connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self, kind: type[T], deadline: float) -> T | None:
        with suppress(OSError, *MALFORMED):
            while b"\n" not in self._pending and len(self._pending) < _MAX_MESSAGE_BYTES:
                self.connection.settimeout(max(0.001, deadline - time.monotonic()))
                if not (chunk := self.connection.recv(1 << 16)):
                    break
                self._pending += chunk
            row, _, self._pending = self._pending.partition(b"\n")
            return msgspec.json.decode(row, type=kind)
        self.connection.close()
        return None
