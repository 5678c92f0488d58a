"""Calls to scontrol. It may be missing or slow, so every answer is optional."""

from __future__ import annotations

import math
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence

_TIMEOUT_S = 10


def addresses_of(nodes: Sequence[str]) -> list[str]:
    """The addresses at which Slurm itself reaches these nodes. A node's name need not be a host name."""
    known = dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", _show("node", ",".join(nodes))))
    return [known.get(node, node) for node in nodes]


def address_of(node: str) -> str:
    """The address of one node. To spare Slurm's controller, it is asked only if the name does not resolve."""
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        return addresses_of([node])[0]
    return node


def node_names() -> set[str]:
    return set(re.findall(r"^NodeName=(\S+)", _show("node"), re.MULTILINE))


def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (\S+)", _show("config"), re.MULTILINE))


def job(job_id: str) -> dict[str, str]:
    """The job's fields, as scontrol shows them.

    If one appears twice the first counts, as the user's texts come late.
    """
    # The last task of an array has the array's own id, so Slurm shows all the tasks for it.
    own = next((row for row in _show("job", job_id).splitlines() if row.startswith(f"JobId={job_id} ")), "")
    # The job's name may hold anything. The ids come before it, and all other fields after it.
    ids, _, rest = own.partition(" JobName=")
    fields = re.findall(r"(?:^| )(\w+)=(\S*)", ids + rest[max(rest.find(" UserId="), 0) :])
    return dict(reversed(fields))


def time_left_s(job: Mapping[str, str]) -> float | None:
    """The time until the job's limit, by Slurm's own clock."""
    limit_s, run_s = seconds(job.get("TimeLimit", "")), seconds(job.get("RunTime", ""))
    return None if limit_s is None or run_s is None else limit_s - run_s


def seconds(duration: str) -> float | None:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", duration)):
        return math.inf if duration == "UNLIMITED" else None
    return sum(int(part) * unit_s for part, unit_s in zip(found.groups("0"), (86400, 3600, 60, 1), strict=True))


def requeue(job: Mapping[str, str], only_if_running: bool) -> str | None:
    """Ask Slurm to requeue the job. Returns the reason if it refuses."""
    # The id that an array's task shares with the others would requeue them all.
    name = f"{job['ArrayJobId']}_{job['ArrayTaskId']}" if "ArrayTaskId" in job else job["JobId"]
    try:
        answer = _scontrol("requeue", *(["Incomplete"] if only_if_running else []), name)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return answer.stderr.decode(errors="replace").strip() or "scontrol failed" if answer.returncode else None


def _show(*what: str) -> str:
    try:
        return _scontrol("--oneliner", "show", *what).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _scontrol(*words: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["scontrol", *words], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
