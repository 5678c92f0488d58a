"""Who this agent is, and how its peers reach it."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import suppress


def member_id() -> str:
    """Names one process on one boot of one machine, so that a later agent there can tell whether it still lives."""
    return f"{_machine()}-{os.getpid()}-{_start_ticks(os.getpid())}"


def known_dead(member: str) -> bool:
    machine, _, rest = member.partition("-")
    pid, _, started = rest.partition("-")
    return machine == _machine() and pid.isascii() and pid.isdigit() and _start_ticks(pid) != started


def _machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            facts = f"{boot.read()} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {socket.gethostname()}"
    except OSError:
        facts = os.urandom(16).hex()
    return hashlib.blake2s(facts.encode(), digest_size=6).hexdigest()


def _start_ticks(pid: int | str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
        return "" if fields[0] == b"Z" else fields[19].decode()
    return ""


class PortReservation:
    """Keeps a port from being handed to anybody else until rank 0 needs it."""

    def __init__(self, address: str, port: int = 0) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            if port:  # a given port may still have the last generation's connections lingering on it
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(("", port))
        except OSError:
            self._socket.close()
            raise
        self.port: int = self._socket.getsockname()[1]

    def release(self) -> None:
        self._socket.close()
