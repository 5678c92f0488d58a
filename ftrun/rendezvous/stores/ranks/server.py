"""One generation's store. Each query is a byte and its arguments; a string has its length in front."""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress

from ftrun.rendezvous.stores.ranks.queries import MAGIC, Query
from ftrun.rendezvous.stores.ranks.table import Table, Waiter
from ftrun.rendezvous.stores.tcp.sockets import BACKLOG

_MAX_STRING_BYTES, _MAX_KEYS = 8 << 20, 128 << 10  # torch's own limits
_GREETING = struct.pack("=BI", Query.VALIDATE, MAGIC)
_GREETING_TIMEOUT_S = 30.0
_AGENTS_KEY = b"/ftrun/agent"  # by which the hook knows this store from rank 0's
_NUMBER = struct.Struct("=q")
_YES, _NO = b"\0", b"\1"  # to CHECK
_WAIT_OVER, _WAIT_CANCELLED = b"\0", b"\1"


class RankStore:
    def __init__(self) -> None:
        self._table = Table()
        self._table.set(_AGENTS_KEY, b"")
        self._listener: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def start(self, listener: socket.socket) -> None:
        self._listener = await asyncio.start_server(self._accept, sock=listener, backlog=BACKLOG)

    def close(self) -> None:
        """The port is free at once."""
        self._is_closed = True
        if self._listener:
            self._listener.close()
        for writer in self._writers:
            writer.transport.abort()
        for task in self._tasks:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self.serve(reader, writer, b""))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, already_read: bytes) -> None:
        """Until the client leaves, or sends what torch's own server would not take either."""
        client = _Client(self._table, reader, writer)
        self._writers.add(writer)
        overdue = asyncio.get_running_loop().call_later(_GREETING_TIMEOUT_S, writer.transport.abort)
        try:
            with suppress(OSError, EOFError, ValueError, struct.error):
                # asyncio leaves this off for a listener that it did not make, and small answers would then wait.
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                greeting = already_read + await reader.readexactly(len(_GREETING) - len(already_read))
                overdue.cancel()
                while greeting == _GREETING and not self._is_closed:
                    if answer := await client.next_answer():
                        writer.write(answer)
                        await writer.drain()
        finally:
            overdue.cancel()
            self._table.cancel_wait(client.waiter)
            self._writers.discard(writer)
            writer.transport.abort()


class _Client:
    def __init__(self, table: Table, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._table, self._reader = table, reader
        self.waiter = Waiter(lambda: None if writer.is_closing() else writer.write(_WAIT_OVER))

    async def next_answer(self) -> bytes:
        """Empty if the query has none, or none yet. All arguments are read first, so that each query is atomic."""
        table = self._table
        match Query((await self._reader.readexactly(1))[0]):
            case Query.PING:
                return await self._reader.readexactly(4)
            case Query.SET:
                table.set(await self._string(), await self._string())
            case Query.MULTI_SET:
                pairs = [(await self._string(), await self._string()) for _ in range(await self._size(_MAX_KEYS))]
                for key, value in pairs:
                    table.set(key, value)
            case Query.APPEND:
                key, value = await self._string(), await self._string()
                table.set(key, table.values.get(key, b"") + value)
            case Query.COMPARE_SET:
                return _sized(table.compare_set(await self._string(), await self._string(), await self._string()))
            case Query.ADD:
                return _NUMBER.pack(table.add(await self._string(), await self._number()))
            case Query.DELETE_KEY:
                return _NUMBER.pack(table.values.pop(await self._string(), None) is not None)
            case Query.GET:
                return _sized(table.values.get(await self._string(), b""))
            case Query.MULTI_GET:
                return b"".join([_sized(table.values.get(key, b"")) for key in await self._keys()])
            case Query.CHECK:
                return _YES if all(map(table.has, await self._keys())) else _NO
            case Query.GETNUMKEYS:
                return _NUMBER.pack(len(table.values))
            case Query.LIST_KEYS:
                return _NUMBER.pack(len(table.values)) + b"".join(map(_sized, table.values))
            case Query.WAIT:
                table.wait(self.waiter, await self._keys())
            case Query.BARRIER:
                table.barrier(self.waiter, await self._string(), await self._number())
            case Query.CANCEL_WAIT:
                table.cancel_wait(self.waiter)
                return _WAIT_CANCELLED
            case Query.QUEUE_PUSH:
                table.push(await self._string(), await self._string())
            case Query.QUEUE_POP:
                queue = table.queues.get(await self._string())
                return _NUMBER.pack(len(queue)) + _sized(queue.popleft()) if queue else _NUMBER.pack(0)
            case Query.QUEUE_LEN:
                return _NUMBER.pack(len(table.queues.get(await self._string(), ())))
            case Query.VALIDATE:
                raise ValueError("a second greeting")
        return b""

    async def _number(self) -> int:
        return int(_NUMBER.unpack(await self._reader.readexactly(_NUMBER.size))[0])

    async def _size(self, most: int) -> int:
        if not 0 <= (size := await self._number()) <= most:
            raise ValueError(f"a size of {size}")
        return size

    async def _string(self) -> bytes:
        return await self._reader.readexactly(await self._size(_MAX_STRING_BYTES))

    async def _keys(self) -> list[bytes]:
        return [await self._string() for _ in range(await self._size(_MAX_KEYS))]


def _sized(value: bytes) -> bytes:
    return _NUMBER.pack(len(value)) + value
