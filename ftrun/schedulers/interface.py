"""What ftrun asks of a scheduler. The answers here are those for a command that was started by hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ftrun.outcome import Outcome
from ftrun.settings import Rendezvous, Settings

RunAgent = Callable[[Settings], Outcome]


@dataclass(frozen=True)
class GivenOptions:
    """Which of the options that place a node the user has set. A scheduler fills in only the others."""

    standalone: bool
    address: bool  # --rdzv-endpoint or --master-addr
    port: bool
    job_id: bool
    node_rank: bool


@dataclass(frozen=True)
class Placement:
    """The nodes on which the scheduler started this command, and which of them this is."""

    job_id: str
    nodes: tuple[str, ...]
    node_index: int


class Scheduler:
    """Any method may raise UsageError for a mistake in how the job was submitted."""

    job: str | None = None  # its own id for the job
    signals_may_reach_ranks = False  # it may signal every process, and not ftrun alone

    def placement(self, given: GivenOptions) -> Placement | None:
        """Asked when the options do not say where the agents meet. Whoever answers must settle that in run()."""
        return None

    def granted_gpus(self) -> int:
        """The default number of ranks on a node that it placed; 0 if it does not say."""
        return 0

    def amend(self, rendezvous: Rendezvous, given: GivenOptions, notices: list[str]) -> Rendezvous:
        """Asked when there is no placement: add what the scheduler knows, and point out what does not fit."""
        return rendezvous

    def shared_output(self) -> Literal["first", "other"] | None:
        """This node's place among those whose output it merges into one stream."""
        return None

    def time_left_s(self) -> float | None:
        """Until it ends the job; None without a limit, or without an answer. It may block, and never raises."""
        return None

    def run(self, settings: Settings, run_agent: RunAgent) -> Outcome:
        """Whatever must happen before and after this node's agent."""
        return run_agent(settings)

    def signalled(self, outcome: Outcome) -> None:
        """During run(): a signal to stop has just been passed to the agent. It may block, and never raises."""

    def report(self, outcome: Outcome) -> None:
        """Leave word of how the command ended, even if no agent was started. Never raises."""
