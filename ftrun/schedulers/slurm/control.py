"""Questions to scontrol. It may be missing or slow, so every answer is optional."""

from __future__ import annotations

import math
import re
import socket
import subprocess
from collections.abc import Sequence

_TIMEOUT_S = 10


def addresses_of(nodes: Sequence[str]) -> list[str]:
    """Where Slurm itself reaches them: a node's name need not be a host name."""
    known = dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", _show("node", ",".join(nodes))))
    return [known.get(node, node) for node in nodes]


def address_of(node: str) -> str:
    """For what every node asks, so Slurm's controller is spared when the name will do."""
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        return addresses_of([node])[0]
    return node


def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (\S+)", _show("config"), re.MULTILINE))


def time_left_s(job: str) -> float | None:
    """By Slurm's own clock."""
    shown = _show("job", job)
    # The first task of an array shares its id with all the others.
    own = next((row for row in shown.splitlines() if row.startswith(f"JobId={job} ")), "")
    found = [re.search(rf" {name}=(?:(\d+)-)?(\d+):(\d+):(\d+)", own) for name in ("TimeLimit", "RunTime")]
    if not (found[0] and found[1]):
        return math.inf if " TimeLimit=UNLIMITED" in own else None
    return _seconds(found[0]) - _seconds(found[1])


def _seconds(duration: re.Match[str]) -> int:
    return sum(int(part) * unit_s for part, unit_s in zip(duration.groups("0"), (86400, 3600, 60, 1), strict=True))


def _show(*what: str) -> str:
    command = ["scontrol", "--oneliner", "show", *what]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout.decode(errors="replace")
