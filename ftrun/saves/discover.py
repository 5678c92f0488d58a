"""Finding checkpoints by their names. This is only for what no hook saw being written.

That is what was there before the job, and what a program without the hook or a lost node has saved.
"""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ftrun.ledger import shape_of
from ftrun.saves import checkpointers, names
from ftrun.saves.log import MISSING
from ftrun.saves.names import ACCELERATES_FOLDER, Naming
from ftrun.saves.pointers import Pointer, may_be_pointer, read_pointers
from ftrun.saves.verify.contents import Contents, scan_dir, version_of

Entries = tuple[str, ...]  # of one checkpoint: absolute paths, the main one first
Inspect = Callable[[Entries], Contents]

_NO_DIGITS = str.maketrans("123456789", "0" * 9)
_OF_A_RUN = re.compile(r"\.(ya?ml|log|out|err)$|tfevents|/checkpoints/|(best|last)[^/]*\.(pt|pth|ckpt)$")
_HINT = re.compile(
    r"(?i)ckpt|checkpoint|snapshot|lightning_logs|\.(distcp|npz|h5|keras|msgpack|joblib|pt|pth|safetensors)$"
)
# Plain names, which a script may give to its only checkpoint.
_MODEL = re.compile(r"(model|state|weights|train(ing|er)?_state)([-_]rank[-_=]?\*)?\.(pt|pth)")
_COMPARED, _MAX_SERIES, _MAX_HINTS = 3, 16, 3
MEGATRONS_STATE = "latest_train_state.pt"  # it goes with the tracker, and is no checkpoint


@dataclass
class Found:
    """What the names in a folder suggest. A series is the checkpoints whose names differ only in their numbers."""

    series: list[list[Entries]] = field(default_factory=list)  # each with its newest first
    pointers: list[Pointer] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # a few names that sound like checkpoints, but are in no series


def discover(root: str, naming: Naming, inspect: Inspect) -> Found:
    """List the folder, and group what looks like checkpoints into series."""
    listed, found, pointers = list[str](), Found(), list[str]()
    is_checkpointers = not naming.pattern and checkpointers.is_claimed(root)
    for item in _items(root, naming.segments):
        if may_be_pointer(item.name, item.is_symlink()) and (item.is_symlink() or item.is_file()):
            pointers.append(item.path)
        elif is_checkpointers:  # any other weights there are exports, and it clears away what it has not committed
            listed += [item.path] * checkpointers.is_committed(item.path)
        elif naming.match(item.path) == item.path if naming.pattern else _may_be_checkpoint(item):
            listed.append(item.path)
        elif len(found.others) < _MAX_HINTS and _is_a_hint(item):
            found.others.append(item.name)
    for series in _series_of(listed, bool(naming.pattern)):
        is_taken = naming.pattern or _are_checkpoints([inspect(entries) for entries in series[:_COMPARED]])
        found.series += [series] * bool(is_taken)
        found.others += [] if is_taken or not inspect(series[0]).paths else [os.path.basename(series[0][0])]
    found.pointers = list(read_pointers(pointers))
    return found


def likeliest(series: Sequence[list[Entries]], inspect: Inspect) -> list[list[Entries]]:
    """The series that a script is likeliest to resume from: those with an optimizer, and named for resuming."""
    tests: tuple[Callable[[list[Entries]], bool], ...] = (
        lambda one: any(inspect(entries).has_optimizer for entries in one[:_COMPARED]),
        lambda one: names.parse(one[0][0]).says_resumable,
    )
    for test in tests:
        series = list(filter(test, series)) or series
    return list(series)


def is_alias(entry: str) -> bool:
    """Whether this name is saved beside a numbered series, like last.ckpt, checkpoint.pt or Lightning's hpc_ckpt."""
    name = names.parse(entry)
    return not name.order or name.series.startswith("hpc_ckpt")


def _items(folder: str, segments: Sequence[str]) -> Iterator[os.DirEntry[str]]:
    """Yield the entries of the folder that could be checkpoints, entering subfolders as the pattern's `segments` say.

    It follows no link out of the folder.
    """
    for item in scan_dir(folder):
        if item.name.startswith("."):
            continue
        may_enter = item.is_dir(follow_symlinks=False)
        if len(segments) > 1 and may_enter and fnmatch.fnmatchcase(item.name, segments[0]):
            yield from _items(item.path, segments[1:])
        elif not segments and may_enter and item.name == ACCELERATES_FOLDER:
            yield from _items(item.path, ["*"])
        elif not segments and may_enter and "=" in item.name:
            yield from [inner for inner in scan_dir(item.path) if names.is_split_name(inner.path)] or [item]
        else:
            yield item


