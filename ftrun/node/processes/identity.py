"""Who this agent is."""

from __future__ import annotations

import hashlib
import os
import pwd
import socket

from ftrun.node.processes import tree


def member_id() -> str:
    """This agent's id. It names one process on one boot of one machine, so another there can tell whether it lives."""
    return f"{_machine()}-{os.getpid()}-{tree.start_ticks(os.getpid())}"


def user_name() -> str:
    """The user's name. One person's uid often differs between machines, so that is used only where there is no name."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name[:200]
    except KeyError:
        return f"user {os.getuid()}"


def is_local(member: str) -> bool:
    return member.startswith(f"{_machine()}-")


def known_dead(member: str) -> bool:
    """Whether this member ran on this machine, and its process has ended."""
    pid, _, started = member.partition("-")[2].partition("-")
    return is_local(member) and pid.isdecimal() and len(pid) < 10 and str(tree.start_ticks(int(pid))) != started


def _machine() -> str:
    """A digest of this boot, pid namespace, user and host. It is random where pids cannot be checked."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            facts = f"{boot.read()} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {socket.gethostname()}"
    except OSError:
        facts = ""
    facts = facts if facts and tree.PROC_IS_OURS else os.urandom(16).hex()
    return hashlib.blake2s(facts.encode(), digest_size=6).hexdigest()
