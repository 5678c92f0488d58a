"""Putting into words what happens to the job as a whole."""

from __future__ import annotations

import time

from ftrun.agent.reporting.reporter import Reporter
from ftrun.journal import events
from ftrun.rendezvous.client import PlanChange
from ftrun.rendezvous.protocol import actions
from ftrun.rendezvous.protocol.causes import request_cause
from ftrun.rendezvous.protocol.inputs import View
from ftrun.rendezvous.protocol.records import SCRIPT_FAULTS, Cause, Plan, detail
from ftrun.rendezvous.protocol.resuming import ADVICE, may_give_way
from ftrun.settings import Settings
from ftrun.words import plural

LAST_LINES = 30  # of a traceback; the journal has the rest
_STORE_TROUBLE_AFTER_S = 2.0


def in_full(end: actions.Exit) -> str:
    """Why an agent exits, for a reader who has not seen its output."""
    cause = end.verdict.cause if end.verdict and end.code else None
    parts = [end.reason, cause.summary, cause.diagnosis, _last_lines(cause.detail)] if cause else [end.reason]
    return detail("\n".join(filter(None, parts)))


def _last_lines(text: str) -> str:
    return "\n".join(text.rstrip().splitlines()[-LAST_LINES:])


class Announcer:
    """Prints what changes in the plan, and what the agent waits for.

    Every agent hears every plan. Where the nodes' output is merged, only the leader prints the plan's news.
    """

    def __init__(self, reporter: Reporter, settings: Settings) -> None:
        self._reporter, self._debug = reporter, settings.debug
        self._is_merged, self._is_alone = bool(settings.shared_output), settings.rendezvous.store == "memory"
        self._speaks, self._autosave = True, settings.autosave
        self._last_told = self._last_wait = self._last_decision = ""
        self._failed_at: float | None = None
        self._store_trouble_since: float | None = None
        self._has_told_store_trouble = self._is_stopping = False

    def plan_changed(self, change: PlanChange) -> None:
        """Record the new plan in the journal, and print what is new in it."""
        before, plan = change.before, change.plan
        self._speaks = change.leads or not self._is_merged
        self._reporter.record(events.Planned(plan=plan))
        if plan.over:
            return
        if plan.mixed_scripts and (before is None or before.mixed_scripts != plan.mixed_scripts):
            advice = "if these are two jobs, give each its own --rdzv-id; if it is meant, give each script a --role"
            self._show(f"WARNING: the nodes' scripts differ ({plan.mixed_scripts}); {advice}")
        if before:
            self._tell_changes(before, plan)
        if before is None or before.generation != plan.generation:
            if plan.phase == "running":
                self._tell_start(plan)
        elif plan.resumed and plan.resumed != before.resumed:  # the ranks have now shown whether they loaded anything
            self._tell_resumed(plan)

    def decided(self, view: View, decision: actions.Decision) -> None:
        self._speaks = view.members is not None or not self._is_merged
        if not self._is_stopping:  # scancel ends the job's own etcd too
            self._tell_store(view.problem)
        wait = next((it for it in (decision.for_node, decision.for_plan) if isinstance(it, actions.Wait)), None)
        if wait and wait.reason != self._last_wait:
            self._reporter.say(wait.reason, on_console=self._speaks or not wait.is_from_plan)
        self._last_wait = wait.reason if wait else ""
        if self._debug and (text := decision.describe()) != self._last_decision:
            self._last_decision = text
            self._reporter.show(f"debug: {text}")
        verdict = decision.for_node.verdict if isinstance(decision.for_node, actions.Exit) else None
        if verdict and verdict.phase == "stopped" and verdict.cause:
            self._tell_summary(verdict.cause)  # before the ranks are ended, which may take a while

    def signalled(self, what: str) -> None:
        if self._is_alone and not self._is_stopping:
            self._reporter.show(f"{what}; stopping the ranks")
        self._is_stopping = True

    def exit(self, action: actions.Exit) -> int:
        verdict = action.verdict
        if verdict is None:
            return self._reporter.exit(action.code, f"this node leaves: {action.reason}")
        if verdict.phase == "succeeded" and verdict.generation:
            self._show(f"the job succeeded after {plural(verdict.generation, 'restart')}")
        elif verdict.phase == "stopped":
            self._show("the job was stopped")
        elif verdict.phase == "failed":
            self._tell_failure(verdict)
        cause = verdict.cause if verdict.exit_code else None
        self._reporter.record(events.Exited(code=verdict.exit_code, reason=verdict.note, cause=cause))
        return verdict.exit_code

    def _tell_changes(self, before: Plan, plan: Plan) -> None:
        if plan.cause and (plan.phase, plan.cause) != (before.phase, before.cause):
            self._tell_cause(plan, plan.cause)
        for departure in plan.departures:
            if departure not in before.departures:
                self._tell_once(f"node {departure.node} leaves: {departure.reason}")
        if plan.trials and not before.trials:
            self._show(f"testing {sum(len(group.members) for group in plan.trials.groups)} nodes (--node-check)")
        for suspect in plan.suspects:
            if all(suspect.member != known.member for known in before.suspects):
                self._show(f"node {suspect.node} is at fault: {suspect.reason}; the job does without it if it can")
        if plan.request and plan.request.after_checkpoint and plan.request != before.request:
            self._show(f"{request_cause(plan.request).summary}; acting on it after the next checkpoint")
        if plan.pause_s and not before.pause_s:
            self._show(f"the script died before its first step; restarting in {plan.pause_s:g} s (--restart-delay)")
        if plan.note and plan.note != before.note:
            self._show(plan.note.removeprefix(before.note + "\n"))

    def _tell_cause(self, plan: Plan, cause: Cause) -> None:
        if cause.kind in SCRIPT_FAULTS:
            self._failed_at = self._failed_at or time.monotonic()
        if plan.phase == "stopping":
            may_be_anothers_fault = cause.secondary or cause.kind in ("timeout", "hang")
            if not may_be_anothers_fault:
                self._tell_summary(cause)
            return
        self._tell_summary(cause)
        self._show_plain(cause.diagnosis)
        if cause.kind == "crash" and plan.world_size > 1:
            followed = f"; {cause.followers} of them had failed only because rank {cause.rank} was gone"
            self._show(f"{plural(plan.world_size - 1, 'other rank')} stopped{followed if cause.followers else ''}")

    def _tell_summary(self, cause: Cause) -> None:
        if not (self._is_alone and cause.kind == "signal"):  # `signalled` has said it, without speaking of nodes
            self._tell_once(cause.summary)

    def _tell_once(self, text: str) -> None:
        if text != self._last_told:
            self._show(text)
        self._last_told = text if self._speaks else ""

    def _tell_start(self, plan: Plan) -> None:
        parts = [f"generation {plan.generation}: {plural(plan.world_size, 'rank')} on {plural(plan.nodes, 'node')}"]
        if plan.source:
            parts.append(f"newest checkpoint {plan.source}")
        elif plan.config.checkpoints and not plan.resume_unknown:
            parts.append("with no checkpoint yet")
        if self._failed_at:
            parts.append(f"{time.monotonic() - self._failed_at:.1f} s after the failure")
        self._failed_at, self._last_told = None, ""
        self._show(", ".join(parts))

    def _tell_resumed(self, plan: Plan) -> None:
        if self._autosave and may_give_way(plan):
            return  # `ResumeWatch` prints the line, once it knows which state the ranks train from
        if plan.resumed == "read":
            self._show(f"resuming from {plan.loaded}")
        elif plan.resumed == "no":
            self._show(f"WARNING: the script trains without having loaded {plan.source}; {ADVICE}")
        else:
            instead = f"they loaded {plan.loaded}" if plan.loaded else "ftrun cannot see all that they load"
            self._show(f"WARNING: no rank was seen to read {plan.source} ({instead}); unless that is a copy, {ADVICE}")
        if plan.rehearsed == plan.generation and plan.resumed == "no":
            self._show(f"rehearsal failed: the script did not come back at {plan.source}")

    def _tell_failure(self, verdict: Plan) -> None:
        cause, folder = verdict.cause, self._reporter.folder
        self._show(f"the job failed with exit code {verdict.exit_code}{f'; logs are in {folder}' if folder else ''}")
        self._show(verdict.note)
        if cause and cause.kind != "grow":
            self._show(cause.summary)
            self._show_plain(cause.diagnosis)
            self._show_plain(_last_lines(cause.detail))

    def _tell_store(self, problem: str | None) -> None:
        if problem is None:
            if self._has_told_store_trouble:
                self._reporter.say("the rendezvous answers again")
            self._store_trouble_since, self._has_told_store_trouble = None, False
            return
        self._store_trouble_since = self._store_trouble_since or time.monotonic()
        if not self._has_told_store_trouble and time.monotonic() - self._store_trouble_since > _STORE_TROUBLE_AFTER_S:
            self._has_told_store_trouble = True
            self._reporter.say(f"{problem}; any ranks keep running, but cannot be restarted meanwhile")

    def _show(self, text: str) -> None:
        if self._speaks:
            self._reporter.show(text)

    def _show_plain(self, text: str) -> None:
        if self._speaks:
            self._reporter.show_plain(text)
