"""A loopback relay in front of a server, to cut one client off from it."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from ftrun.rendezvous.stores.contract import Endpoint


class Relay:
    def __init__(self, target: Endpoint) -> None:
        self._target = target
        self._flowing = asyncio.Event()
        self._is_cut = False
        self._writers: set[asyncio.StreamWriter] = set()
        self._handlers: set[asyncio.Task[None]] = set()
        self.bytes_passed = 0

    async def __aenter__(self) -> Relay:
        self._flowing.set()
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.endpoint = Endpoint(*self._server.sockets[0].getsockname())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self._flowing.set()
        self.cut()
        await asyncio.gather(*self._handlers)

    def hold(self) -> None:
        """Connections stay open, and nothing passes."""
        self._flowing.clear()

    def cut(self) -> None:
        """Connections break, new ones too."""
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def release(self) -> None:
        self._is_cut = False
        self._flowing.set()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._handlers.add(asyncio.create_task(self._relay(reader, writer)))

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(self._target.host, self._target.port)
            self._writers |= {writer, far_writer}
            if self._is_cut:
                self.cut()
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                self.bytes_passed += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()
