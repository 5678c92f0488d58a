"""What the agent and the program that runs its trials tell each other."""

from __future__ import annotations

from msgspec import Struct


class Order(Struct, tag=True):
    host: str
    port: int
    first_rank: int
    ranks: int  # on this node
    size: int
    on_gpus: bool
    timeout_s: float


class Result(Struct):
    error: str = ""
    is_own: bool = False  # the error cannot be a partner's
    compute_s: float = 0.0
    exchange_s: float = 0.0
    gpus: int = 0