def _may_be_checkpoint(item: os.DirEntry[str]) -> bool:
    if item.is_dir():
        # A number alone may be a step's, unless it looks like a date or a job's id.
        is_step = item.name.isdecimal() and (len(item.name) < 6 or item.name.endswith("0"))
        return _is_named_as_one(item.name.translate(_NO_DIGITS), True) and (is_step or not names.is_run(item.name))
    is_candidate = item.name.endswith(names.SUFFIXES) and item.name != MEGATRONS_STATE and item.is_file()
    return is_candidate and _is_named_as_one(item.name.translate(_NO_DIGITS), False)


@functools.lru_cache(maxsize=4096)
def _is_named_as_one(shape: str, is_dir: bool) -> bool:
    """Whether a name sounds like a checkpoint's. `shape` has its digits zeroed, so 50,000 samples cost one parse."""
    name = names.parse(shape)
    if name.is_output or name.is_extra or names.is_draft(shape) or re.search(r"epoch[-_=]?~", name.series):
        return False
    if is_dir:
        return bool(name.order) or (name.says_resumable and not shape.endswith("s"))  # checkpoints/ holds many
    return shape.endswith(names.SURE_SUFFIXES) or name.says_checkpoint or name.is_companion


def _is_a_hint(item: os.DirEntry[str]) -> bool:
    """Whether an entry that is in no series is worth naming to the user as a possible checkpoint."""
    if item.name.endswith((".png", ".jpg", ".txt", ".json", ".log", ".tmp", "-unfinished")):
        return False
    if item.is_dir():  # as when --checkpoint-dir is one level too high
        inside = (inner.name for inner in scan_dir(item.path)[:64])
        return any(_HINT.search(name) or _HINT.search(item.name) for name in inside)
    return bool(_HINT.search(item.name)) and not (names.parse(item.name).is_output or names.parse(item.name).is_extra)


def _series_of(paths: Sequence[str], by_pattern: bool) -> list[list[Entries]]:
    """Group these paths into series, each with its newest checkpoint first.

    One checkpoint has the files of all its ranks, and companions such as the optimizer's file with the same number.
    """
    companions: dict[object, list[str]] = defaultdict(list)
    series: dict[object, dict[tuple[tuple[int, ...], int, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(paths):
        name, folder = names.parse(path), os.path.dirname(path)
        if name.is_companion and not by_pattern:
            companions[folder, name.order, name.is_last].append(path)
            continue
        order = name.order or (
            tuple(map(int, re.findall(r"\d{1,18}", path))) if by_pattern and "*" not in name.series else ()
        )
        # Names that differ only in a measurement are several saves of one epoch.
        measure = "" if "*" in name.series else path
        series["" if by_pattern else (shape_of(folder), name.series)][order, name.version, measure].append(path)

    def together(parts: list[str]) -> Entries:
        name = names.parse(parts[0])
        return *parts, *companions.get((os.path.dirname(parts[0]), name.order, name.is_last), ())

    def newest_first(saves: dict[tuple[tuple[int, ...], int, str], list[str]]) -> list[Entries]:
        places = sorted(saves, reverse=True)
        tied = [place for place in places if place[:2] == places[0][:2]]
        tied.sort(key=lambda place: (version_of(saves[place][0]) or MISSING)[1], reverse=True)
        return [together(saves[place]) for place in (*tied, *places[len(tied) :])]

    likeliest_first = sorted(
        map(newest_first, series.values()), key=lambda one: not names.parse(one[0][0]).says_resumable
    )
    return likeliest_first[:_MAX_SERIES]


def _are_checkpoints(newest: Sequence[Contents]) -> bool:
    """Whether the newest entries of a series are checkpoints, and not data, outputs or the folders of whole runs."""
    main = newest[0].entries[0]
    name, has_optimizer = names.parse(main), any(found.has_optimizer for found in newest)
    if not os.path.isdir(main):
        is_blank = all(not file.size_bytes for found in newest for file in found.files.values())
        is_named = name.says_resumable or main.endswith(".ckpt") or bool(_MODEL.fullmatch(name.series))
        has_weights = any(file.content.has_weights for found in newest for file in found.files.values())
        has_tensors = any(found.has_tensors for found in newest) or (is_blank and main.endswith(names.SURE_SUFFIXES))
        return has_tensors and (is_named or has_optimizer or (has_weights and bool(name.order)))
    if not any(found.has_tensors for found in newest):
        return False
    inner = (path[len(found.entries[0]) :] for found in newest if not found.layout for path in found.paths)
    # A folder that holds logs, settings or checkpoints of its own is a whole run's, unless it is named as one save.
    if any(map(_OF_A_RUN.search, inner)) and not (names.is_one_save(main) and name.order):
        return False
    return (
        any(found.layout for found in newest)
        or has_optimizer
        or (bool(name.order) and (name.says_checkpoint or name.series == "#"))
    )
