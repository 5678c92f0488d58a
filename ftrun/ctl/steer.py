"""`ftctl restart`, `drain` and `stop`: checking a request, and sending it to the job."""

from __future__ import annotations

import os
from typing import Literal

from ftrun.ctl.job import Job
from ftrun.ctl.summary import JobSummary
from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.records import EndRequest
from ftrun.words import plural, some_of


def steer(job: Job, kind: Literal["restart", "drain", "stop"], node: str, after_checkpoint: bool) -> dict[str, object]:
    summary = job.summary()
    if summary.phase not in ("gathering", "running", "stopping"):
        raise UsageError(
            f"job {summary.run_id} is not running (its phase is {summary.phase}), so there is nothing to {kind}"
        )
    if after_checkpoint and not summary.watches_checkpoints:
        raise UsageError(
            "the job has no --checkpoint-dir and has not saved yet, so it may wait for ever; drop --after-checkpoint"
        )
    pending = summary.pending_request, summary.pending_node or ""
    # A stop may replace any request, and any request may replace a grow or repeat itself.
    if kind != "stop" and summary.pending_request not in (None, "grow") and pending != (kind, node):
        raise UsageError(
            f"`{' '.join(filter(None, pending))}` is still pending, and a job holds one request at a time; "
            "wait for it, or repeat it without --after-checkpoint"
        )
    if kind == "drain":
        _check_drain(summary, node)
    job.send(EndRequest(kind=kind, node=node, after_checkpoint=after_checkpoint, id=os.urandom(8).hex()), summary)
    return {
        "format": 1,
        "run_id": summary.run_id,
        "request": kind,
        "node": node or None,
        "after_checkpoint": after_checkpoint,
    }


def _check_drain(summary: JobSummary, name: str) -> None:
    present = [node for node in summary.nodes if node.state in ("active", "spare")]
    drained = sum(name in (node.name, node.member) for node in present)
    if not drained:
        raise UsageError(f"{name!r} is not among the job's nodes: {some_of(node.name for node in present)}")
    if len(present) - drained < summary.min_nodes and not summary.gaps:
        raise UsageError(
            f"without {name} the job would have {plural(len(present) - drained, 'node')}, and it needs "
            f"{summary.min_nodes}; start a spare first, or use `ftctl stop`"
        )
