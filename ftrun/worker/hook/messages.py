"""What the hook and its agent say to each other. `ftrun.node.processes.channel` explains each field.

Only type checkers import this, so it costs a rank nothing. A test keeps the two ends alike.
"""

from __future__ import annotations

from typing import Literal, TypedDict


class Group(TypedDict):
    name: str
    size: int
    entered: int


class Blocked(TypedDict, total=False):
    group: str
    sequence: int
    operation: str
    is_p2p: bool
    on_gpu: Literal["queued", "started"]


class Saving(TypedDict, total=False):
    on_request: bool
    is_held: bool
    owes_sigterm: bool
    step_s: float
    save_s: float
    saving_s: float
    loading_s: float
    skipping_s: float


class Pulse(TypedDict, total=False):
    type: Literal["pulse"]
    groups: list[Group]
    completed: int
    pending: bool
    nccl_pending: bool
    waiting: bool
    has_torch: bool
    uses_gpu: bool
    beats: int
    step: int | None
    steps: int
    ticks: int
    sees_loads: bool
    quiet_s: float
    joined_at: float | None
    first_step_at: float | None
    under_way: bool
    imported_at: float | None
    joining: bool
    closing: bool
    debugged: bool
    left: bool
    in_flight: str
    hung_up: bool
    handling_signal: bool
    nccl_aborts: bool
    blind: str
    blocked: list[Blocked]
    answers: int
    saving: Saving
    framework: str
    cannot: list[str]


class Raised(TypedDict):
    type: Literal["raised"]
    summary: str
    traceback: str
    at: float
    cannot_start: bool
    failed_import: bool
    interrupted: bool
    raised_by: str
    steps: int
    steps_before: int | None
    collectives: int
    files: list[str]


class Exiting(TypedDict):
    type: Literal["exiting"]
    code: int
    pid: int


class Loaded(TypedDict):
    type: Literal["loaded"]
    path: str


Content = Literal["weights", "optimizer"]
Action = Literal["write", "update", "rename", "delete", "make folder", "buffer", "step", "list", "no room", "failed"]


class Changing(TypedDict, total=False):
    type: Literal["changing"]
    action: Action
    path: str
    source: str
    is_folder: bool
    exists: bool
    tick: int
    steps: int
    step: int | None
    uses_optimizer: bool
    in_background: bool
    holds: list[Content]
    size_bytes: int
    mark: int | None
    best: int | None
    is_finite: bool
    writes_finite: bool
    has_fetched: bool


class Used(TypedDict):
    type: Literal["used"]
    path: str
    kind: Literal["code", "settings"]
    crc: int
    is_own: bool


class Libraries(TypedDict):
    type: Literal["libraries"]
    paths: list[str]


class Rewrites(TypedDict):
    type: Literal["rewrites"]
    path: str


class Touched(TypedDict):
    type: Literal["touched"]
    path: str
    how: Literal["appends", "keeps writing"]
    size_bytes: int


class Repeating(TypedDict):
    type: Literal["repeating"]
    path: str


class Noted(TypedDict):
    type: Literal["noted"]
    what: Literal["tests", "quit", "verdict", "input", "reads back", "spawns"]


class Stepped(TypedDict):
    type: Literal["stepped"]


class Trained(TypedDict):
    type: Literal["trained"]
    packed: str


class Diverged(TypedDict):
    type: Literal["diverged"]
    what: Literal["weights", "loss"]
    step: int
    loss_step: int | None
    steps_before: int | None


class Spent(TypedDict):
    type: Literal["spent"]


class Recipe(TypedDict):
    type: Literal["recipe"]
    entries: int
    packed: str


class Parked(TypedDict):
    type: Literal["parked"]
    modules: int
    import_s: float
    libraries: list[str]


class Unfit(TypedDict):
    type: Literal["unfit"]
    module: str
    reason: str
    lasting: bool
    entangled: bool


Message = (
    Pulse
    | Raised
    | Exiting
    | Loaded
    | Changing
    | Stepped
    | Trained
    | Diverged
    | Spent
    | Recipe
    | Parked
    | Unfit
    | Used
    | Libraries
    | Rewrites
    | Touched
    | Noted
)


class Orders(TypedDict):
    title: str
    recipe: str
    left_out: list[str]
    changing: list[str]
    blocked: list[int]


class Wake(TypedDict):
    env: dict[str, str | None]
    argv: list[str]


class Question(TypedDict, total=False):
    number: int
    inspect: bool
    peer_failed: bool
    stacks: bool
    record: str
    record_for_analyser: str
    give_up: bool
    recipe: bool
    hold_s: float
    to_disk: bool
    ending: bool


class Answer(TypedDict, total=False):
    inode: int
    folders: list[str]
    has_made_room: bool
    refused: bool
