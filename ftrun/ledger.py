"""What ftrun saw of a job's saves. It travels in the plan, and lies in the checkpoint folder's record."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_SAVES = 12


class Save(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    name: str  # its path inside the folder
    series: str
    job: str
    generation: int
    world_size: int
    began_at: float
    saved_at: float = 0.0
    under_way: bool = True  # training has not been seen to move on from it
    rewritten: bool = False  # it went over an earlier save of the same name
    late: bool = False  # it began only after its generation had failed
    pointed: bool = False  # a pointer was seen to name it
    parts: dict[str, int] = {}  # how many files of each kind it wrote
    side_files: tuple[str, ...] = ()  # the kinds of those that hold no tensors


class Ledger(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    folder: str = ""
    job: str = ""  # the last one that ran there
    generation: int = -1
    serial: int = 0  # grows with every change
    provisional: bool = False  # pieced together by a node that did not follow the saves
    saves: Annotated[tuple[Save, ...], Meta(max_length=MAX_SAVES)] = ()  # oldest first
    kinds: tuple[str, ...] = ()  # the series that the last job to save has written to
    found_up_to: dict[str, tuple[int, ...]] = {}  # by series, the highest number that was there before that job

    def saves_of(self, names: Collection[str]) -> list[Save]:
        return [save for save in self.saves if save.name in names]
