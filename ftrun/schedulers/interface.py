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
    """The base of all schedulers. Any method may raise UsageError for a mistake in how the job was submitted."""

    job: str | None = None  # its own id for the job
    signals_may_reach_ranks = False  # it may signal every process, and not ftrun alone

    def placement(self, given: GivenOptions) -> Placement | None:
        """Where the scheduler has started this command. It is asked if the options do not say where the agents meet.

        A scheduler that gives a Placement must set up the store in `run`.
        """
        return None

    def granted_gpus(self) -> int:
        """The default number of ranks on a node that it placed; 0 if it does not say."""
        return 0

    def amend(self, rendezvous: Rendezvous, given: GivenOptions, notices: list[str]) -> Rendezvous:
        """Add what the scheduler knows, and note what does not fit. This is asked when there is no placement."""
        return rendezvous

    def shared_output(self) -> Literal["first", "other"] | None:
        """This node's place among the nodes whose output the scheduler merges, or None if it merges none."""
        return None

    def time_left_s(self) -> float | None:
        """The time until the job's limit, or None if that is not known. This may block, and never raises."""
        return None

    def run(self, settings: Settings, run_agent: RunAgent) -> Outcome:
        """Call `run_agent`, and do whatever must happen before and after this node's agent."""
        return run_agent(settings)

    def signalled(self, outcome: Outcome) -> None:
        """Called during `run` when a signal to stop has just been passed to the agent.

        It may block, and never raises.
        """

    def report(self, outcome: Outcome) -> None:
        """Leave word of how the command ended, even if no agent was started. Never raises."""
