"""Telling what happens: in words on stderr, and as events in the journal."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ftrun.journal.writer import Journal
from ftrun.node.output.console import open_consoles
from ftrun.rendezvous.protocol.causes import request_cause
from ftrun.rendezvous.protocol.records import SCRIPT_FAULTS, Cause, Plan, line
from ftrun.rendezvous.protocol.resuming import ADVICE
from ftrun.text import printable, wants_colour
from ftrun.words import plural

LAST_LINES = 30  # of a traceback; the journal has the rest
_STORE_TROUBLE_AFTER_S = 2.0
T = TypeVar("T")


def _job_wide(method: Callable[[Reporter, Plan], T]) -> Callable[[Reporter, Plan], T]:
    """Where srun merges the nodes' output, only the leader prints what every agent hears."""

    def told_once(reporter: Reporter, plan: Plan) -> T:
        with reporter._muted_if(bool(reporter._shared_output) and not reporter.leads()):
            return method(reporter, plan)

    return told_once


class Reporter:
    def __init__(self, shared_output: str | None = None, journal_copy: Path | None = None) -> None:
        self.leads: Callable[[], bool] = lambda: True
        self._shared_output, self._muted = shared_output, False
        self._copy = Journal(journal_copy, self._print) if journal_copy else None
        self.stdout, self.stderr = open_consoles()
        self.folder: Path | None = None
        self.listeners: list[Callable[[str, dict[str, object]], None]] = []  # of every event
        self._journal: Journal | None = None
        self._colour = wants_colour(2)
        self._said_once: set[str] = set()
        self._plan: Plan | None = None
        self._told = ""  # the cause that was last given
        self._stopped_at: float | None = None
        self._waiting = ""
        self._store_trouble: tuple[float, bool] | None = None  # since when, and whether it has been told

    def begin(self, folder: Path | None, /, **agent: object) -> None:
        self.folder, self._journal = folder, Journal(folder, self._print)
        self.record("agent", **{name: _encodable(value) for name, value in agent.items()})

    def connected(self) -> None:
        if self.folder and self._shared_output != "other":
            self._print(f"logs are in {self.folder}{', and likewise for each node' if self._shared_output else ''}")

    def record(self, event: str, **fields: object) -> None:
        if self._journal:
            self._journal.write(event, **fields)
        if self._copy:
            self._copy.write(event, **fields)
        for listener in self.listeners:
            listener(event, fields)

    def say(self, text: str) -> None:
        self._print(text)
        self.record("message", text=printable(text))

    def say_of_all(self, text: str) -> None:
        """For what every node would say alike."""
        with self._muted_if(self._shared_output == "other"):
            self.say(text)

    @contextmanager
    def _muted_if(self, condition: bool) -> Iterator[None]:
        self._muted = condition
        try:
            yield
        finally:
            self._muted = False

    def say_once(self, text: str) -> None:
        if text not in self._said_once and len(self._said_once) < 100:
            self._said_once.add(text)
            self.say(text)

    def waiting(self, reason: str) -> None:
        if reason and reason != self._waiting:
            job_wide = self._shared_output and self._plan and reason == self._plan.waiting
            with self._muted_if(bool(job_wide) and not self.leads()):
                self.say(reason)
        self._waiting = reason

    def store_changed(self, problem: str | None) -> None:
        since, told = self._store_trouble or (time.monotonic(), False)
        if problem is None and told:
            self.say("the rendezvous answers again")
        elif problem and not told and time.monotonic() - since > _STORE_TROUBLE_AFTER_S:
            told = True
            self.say(f"{problem}; any ranks keep running, but cannot be restarted meanwhile")
        self._store_trouble = (since, told) if problem else None

    @_job_wide
    def plan_changed(self, plan: Plan) -> None:
        before, self._plan = self._plan, plan
        self.record("plan", plan=plan)
        if plan.over:
            return
        if before and plan.cause and (plan.phase, plan.cause) != (before.phase, before.cause):
            self._tell_cause(plan, plan.cause)
        for departure in plan.departures if before else ():
            if before and departure not in before.departures:
                self._tell(f"node {departure.node} leaves: {departure.reason}")
        if plan.request and plan.request.after_checkpoint and plan.request != (before and before.request):
            self._print(f"{request_cause(plan.request).summary}; acting on it after the next checkpoint")
        if plan.note and plan.note != (before.note if before else plan.note):
            self._print(plan.note.removeprefix(before.note + "\n" if before else ""))
        if plan.phase == "running" and (before is None or before.generation != plan.generation):
            self._tell_start(plan)
        elif before and plan.generation == before.generation and plan.resumed not in ("", before.resumed):
            self._tell_resumed(plan)

    def _tell_cause(self, plan: Plan, cause: Cause) -> None:
        if cause.kind in SCRIPT_FAULTS:
            self._stopped_at = self._stopped_at or time.monotonic()
        if plan.phase == "stopping":
            # Anything else may yet turn out to have been somebody else's fault.
            if not (cause.secondary or cause.kind in ("timeout", "hang")):
                self._tell(cause.summary)
            return
        self._tell(cause.summary)
        self._print_plain(cause.diagnosis)
        if cause.kind == "crash" and plan.world_size > 1:
            followed = f"; {cause.followers} of them had failed only because rank {cause.rank} was gone"
            self._print(f"{plural(plan.world_size - 1, 'other rank')} stopped{followed if cause.followers else ''}")

    def _tell(self, summary: str) -> None:
        if summary != self._told:
            self._print(summary)
        self._told = "" if self._muted else summary

    def _tell_start(self, plan: Plan) -> None:
        parts = [f"generation {plan.generation}: {plural(plan.world_size, 'rank')} on {plural(plan.nodes, 'node')}"]
        if plan.source:
            parts.append(f"newest checkpoint {plan.source}")
        elif plan.config.checkpoints and not plan.resume_unknown:
            parts.append("with no checkpoint yet")
        if self._stopped_at:
            parts.append(f"{time.monotonic() - self._stopped_at:.1f} s after the failure")
        self._stopped_at, self._told = None, ""
        self._print(", ".join(parts))

    def _tell_resumed(self, plan: Plan) -> None:
        if plan.resumed == "read":
            self._print(f"resuming from {plan.loaded}")
        elif plan.resumed == "no":
            self._print(f"WARNING: the script trains without having loaded {plan.source}; {ADVICE}")
        else:
            instead = f"they loaded {plan.loaded}" if plan.loaded else "ftrun cannot see all that they load"
            self._print(f"WARNING: no rank was seen to read {plan.source} ({instead}); unless that is a copy, {ADVICE}")
        if plan.rehearsed == plan.generation and plan.resumed == "no":
            self._print(f"rehearsal failed: the script did not come back at {plan.source}")

    @_job_wide
    def stopping(self, verdict: Plan) -> None:
        if verdict.cause:
            self._tell(verdict.cause.summary)

    @_job_wide
    def ended(self, verdict: Plan) -> int:
        cause, logs = verdict.cause, f"; logs are in {self.folder}" if self.folder else ""
        if verdict.phase == "succeeded" and verdict.generation:
            self._print(f"the job succeeded after {plural(verdict.generation, 'restart')}")
        elif verdict.phase == "stopped":
            self._print("the job was stopped")
        elif verdict.phase == "failed":
            self._print(f"the job failed with exit code {verdict.exit_code}{logs}")
            self._print(verdict.note)
            if cause and cause.kind != "grow":
                self._print(cause.summary)
                self._print_plain(cause.diagnosis)
                self._print_plain("\n".join(cause.detail.rstrip().splitlines()[-LAST_LINES:]))
        self.record("exit", code=verdict.exit_code, reason=verdict.note, cause=cause if verdict.exit_code else None)
        return verdict.exit_code

    def left(self, code: int, reason: str) -> int:
        self._print(reason)
        self.record("exit", code=code, reason=line(reason))
        return code

    def close(self) -> None:
        if self._journal:
            self._journal.close(5)
        if self._copy:
            self._copy.close(5)
        self.stdout.flush()
        self.stderr.flush()

    def _print(self, text: str) -> None:
        label = "\x1b[1;36mftrun:\x1b[0m" if self._colour else "ftrun:"
        if not self._muted:
            self.stderr.say(f"{label} {printable(text)}\n")

    def _print_plain(self, text: str) -> None:
        if text and not self._muted:
            self.stderr.say(printable(text) + "\n")


def _encodable(value: object) -> object:
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return line(value) if isinstance(value, str) else value
