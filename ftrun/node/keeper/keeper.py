"""The keeper as the agent sees it."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ftrun import memfd
from ftrun.node.processes.children import Children

_PROGRAM = str(Path(__file__).with_name("program.py"))
_WITHOUT_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}


class Keeper:
    """One keeper process. It serves one store at a time, and is used for as many generations as it lives."""

    def __init__(self, python: str, env: Mapping[str, str], children: Children) -> None:
        """Start the process. Raises OSError if that fails."""
        self._link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.setblocking(False)
        self._output = memfd.create("keeper")
        with theirs:
            self.child = children.spawn(
                [python, _PROGRAM],
                env={**env, **_WITHOUT_DEVICES},
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                helper=True,
            )

    async def is_ready(self) -> bool:
        """Wait until it has imported torch, or taken the last socket. False if it has died."""
        with suppress(OSError):
            return bool(await asyncio.get_running_loop().sock_recv(self._link, 1))
        return False

    async def serve(self, listener: socket.socket) -> bool:
        """Hand the keeper a listening socket.

        If this returns True, an empty store answers there in place of the last.
        """
        with suppress(OSError):
            socket.send_fds(self._link, [b"."], [listener.fileno()])
        return await self.is_ready()

    @property
    def last_words(self) -> str:
        output = os.pread(self._output, 1000, max(0, os.fstat(self._output).st_size - 1000))
        return output.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self.child.send(signal.SIGKILL)
        self._link.close()
        os.close(self._output)
