"""Questions to scontrol. It may be missing or slow, so every answer is optional."""

from __future__ import annotations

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


def _show(*what: str) -> str:
    command = ["scontrol", "--oneliner", "show", *what]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout.decode(errors="replace")
