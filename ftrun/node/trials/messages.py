"""What the agent and the program that runs its trials tell each other."""

from __future__ import annotations

from msgspec import Struct


class Order(Struct, tag=True):
    """Run one trial, with the other nodes that meet at `host` and `port`."""

    host: str
    port: int
    first_rank: int
    ranks: int  # on this node
    size: int
    on_gpus: bool
    timeout_s: float


class Result(Struct):
    """How a trial went on this node. The program's first message is one too, and has only `gpus` or `error`."""

    error: str = ""
    is_own: bool = False  # the error cannot be a partner's
    compute_s: float = 0.0
    exchange_s: float = 0.0
    gpus: int = 0
