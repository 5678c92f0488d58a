"""The rank's end of the private socket to its agent. The agent's end is `ftrun.node.processes.channel`."""

from __future__ import annotations

import array
import json
import os
import select
import socket
import struct
import time
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from .messages import Answer, Changing, Message, Repeating

_ANSWER_S, _DEAF_S = 30.0, 300.0


class AgentSocket:
    """Carries JSON messages to the agent: `send` may drop one, `tell` waits for room, and `ask` waits for an answer.

    An agent that does not respond in time is left alone for some minutes, so that it cannot hold the training up.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._pid = os.getpid()
        self._inode = os.fstat(fd).st_ino
        self._deaf_until = 0.0
        self._readable = select.poll()
        self._readable.register(fd, select.POLLIN)
        os.set_inheritable(fd, False)
        os.set_blocking(fd, False)

    @classmethod
    def open(cls, fd: int, agent_pid: int) -> AgentSocket | None:
        """None unless `fd` really leads to the agent: a wrapper may have closed it, and used the number again."""
        try:
            link = socket.socket(fileno=fd)
        except OSError:
            return None
        try:
            peer_pid = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        finally:
            link.detach()
        return cls(fd) if peer_pid == agent_pid else None

    @property
    def is_ours(self) -> bool:
        """Whether this process is the rank itself, and not a worker that it has forked."""
        return os.getpid() == self._pid and self.is_open

    @property
    def is_open(self) -> bool:
        """Whether the descriptor is still our socket. A script may close descriptors that it does not own."""
        try:
            return os.fstat(self.fd).st_ino == self._inode
        except OSError:
            return False

    def send(self, message: Message) -> None:
        if self.is_ours:
            try:
                os.write(self.fd, json.dumps(message, ensure_ascii=False).encode(errors="replace"))
            except OSError:
                return  # the agent is not reading, and the rank must not wait for it

    def tell(self, message: Message) -> None:
        """For what must not be lost, from forked workers too. It waits while the agent is behind."""
        writable = select.poll()
        writable.register(self.fd, select.POLLOUT)
        while self.is_open and time.monotonic() >= self._deaf_until:
            try:
                os.write(self.fd, json.dumps(message).encode())
            except BlockingIOError:
                if writable.poll(_ANSWER_S * 1000):
                    continue
                self._deaf_until = time.monotonic() + _DEAF_S
            except OSError:
                pass
            return

    def ask(self, request: Changing | Repeating) -> Answer:
        """The answer comes through a pipe of its own, so that threads, forks and signal handlers may all ask."""
        if not self.is_open or time.monotonic() < self._deaf_until:
            return {}
        ours, theirs = os.pipe()
        try:
            with socket.socket(fileno=os.dup(self.fd)) as link:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [theirs]))]
                try:
                    link.sendmsg([json.dumps(request).encode()], rights, socket.MSG_NOSIGNAL)
                finally:
                    os.close(theirs)
            answered = select.poll()
            answered.register(ours, select.POLLIN)
            if answered.poll(_ANSWER_S * 1000):
                return cast("Answer", json.loads(os.read(ours, 1 << 16) or b"{}"))
            self._deaf_until = time.monotonic() + _DEAF_S
            return {}
        finally:
            os.close(ours)

    def receive(self, timeout_s: float) -> dict[str, Any] | None:
        """The agent's next message, if one comes in time. Raises EOFError when none ever will."""
        if not self._readable.poll(timeout_s * 1000):
            return None
        try:
            data = os.read(self.fd, 1 << 20) if self.is_ours else b""
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            raise EOFError
        asked: dict[str, Any] = json.loads(data)
        return asked
