"""The socket at which ranks ask for their slots. Only this user's processes of this generation get an answer.

The hook's socket cannot serve here: only the rank inherits it, and the Checkpointer must also work under --no-hook and
in a rank's child. The hook in turn cannot use this socket, which a rank cannot reach if it runs as another user or in
another network namespace.
"""

from __future__ import annotations

import asyncio
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.snapshots.slot import Hello, Slot, Welcome

_HELLO_TIMEOUT_S = 60.0


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


async def serve(
    listener: socket.socket,
    generation: int,
    ranks: range,
    answer: Callable[[Hello], Awaitable[tuple[Welcome, list[Slot]]]],
) -> None:
    """Answer each rank's Hello with a Welcome, and with the file descriptors of its slots."""
    loop = asyncio.get_running_loop()
    with listener:
        while True:
            link, _ = await loop.sock_accept(listener)
            with link, suppress(OSError, asyncio.TimeoutError, *MALFORMED):
                _, uid, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid != os.geteuid():
                    continue
                data = await asyncio.wait_for(loop.sock_recv(link, 16384), _HELLO_TIMEOUT_S)
                hello = msgspec.json.decode(data, type=Hello)
                if hello.generation == generation and hello.rank in ranks:
                    welcome, slots = await answer(hello)
                    socket.send_fds(link, [msgspec.json.encode(welcome)], [slot.fd for slot in slots])
