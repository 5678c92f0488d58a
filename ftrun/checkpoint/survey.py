"""What a look at a checkpoint folder found."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Whole:
    name: str  # its path inside the folder, the same on every node
    order: tuple[int, ...]  # greater is newer; empty for one that is overwritten under a name with no number
    stamp: str  # for an empty order: differs once the content does, and is the same on every node; else ""
    saved_at: float  # when its last file was written, in epoch seconds
    series: int = 0  # orders compare only within one


@dataclass(frozen=True)
class Torn:
    name: str
    reason: str


@dataclass(frozen=True)
class Survey:
    whole: tuple[Whole, ...] = ()  # newest first; the newest few are enough
    torn: tuple[Torn, ...] = ()  # what a script could trip over, bad pointers included; empty once settled
    unrecognised: tuple[str, ...] = ()  # a few names that look like checkpoints, when none is recognised
