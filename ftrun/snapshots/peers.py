"""The channel over which one agent copies its snapshots to the next.

Each agent has a key pair, and its seat names the public keys of its two neighbours. Both ends derive a session key
from those, the generation and two random numbers, and prove that they have it before anything else is read.

    sender      random number                  proof     length | header | slot | MAC ...
    receiver                   random number, proof                                       one byte ...
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from ftrun.decoding import MALFORMED
from ftrun.rendezvous.protocol.records import Peer
from ftrun.snapshots.slot import HEADER_BYTES, Header, Slot
from ftrun.snapshots.staging import write_at

PATIENCE_S = 10.0  # for each read or write
_CHUNK_BYTES = 1 << 20
_DIGEST_BYTES = 32
_YES, _NO = b"\1", b"\0"
T = TypeVar("T")


class NoRoom(OSError):
    """The peer has refused a copy, as it has too little free memory."""


class Identity:
    """This agent's key pair. The public `key` goes to its neighbours through the store."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.key = self._private.public_key().public_bytes_raw().hex()

    def secret_with(self, peer: Peer, purpose: bytes) -> bytes:
        try:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer.key)))
        except ValueError:
            raise PermissionError("its key is not one") from None
        return hmac.digest(shared, purpose, "sha256")


class CopyConnection:
    """One authenticated connection. The sender calls `greet` and `send`, and the receiver `admit` and `receive`.

    Any method may raise OSError, after which the connection is of no use.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._key, self._count = b"", 0
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def greet(self, peer: Peer, secret: bytes) -> None:
        await self._in_time(self._loop.sock_connect(self._socket, (peer.address, peer.port)))
        ours = os.urandom(_DIGEST_BYTES)
        await self._write(ours)
        self._key = hmac.digest(secret, ours + await self._read(_DIGEST_BYTES), "sha256")
        await self._expect(hmac.digest(self._key, b"receiver", "sha256"))
        await self._write(hmac.digest(self._key, b"sender", "sha256"))

    async def admit(self, secret: bytes) -> None:
        ours = os.urandom(_DIGEST_BYTES)
        self._key = hmac.digest(secret, await self._read(_DIGEST_BYTES) + ours, "sha256")
        await self._write(ours + hmac.digest(self._key, b"receiver", "sha256"))
        await self._expect(hmac.digest(self._key, b"sender", "sha256"))

    async def send(self, slot: Slot, header: Header) -> None:
        mac, encoded = self._next_mac(), msgspec.json.encode(header)
        mac.update(encoded)
        await self._write(len(encoded).to_bytes(2, "big") + encoded + mac.digest())
        if await self._read(1) != _YES:
            raise NoRoom("it has too little free memory")
        for offset in range(0, header.size_bytes, _CHUNK_BYTES):
            count = min(_CHUNK_BYTES, header.size_bytes - offset)
            chunk = os.pread(slot.fd, count, HEADER_BYTES + offset).ljust(count, b"\0")
            mac.update(chunk)
            await self._write(chunk)
        await self._write(mac.digest() + (_YES if slot.still_holds(header) else _NO))
        await self._read(1)

    async def receive(self, slot_for: Callable[[Header], Slot | None]) -> None:
        """Receive one slot into the place that `slot_for` gives. It is sealed only if it has arrived whole."""
        length = int.from_bytes(await self._read(2), "big")
        mac, encoded = self._next_mac(), await self._read(length)
        mac.update(encoded)
        await self._expect(mac.digest())
        try:
            header = msgspec.json.decode(encoded, type=Header)
        except MALFORMED as error:
            raise OSError(f"a malformed header ({error})") from None
        slot = slot_for(header)
        await self._write(_YES if slot else _NO)
        if slot is None:
            return
        slot.forget()
        os.ftruncate(slot.fd, HEADER_BYTES + header.size_bytes)
        for offset in range(0, header.size_bytes, _CHUNK_BYTES):
            chunk = await self._read(min(_CHUNK_BYTES, header.size_bytes - offset))
            mac.update(chunk)
            write_at(slot.fd, memoryview(chunk), HEADER_BYTES + offset)
        await self._expect(mac.digest())
        if await self._read(1) == _YES:
            slot.seal(header)
        await self._write(_YES)

    def _next_mac(self) -> hmac.HMAC:
        self._count += 1
        return hmac.new(self._key, self._count.to_bytes(8, "big"), "sha256")

    async def _expect(self, digest: bytes) -> None:
        if not hmac.compare_digest(await self._read(_DIGEST_BYTES), digest):
            raise PermissionError("it is not this job's agent, or the data was damaged")

    async def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        left = memoryview(data)
        while left:
            if not (got := await self._in_time(self._loop.sock_recv_into(self._socket, left))):
                raise ConnectionResetError("it has hung up")
            left = left[got:]
        return data

    async def _write(self, data: bytes) -> None:
        await self._in_time(self._loop.sock_sendall(self._socket, data))

    @staticmethod
    async def _in_time(work: Awaitable[T]) -> T:
        """Await `work`, or raise TimeoutError.

        It runs as a task, which gives the agent's loop a turn between chunks.
        """
        task = asyncio.ensure_future(work)
        try:
            if not (await asyncio.wait([task], timeout=PATIENCE_S))[0]:
                raise TimeoutError(f"no answer in {PATIENCE_S:g} s")
            return task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])  # the socket must outlast the loop's interest in it
