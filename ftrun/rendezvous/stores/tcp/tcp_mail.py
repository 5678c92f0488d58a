"""Mailboxes on torch's TCPStore. This is the only file of the stores that touches torch.

A sender appends a line to the box and sets its bell. The owner waits for the bell, and empties the box with a
compare-and-set. So keys never pile up, and a sender that dies half-way holds nobody up.
Any call to torch can hang, so all of them run on daemon threads.
"""

from __future__ import annotations

import asyncio
import os
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from ftrun.errors import UsageError
from ftrun.rendezvous.stores.contract import Endpoint

HANDSHAKE_TIMEOUT_S = 60.0  # torch looks up each peer's name as it connects, and DNS can be slow
_LONG = timedelta(days=1)
_HOST_KEY = "ftrun/host"
_LOG_LEVEL_VARIABLE = "TORCH_CPP_LOG_LEVEL"
_importing = threading.Lock()

T = TypeVar("T")


def off_loop(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike the loop's executor, the thread does not keep the process alive when `work` hangs."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            setter(outcome)

    def run() -> None:
        try:
            _on_loop(loop, settle, future.set_result, work())
        except Exception as error:
            _on_loop(loop, settle, future.set_exception, error)

    threading.Thread(target=run, name="ftrun-tcp", daemon=True).start()
    return future


def _on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has ended
        loop.call_soon_threadsafe(callback, *args)


def load_torch() -> Any:
    """torch's TCPStore class. Blocks for seconds the first time."""
    with _importing:
        # torch logs a C++ backtrace for each lost connection, and reads this variable only while it is imported.
        # putenv leaves os.environ, which the ranks inherit, as it is.
        quieten = _LOG_LEVEL_VARIABLE not in os.environ
        if quieten:
            os.putenv(_LOG_LEVEL_VARIABLE, "FATAL")
        try:
            from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]
        except (ImportError, OSError) as error:
            raise UsageError(
                f"static and c10d need torch beside ftrun ({error}); install it, or use --rdzv-backend=etcd"
            ) from None
        finally:
            if quieten:
                os.unsetenv(_LOG_LEVEL_VARIABLE)
    return TCPStore


class Server:
    """A TCPStore on a socket that listens already. Making and stopping one both block."""

    def __init__(self, listener: socket.socket, own_address: Endpoint, label: bytes) -> None:
        self._store = load_torch()(
            own_address.host,
            own_address.port,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=HANDSHAKE_TIMEOUT_S),
            master_listen_fd=listener.detach(),
        )
        self._store.set(_HOST_KEY, label)

    def stop(self) -> None:
        self._store = None  # torch has no other way


class Connection:
    """Two clients, since one that waits can do nothing else. Making one blocks."""

    def __init__(self, address: Endpoint, timeout_s: float = HANDSHAKE_TIMEOUT_S) -> None:
        self._writer = self._client(address, timeout_s)
        # What the agent that serves this store wrote; None if it is somebody else's TCPStore.
        self.label: bytes | None = self._writer.get(_HOST_KEY) if self._writer.check([_HOST_KEY]) else None
        self._reader = self._client(address, timeout_s)
        self._outbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[asyncio.Future[None]] = []
        self._box = ""
        self._closing = False

    @staticmethod
    def _client(address: Endpoint, timeout_s: float) -> Any:
        timeout = timedelta(seconds=timeout_s)
        client = load_torch()(address.host, address.port, is_master=False, wait_for_workers=False, timeout=timeout)
        client.set_timeout(_LONG)
        return client

    def start(self, box: str, on_line: Callable[[bytes], None], on_break: Callable[[], None]) -> None:
        """The callbacks run on the loop, and never after close()."""
        loop = asyncio.get_running_loop()
        self._box = box

        def deliver(mail: bytes) -> None:
            for line in mail.splitlines():
                if not self._closing:
                    on_line(line)

        def ended(thread: asyncio.Future[None]) -> None:
            if thread.exception() and not self._closing:
                on_break()

        self._threads = [off_loop(self._write), off_loop(lambda: self._read(lambda m: _on_loop(loop, deliver, m)))]
        for thread in self._threads:
            thread.add_done_callback(ended)

    def send(self, box: str, line: bytes) -> None:
        def post() -> None:
            self._writer.append(f"ftrun/box/{box}", line + b"\n")
            self._writer.set(f"ftrun/bell/{box}", b"1")

        self._outbox.put(post)

    def discard(self, box: str) -> None:
        self._outbox.put(lambda: self._writer.delete_key(f"ftrun/box/{box}"))
        self._outbox.put(lambda: self._writer.delete_key(f"ftrun/bell/{box}"))

    def close(self) -> None:
        """What has been sent still goes out."""
        if not self._closing:
            self._closing = True
            self.send(self._box, b"")  # wakes our own reader
            self._outbox.put(None)

    async def wait_closed(self, timeout_s: float) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process, so wait for them."""
        if self._threads:
            await asyncio.wait(self._threads, timeout=timeout_s)

    def _write(self) -> None:
        while (job := self._outbox.get()) is not None:
            job()
        self._writer.check([_HOST_KEY])  # writes get no reply; this one shows that they have arrived
        self._writer = None

    def _read(self, deliver: Callable[[bytes], None]) -> None:
        box, bell = f"ftrun/box/{self._box}", f"ftrun/bell/{self._box}"
        while True:
            try:
                self._reader.wait([bell], _LONG)
            except RuntimeError:
                self._reader.check([bell])  # raises too, unless the wait merely timed out
                continue
            self._reader.delete_key(bell)
            if self._closing:
                break
            mail = b""
            # It answers with the box's content if that is not `mail`, and with `mail` itself if the box is gone.
            while (content := self._reader.compare_set(box, mail, b"")) not in (b"", mail):
                mail = content
            deliver(mail)
        self._reader.delete_key(box)
        self._reader = None
