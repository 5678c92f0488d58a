"""restart, drain and stop."""

from __future__ import annotations

import os
from typing import Literal

from ftrun.ctl.job import Job
from ftrun.ctl.story import Story
from ftrun.errors import UsageError
from ftrun.rendezvous.records import Request
from ftrun.words import plural, some_of


def steer(job: Job, kind: Literal["restart", "drain", "stop"], node: str, after_checkpoint: bool) -> dict[str, object]:
    story = job.story()
    if story.phase not in ("gathering", "running", "stopping"):
        raise UsageError(
            f"job {story.run_id} is not running (its phase is {story.phase}), so there is nothing to {kind}"
        )
    if after_checkpoint and not story.watches_checkpoints:
        raise UsageError(
            "the job has no --checkpoint-dir and has not saved yet, so it may wait for ever; drop --after-checkpoint"
        )
    pending = story.pending_request, story.pending_node or ""
    if kind != "stop" and story.pending_request not in (None, "grow") and pending != (kind, node):
        raise UsageError(
            f"`{' '.join(filter(None, pending))}` is still pending, and a job holds one request at a time; "
            "wait for it, or repeat it without --after-checkpoint"
        )
    if kind == "drain":
        _check_drain(story, node)
    job.send(Request(kind=kind, node=node, after_checkpoint=after_checkpoint, id=os.urandom(8).hex()), story)
    return {
        "format": 1,
        "run_id": story.run_id,
        "request": kind,
        "node": node or None,
        "after_checkpoint": after_checkpoint,
    }


def _check_drain(story: Story, name: str) -> None:
    present = [each for each in story.nodes if each.state in ("active", "spare")]
    drained = sum(name in (each.name, each.member) for each in present)
    if not drained:
        raise UsageError(f"{name!r} is not among the job's nodes: {some_of(each.name for each in present)}")
    if len(present) - drained < story.min_nodes and not story.gaps:
        raise UsageError(
            f"without {name} the job would have {plural(len(present) - drained, 'node')}, and it needs "
            f"{story.min_nodes}; start a spare first, or use `ftctl stop`"
        )
