"""The events of a journal. Their tags and fields are a stored format: add to them, and never rename."""

from __future__ import annotations

import msgspec
from msgspec import UNSET, UnsetType

from ftrun.journal.control_files import Time, TimeSpent
from ftrun.rendezvous.protocol.records import Cause, Plan, Seat

FORMAT_VERSION = 1
FILE_NAME = "journal.jsonl"
STAGES = ("detect", "teardown", "gpu_release", "rendezvous", "start", "first_step")  # of a recovery


class _Event(msgspec.Struct, tag_field="event", frozen=True, kw_only=True):
    format: int = 0  # the writer fills these two in
    at: Time = 0


class Started(_Event, tag="agent", frozen=True, kw_only=True):
    """The agent has started. This says who it is and what it runs."""

    member: str
    node: str
    run_id: str
    command: list[str] = []
    cwd: str = ""
    version: str = ""
    log_folder: str | None = None
    nproc: int = 0
    store: str = ""
    endpoints: list[str] = []
    scheduler_job: str | None = msgspec.field(default=None, name="slurm_job")


class Planned(_Event, tag="plan", frozen=True, kw_only=True):
    """The agent has seen a new version of the plan."""

    plan: Plan


class Launched(_Event, tag="launched", frozen=True, kw_only=True):
    """This node has started its ranks."""

    generation: int
    seat: Seat
    pids: list[int] = []
    resumes_work_of: Time | None = None  # when what it resumes from was saved


class Failed(_Event, tag="failure", frozen=True, kw_only=True):
    """A rank on this node has failed. It need not be the failure that ended the generation."""

    generation: int
    cause: Cause


class RanksEnded(_Event, tag="ended", frozen=True, kw_only=True):
    """The teardown of this node's ranks is over."""

    generation: int
    statuses: dict[int, int | None]  # by rank: its exit code, minus its signal, or None if it would not die


class FirstStep(_Event, tag="first_step", frozen=True, kw_only=True):
    """This node's ranks have made their first step in this generation."""

    generation: int
    step_at: Time


class Progressed(_Event, tag="progress", frozen=True, kw_only=True):
    """How far this node's ranks have come. It is written every few minutes, and when the generation ends."""

    generation: int
    moved_at: Time | None = None
    step: int | None = None
    spent: TimeSpent = TimeSpent()


class Restored(_Event, tag="restored", frozen=True, kw_only=True):
    """--autosave has restored a state, which may be later than the one that the plan knows of."""

    generation: int
    source: str
    saved_at: Time


class CheckpointSeen(_Event, tag="checkpoint", frozen=True, kw_only=True):
    """This node has seen a new newest checkpoint."""

    name: str
    saved_at: float
    folder: str = ""


class Recovered(_Event, tag="recovery", frozen=True, kw_only=True, omit_defaults=True):
    """How long each stage of the recovery that led to this generation took on this node."""

    generation: int
    failed_at: Time
    detect_s: Time | None = None
    teardown_s: Time | None = None
    gpu_release_s: Time | None = None
    rendezvous_s: Time | None = None
    node_wait_s: Time | None = None  # the part of rendezvous_s spent waiting for a dead or slow node
    start_s: Time | None = None
    first_step_s: Time | None = None

    def stages(self) -> dict[str, float]:
        seconds = self.detect_s, self.teardown_s, self.gpu_release_s, self.rendezvous_s, self.start_s, self.first_step_s
        return {stage: value for stage, value in zip(STAGES, seconds, strict=True) if value is not None}


class Said(_Event, tag="message", frozen=True, kw_only=True):
    """A message that the agent had for the user."""

    text: str


class Exited(_Event, tag="exit", frozen=True, kw_only=True):
    """The agent exits with this code."""

    code: int
    reason: str = ""
    cause: Cause | None = None


class StandbyChanged(_Event, tag="standby", frozen=True, kw_only=True):
    """Something has happened to a standby. Which fields are set depends on `state`."""

    state: str  # parked, woken, cold, dismissed, died, left_out or no_memory
    local_rank: int | UnsetType = UNSET
    generation: int | UnsetType = UNSET
    pid: int | UnsetType = UNSET
    modules: int | UnsetType = UNSET
    import_s: float | UnsetType = UNSET
    libraries: tuple[str, ...] | UnsetType = UNSET
    module: str | UnsetType = UNSET
    reason: str | UnsetType = UNSET
    need_bytes: int | UnsetType = UNSET
    free_bytes: int | UnsetType = UNSET


Event = (
    Started
    | Planned
    | Launched
    | Failed
    | RanksEnded
    | FirstStep
    | Progressed
    | Restored
    | CheckpointSeen
    | Recovered
    | Said
    | Exited
    | StandbyChanged
)
