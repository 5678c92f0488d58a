"""Warnings before a launch, of problems that would otherwise show only as an obscure error in a rank."""

from __future__ import annotations

import ipaddress
import shutil
import socket
from contextlib import suppress
from functools import partial

from ftrun.agent.reporting.reporter import Reporter
from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.words import mebibytes

_LOOKUP_S = 1.0
_SHM_NOTABLE_SHARE = 0.1


class LaunchChecks:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._resolver = OffLoop("the name server")
        self._looked_up: set[str] = set()
        self._shm_used_bytes: list[int] = []  # at each launch, for as long as it has not shrunk
        self._has_told_shm = False

    async def master_addr(self, address: str) -> None:
        """Warn if MASTER_ADDR is a name that this node cannot resolve."""
        if address in self._looked_up or _is_numeric(address):
            return
        self._looked_up.add(address)
        try:
            await self._resolver.call(partial(socket.getaddrinfo, address, None), _LOOKUP_S)
        except NoAnswer:
            self._reporter.say(f"the name server is slow to resolve MASTER_ADDR={address}; the ranks may wait for it")
        except (OSError, UnicodeError):
            advice = "give the first node a --local-addr that all can reach"
            self._reporter.say(f"WARNING: MASTER_ADDR={address} does not resolve on this node; {advice}")

    def shared_memory(self) -> None:
        """Warn if /dev/shm fills up from one launch to the next.

        Killed ranks leave their segments behind. A segment may be anybody's, so ftrun removes none.
        """
        with suppress(OSError):
            total, used, _ = shutil.disk_usage("/dev/shm")
            has_grown = self._shm_used_bytes and used >= self._shm_used_bytes[-1]
            history = self._shm_used_bytes = [*self._shm_used_bytes[:2], used] if has_grown else [used]
            is_steady_growth = len(history) > 2 and used > history[1] >= history[0]
            if is_steady_growth and used - history[0] > _SHM_NOTABLE_SHARE * total and not self._has_told_shm:
                self._has_told_shm = True
                growth = f"from {mebibytes(history[0])} to {mebibytes(used)} of {mebibytes(total)}"
                self._reporter.say(
                    f"WARNING: /dev/shm fills up over restarts, {growth}; remove what ended ranks left there"
                )


def _is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
