"""Telling processes that are at work from those that merely have not ended, from the outside."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from ftrun.node.processes import tree
from ftrun.node.processes.writers import bytes_written

PATIENCE_S = 3.0  # for the first sign of work
_PAUSE_S = 5.0  # after computing
_ANSWER_S = 15.0  # after sending or writing, as while an upload waits for the server's answer
_SAMPLE_S = 0.25
# Less than these is a thread that polls, or a line in a log.
_BUSY_CPUS, _BUSY_BYTES_PER_S = 0.3, 64 << 10

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_CONNECTED = 1 << 1 | 1 << 8  # the states ESTABLISHED and CLOSE_WAIT
_INODE_AT, _ATTRIBUTES_AT, _BYTES_ACKED_AT = 84, 88, 120  # in the kernel's message, and in its tcp_info


class WorkWatch:
    """Tells whether processes are still at work, during a teardown.

    Work is computing, writing in bulk, or sending anything at all, since a save may go to a bucket, and slowly.
    """

    def __init__(self) -> None:
        self._busy_until, self._sampled_at = time.monotonic() + PATIENCE_S, float("-inf")
        self._cpu_s: dict[int, float] = {}  # these two by pid
        self._written_bytes: dict[int, int] = {}
        self._sent_bytes: dict[int, int] | None = None  # by socket
        self.has_seen_work = False
        self.transferred_at = float("-inf")

    def note_transfer(self) -> None:
        self.transferred_at, self.has_seen_work = time.monotonic(), True
        self._busy_until = self.transferred_at + _ANSWER_S

    def is_working(self, pids: Collection[int], spinning: Collection[int] = ()) -> bool:
        """Whether any of these processes has worked lately. Call it again and again.

        CPU time does not count for those in `spinning`: they wait for a GPU or a peer, which keeps a processor busy
        too.
        """
        now = time.monotonic()
        if (span_s := now - self._sampled_at) >= _SAMPLE_S:
            cpu_s = {pid: tree.cpu_s(pid) for pid in pids if pid not in spinning}
            written, sent = {pid: bytes_written([pid]) for pid in pids}, sent_bytes(pids)
            computes = any(cpu_s[pid] - self._cpu_s.get(pid, cpu_s[pid]) > _BUSY_CPUS * span_s for pid in cpu_s)
            growths = (written[pid] - self._written_bytes.get(pid, written[pid]) for pid in written)
            writes = any(growth > _BUSY_BYTES_PER_S * span_s for growth in growths)
            before = sent if self._sent_bytes is None else self._sent_bytes
            if writes or any(count > before.get(inode, 0) for inode, count in sent.items()):
                self.note_transfer()
            elif computes:
                self._busy_until, self.has_seen_work = max(self._busy_until, now + _PAUSE_S), True
            self._cpu_s, self._written_bytes, self._sent_bytes, self._sampled_at = cpu_s, written, sent, now
        return bool(pids) and now < self._busy_until


def sent_bytes(pids: Iterable[int]) -> dict[int, int]:
    """How many bytes each TCP connection of these processes has sent, by the socket's inode."""
    inodes = {inode for pid in pids for inode in _sockets_of(pid)}
    return {inode: count for inode, count in _connections() if inode in inodes} if inodes else {}


def _sockets_of(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd") if tree.PROC_IS_OURS else ():
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:["):
                    yield int(target[8:-1])


def _connections() -> Iterator[tuple[int, int]]:
    """Yield each TCP connection's inode and bytes sent, asking the kernel as `ss` does. /proc has no such count."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            query = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _CONNECTED)
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + query)
            for message in _replies(kernel):
                for kind, attribute in _parts(message[_ATTRIBUTES_AT:], "=HH"):
                    if kind == _INET_DIAG_INFO:
                        acked = struct.unpack_from("=Q", attribute, 4 + _BYTES_ACKED_AT)[0]
                        yield struct.unpack_from("=I", message, _INODE_AT)[0], acked


def _replies(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        for kind, message in _parts(kernel.recv(1 << 16), "=IH"):
            if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                return
            yield message


def _parts(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Split netlink's messages, or a message's attributes. Each begins with its length and its kind."""
    while data:
        length, kind = struct.unpack_from(header, data)
        yield kind, data[:length]
        data = data[(length + 3) & ~3 :]
