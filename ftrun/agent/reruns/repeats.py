"""Whether a second run of the script could turn its failure into a wrong success."""

from __future__ import annotations

from collections.abc import Sequence

from ftrun.agent.context import AgentContext
from ftrun.agent.reruns.results import STDOUT, Results
from ftrun.agent.reruns.stdin import Stdin
from ftrun.node.processes.rank import Rank
from ftrun.rendezvous.protocol import events, reruns
from ftrun.rendezvous.protocol.records import line

REASONS = {
    "tests": "the script is a test runner, and a second run could hide a failed test",
    "quit": "the script was ended from the debugger",
    "verdict": "the script ended itself, and said why",
    "input": "the script has read from a pipe, and a second run would miss that input",
}


class RepeatWatch:
    """Looks for signs that the script is not safe to run twice, such as consumed input or appended results."""

    def __init__(self, context: AgentContext) -> None:
        self._context, settings = context, context.settings
        # Each of these says that the script may be run again.
        self.is_permitted = bool(settings.max_restarts is not None or settings.checkpoint_dir or settings.resume_arg)
        self._stdin, self.results = Stdin(), Results()
        self.has_trained = self.has_read_back = self.has_run_tests = False

    @property
    def guards_results(self) -> bool:
        """Whether repeated results must be prevented. They need not if the user permits reruns or the script trains."""
        return not (self.is_permitted or self.has_trained)

    def begin_generation(self) -> None:
        self._stdin.rewind()
        self.look()
        self.has_read_back = False

    def refuse(self, why: str) -> None:
        if not self.is_permitted:
            self._context.me.report(events.RerunRefused(line(f"{why}; {reruns.REPEAT_ADVICE}")))

    def look(self) -> None:
        if self._stdin.has_shrunk():
            self.refuse(REASONS["input"])
        self._context.me.report(events.ResultsBegun(line(self.results.may_be_at) if self.guards_results else ""))

    def note_output(self, ranks: Sequence[Rank]) -> None:
        """Judge how the ranks ended and what they printed, once they have ended."""
        # A training script may run tests too, to check itself or to score an answer. Its crash is no verdict.
        if self.has_run_tests and any((rank.status or 0) > 0 and not rank.raised for rank in ranks):
            self.refuse(REASONS["tests"])
        reporter = self._context.reporter
        # Output that goes to a terminal, or is mixed with stderr, is taken for a log.
        if not self.guards_results or reporter.stdout is reporter.stderr or reporter.stdout.is_terminal:
            return
        for rank in ranks:
            if rank.spec.stdout.console:
                self.results.hear_stdout(rank.relays[-1].tail)
        if self.results.has_printed and not self.results.places:  # so it has nothing to find its place by
            self.refuse(reruns.would_repeat(STDOUT))
