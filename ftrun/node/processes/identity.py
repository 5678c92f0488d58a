"""Who this agent is."""

from __future__ import annotations

import hashlib
import os
import pwd
import socket

from ftrun.node.processes import tree


def member_id() -> str:
    """Names one process on one boot of one machine, so that a later agent there can tell whether it still lives."""
    return f"{_machine()}-{os.getpid()}-{tree.start_ticks(os.getpid())}"


def user_name() -> str:
    """One person's number often differs between machines, so it stands in only where there is no name."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name[:200]
    except KeyError:
        return f"user {os.getuid()}"


def is_local(member: str) -> bool:
    return member.startswith(f"{_machine()}-")


def known_dead(member: str) -> bool:
    pid, _, started = member.partition("-")[2].partition("-")
    return is_local(member) and pid.isdecimal() and len(pid) < 10 and str(tree.start_ticks(int(pid))) != started


def _machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            facts = f"{boot.read()} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {socket.gethostname()}"
    except OSError:
        facts = ""
    facts = facts if facts and tree.PROC_IS_OURS else os.urandom(16).hex()
    return hashlib.blake2s(facts.encode(), digest_size=6).hexdigest()
