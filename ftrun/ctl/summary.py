"""One job, as `status` and `report` tell it. With `--json` these fields are the output."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field


class Failure(Struct, kw_only=True):
    """Why a generation ended. Resizes and requests are among the kinds."""

    generation: int
    at: float
    kind: str
    summary: str
    rank: int | None = None
    node: str | None = None
    traceback: str = ""
    diagnosis: str = ""
    work_lost_s: float | None = None
    recovery_s: dict[str, float] = field(default_factory=dict)  # by stage, on the node that took longest
    node_wait_s: float = 0.0  # the part of its "rendezvous" spent waiting for a dead or slow node


class NodeRanks(Struct, kw_only=True):
    """The ranks that one node ran in a generation."""

    member: str
    node: str
    first_rank: int
    ranks: int


class GenerationSummary(Struct, kw_only=True):
    """One launch of the job's ranks."""

    number: int
    started_at: float
    world_size: int
    resumed_from: str | None = None
    resumed: str = ""  # "read", "no", "unsure", or empty if its ranks never came that far
    places: list[NodeRanks] = field(default_factory=list)
    warm_ranks: int = 0  # that had been standbys
    first_step_at: float | None = None
    last_progress_at: float | None = None
    ended_at: float | None = None
    kept_s: float | None = None  # of its training, what the job did not have to do again
    step: int | None = None  # its last


class NodeSummary(Struct, kw_only=True):
    """One agent of the job, and what has become of it."""

    member: str
    name: str
    state: Literal["active", "spare", "excluded", "lost", "left", "silent", "exited"]
    reason: str = ""
    first_rank: int | None = None
    ranks: int = 0
    failures: int = 0  # that began there
    log_folder: str | None = None


class SavedCheckpoint(Struct, kw_only=True):
    name: str
    saved_at: float | None = None
    age_s: float | None = None
    folder: str | None = None


class JobSummary(Struct, kw_only=True):
    format: int = 1
    run_id: str = ""
    slurm_job: str | None = None
    command: list[str] = field(default_factory=list)
    phase: str = "unknown"  # the plan's, or "unknown" when no agent has been heard from lately
    stalled: bool = False  # it is running, but all ranks stand still; `diagnosis` says where
    diagnosis: str = ""
    exit_code: int | None = None
    reason: str = ""  # for the verdict, or what the job waits for
    started_at: float | None = None
    ended_at: float | None = None
    as_of: float = 0.0
    generation: int | None = None
    world_size: int = 0
    min_nodes: int = 1
    max_nodes: int = 1
    nodes: list[NodeSummary] = field(default_factory=list)
    watches_checkpoints: bool = False  # it has a --checkpoint-dir, or has been seen to save
    checkpoint: SavedCheckpoint | None = None
    last_progress_at: float | None = None
    step: int | None = None
    restarts: int = 0  # after a rank failed or hung
    restarts_left: int | None = None
    pending_request: str | None = None
    pending_node: str | None = None  # of a drain
    goodput: float | None = None  # the share of the job's time that yielded kept steps, from 0 to 1
    work_lost_s: float | None = None
    saving_s: float | None = None  # these three are known with --autosave or the Checkpointer
    loading_s: float | None = None
    skipping_s: float | None = None  # past data that was trained on already
    divergence: str = ""  # where the training last turned to NaN
    step_times: list[tuple[float, float]] = field(default_factory=list)  # moments, each with the seconds for a step
    waiting_percent: dict[int, int] = field(default_factory=dict)  # by rank, of its time in the last generation
    failures: list[Failure] = field(default_factory=list)
    generations: list[GenerationSummary] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what is missing from this account
