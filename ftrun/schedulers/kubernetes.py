"""The scheduler interface in a pod. A pod that goes away is started again under its name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ftrun.node.processes import tree
from ftrun.outcome import Outcome
from ftrun.schedulers.interface import GivenOptions, RunAgent, Scheduler
from ftrun.settings import Rendezvous, Settings
from ftrun.text import printable, say

TERMINATION_LOG = "/dev/termination-log"
_MAX_MESSAGE_BYTES = 4000  # the kubelet keeps the last 4,096


def is_in_pod(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("KUBERNETES_SERVICE_HOST"))


class Kubernetes(Scheduler):
    @staticmethod
    def is_present(environ: Mapping[str, str]) -> bool:
        """Whether Kubernetes started this command. It will not restart one typed into `kubectl exec` or a notebook."""
        if not is_in_pod(environ):
            return False
        has_own_session = os.getsid(0) > 1  # with `tty: true`, the container's first process has a terminal too
        return not (has_own_session and tree.has_terminal(os.getpid()))

    def amend(self, rendezvous: Rendezvous, given: GivenOptions, notices: list[str]) -> Rendezvous:
        return replace(rendezvous, nodes_return=rendezvous.store != "memory")

    def run(self, settings: Settings, run_agent: RunAgent) -> Outcome:
        """Run the agent, and run a new one if the pod that hosts the store goes away. That pod will come back."""
        outcome = run_agent(settings)
        while outcome.lost_peer and not outcome.was_signalled and settings.rendezvous.nodes_return:
            say(f"waiting up to {settings.rendezvous.join_timeout_s:g} s for that pod to return")
            again = replace(settings.rendezvous, connect_timeout_s=settings.rendezvous.join_timeout_s)
            outcome = run_agent(replace(settings, rendezvous=again, notices=(), rehearse=False))
        return outcome

    def report(self, outcome: Outcome) -> None:
        """Write the reason for a failure to the pod's termination log."""
        if not outcome.exit_code:
            return
        message = f"ftrun: {printable(outcome.reason)}\n".encode()
        if len(message) > _MAX_MESSAGE_BYTES:  # the cause comes first, and a traceback says most at its end
            ends = message[: _MAX_MESSAGE_BYTES // 2], message[-_MAX_MESSAGE_BYTES // 2 :]
            message = b"\n[...]\n".join(ends).decode(errors="ignore").encode()
        with suppress(OSError), open(os.open(TERMINATION_LOG, os.O_WRONLY | os.O_APPEND), "wb") as log:
            log.write(message)
