"""What is known of a job's saves. `ftrun.saves` explains how it comes to be known, and what is done with it.

Ranks report `Change`s. Each node turns its own ranks' changes into `Save`s, and the leader adds up the nodes' shares
into the ledger. `shortfall` tells by it whether a save is whole. The ledger travels in the plan, and
lies in the checkpoint folder's record for the next job.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

MAX_SAVES, MAX_ENTRIES, MAX_KINDS = 12, 16, 32
NOT_FINITE = "its weights hold NaN or infinity"  # a flaw
_PEERS = 3

Key = tuple[str, int, int, int]  # of a save: its job, generation, tick and number
Content = Literal["weights", "optimizer", "DCP shards", "DCP metadata"]
Action = Literal["write", "update", "rename", "delete", "make folder", "buffer", "step", "list", "no room", "failed"]


class Change(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Something that a rank is about to do to a file, or a step that it has made since.

    "write" starts a file afresh, and "update" changes it in place. "buffer" is a `torch.save` into memory.
    """

    action: Action
    path: str = ""
    source: str = ""  # of a rename
    is_folder: bool = False
    exists: bool = False  # `path` does, so the rank waits until the agent has had its chance to keep that
    tick: int = 0  # how often the rank had stepped. For a background writer, when the state was taken
    steps: int = 0  # the same, counting only the optimizer's steps if there are any
    step: int | None = None  # since the very start of the training, if a heartbeat or the optimizer's state tells
    uses_optimizer: bool = False
    in_background: bool = False
    is_finite: bool = True  # the rank's weights
    writes_finite: bool = False  # they are not, but all that goes into this file is
    # These four are known only for `torch.save`, whose argument the hook has in hand.
    holds: tuple[Content, ...] | None = None
    size_bytes: int = 0
    mark: int | None = None  # a digest of the counters that the script stores beside its tensors
    best: int | None = None  # the same of its best score so far


class Save(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The files that were written between two training steps, by one node or by all."""

    job: str
    generation: int
    tick: int
    number: int = 0  # tells the saves of a script that shows no steps apart
    world_size: int = 1
    step: int | None = None
    mark: int | None = None
    best: int | None = None
    label: str = ""  # its numbered name without any rank's number, unless that name has been used before

    folder: str = ""
    entries: tuple[str, ...] = ()  # its files and folders in there. The first is the one to resume from
    first_rank: int = 0  # that wrote any of them
    holds: frozenset[Content] = frozenset()
    is_checkpoint: bool = False  # and not just the best weights so far, or an average
    is_remote: bool = False  # it went into a buffer, or its files were uploaded and removed
    is_new_folder: bool = False  # the first entry was made for it
    is_reused: bool = False  # it went over an earlier save's files
    is_irreversible: bool = False  # and not all of those were kept

    work: int = 0  # how many files were written and renamed
    kinds: frozenset[int] = frozenset()  # of those files, as `kind_of` gives them
    writers: int = 0  # how many ranks wrote training state
    parts: int = 0  # in how many files, without the best weights so far
    state_files: int = 0  # the same with those
    modified_ns: int = 0  # of the newest of those. It is 0 if their writer's node has not looked at them
    flaw: str = ""  # of one of those
    uses_optimizer: bool = False
    ranked_writers: int = 0  # how many ranks wrote a file with their own number in its name
    is_settled: bool = False  # training has moved on from it
    is_late: bool = False  # it began only after its generation had failed

    @property
    def key(self) -> Key:
        return self.job, self.generation, self.tick, self.number

    @property
    def name(self) -> str:
        return self.entries[0] if self.entries else ""

    @property
    def shape(self) -> str:
        return shape_of(self.name)


class Ledger(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A job's latest saves, or one node's share of them. A save with no folder lies in --checkpoint-dir."""

    saves: Annotated[tuple[Save, ...], msgspec.Meta(max_length=MAX_SAVES)] = ()
    claimed: str = ""  # the folder of a Checkpointer or of --autosave, whose writes no hook reports
    floor_ns: int = 0  # what is no newer than this was there before the job


def shape_of(path: str) -> str:
    """What the names of one series have in common."""
    return re.sub(r"\d+", "#", path)


def kind_of(path: str) -> int:
    """A short stand-in for the shape of a file's own name."""
    return zlib.crc32(shape_of(path.rpartition("/")[2]).encode(errors="surrogateescape"))


def merged(ledger: Iterable[Save], shares: Iterable[Save] = ()) -> tuple[Save, ...]:
    """Return the ledger with the nodes' shares added up and merged in. Adding the same shares again changes nothing."""
    ledger, shares = list(ledger), list(shares)
    # Ranks count different steps if their inputs are uneven, or if only some send heartbeats. Files with one number in
    # their names are one save all the same, and it goes by the count of the lowest rank.
    lowest = {
        (it.key[:2], it.label): it for it in sorted((*ledger, *shares), key=lambda it: -it.first_rank) if it.label
    }

    def aligned(save: Save) -> Save:
        leading = lowest.get((save.key[:2], save.label), save)
        return replace(save, tick=leading.tick, number=leading.number) if leading.first_rank < save.first_rank else save

    by_key: dict[Key, list[Save]] = {}
    for share in map(aligned, shares):
        by_key.setdefault(share.key, []).append(share)
    best: dict[Key, Save] = {}
    for save in (*map(aligned, ledger), *map(_sum_of, by_key.values())):
        best[save.key] = max(best.get(save.key, save), save, key=_how_well_known)
    jobs = list(dict.fromkeys(save.job for save in best.values()))
    saves = sorted(best.values(), key=lambda save: (jobs.index(save.job), save.key))
    while len(saves) > MAX_SAVES:  # frequent exports must not push out the checkpoints between them
        crowded = Counter(save.shape for save in saves).most_common(1)[0][0]
        saves.remove(next(save for save in saves if save.shape == crowded))
    return tuple(saves)


def added_up(ledger: Ledger | None, shares: Sequence[Ledger]) -> Ledger | None:
    """The same as `merged`, for whole Ledger records."""
    if not shares:
        return ledger
    claiming = next((it for it in (ledger, *shares) if it and it.claimed), Ledger())
    return replace(
        claiming, saves=merged(ledger.saves if ledger else (), (it for share in shares for it in share.saves))
    )


def digest(ledger: Ledger | None) -> int:
    """A checksum of the ledger, by which a node shows that it has judged its folder by this very one."""
    return zlib.crc32(repr([(it.key, _how_well_known(it)) for it in ledger.saves]).encode()) if ledger else 0


def shortfall(save: Save, ledger: Sequence[Save]) -> str:
    """Why this save is not whole, or "" if nothing shows that. A save under way is compared with those before it."""
    peers = peers_of(save, ledger)
    if save.flaw:
        return save.flaw
    # A rank that has moved on says nothing for the others, where each must write a file of its own.
    is_shared_work = save.ranked_writers or "DCP shards" in save.holds
    usual = min((it.writers for it in peers), default=0)
    if (is_shared_work or not save.is_settled) and save.writers < usual:
        return f"only {save.writers} of {usual} ranks had written their files"
    if save.is_settled or save.is_remote:
        return ""
    if not save.state_files:
        return "it had only just begun"
    if "DCP shards" in save.holds and "DCP metadata" not in save.holds:
        return "its .metadata was not written"
    if not peers:
        return _doubt_about_the_first(save)
    # Some scripts write best.pt as part of a save whenever their best score has changed. Here the score has changed,
    # and that file is missing.
    has_new_best = None not in (save.best, peers[-1].best) and save.best != peers[-1].best
    keeps_the_best = [it.state_files > it.parts for it in (save, *ledger)]
    if has_new_best and any(keeps_the_best) and not (keeps_the_best[0] or save.is_irreversible):
        return "it has a new best score, but the best weights were not yet saved"
    lacks_state = save.parts < min(peer.parts for peer in peers)
    usual_kinds = frozenset.intersection(*(peer.kinds for peer in peers)) if peers[-1].shape == save.shape else set()
    lacks_other = save.work < min(peer.work for peer in peers) or not usual_kinds <= save.kinds
    # The other file may be only a score. That is no reason to give up a save whose forerunner is gone.
    return "it has fewer files than the saves before it" * (lacks_state or (lacks_other and not save.is_irreversible))


def peers_of(save: Save, ledger: Sequence[Save]) -> list[Save]:
    """The saves to compare this one with: the last few complete ones of its kind, or of any that holds as much."""
    earlier = ledger[: next((place for place, other in enumerate(ledger) if other.key == save.key), len(ledger))]
    sound = [it for it in earlier if it.work and not it.flaw and it.world_size == save.world_size]
    # In a script that shows no steps, one rank may begin a save before the others have shown that the last is over.
    complete = [it for it in sound if it.is_settled] or [it for it in sound if it.key[:3] == save.key[:3]]
    complete = [it for it in complete if it.job == save.job] or complete
    alike = [it for it in complete if it.shape == save.shape]
    if not save.is_settled:  # it may have come only as far as a lesser file, or take turns between two names
        alike = alike or [it for it in complete if save.shape in map(shape_of, it.entries)]
        fuller = [it for it in complete if it.is_checkpoint and it.holds >= save.holds and it.job == save.job]
        alike = alike or fuller * save.is_checkpoint
    # The share of a node that was lost may be missing from one.
    last = alike[-_PEERS:]
    return [it for it in last if not it.ranked_writers or it.writers == max(other.writers for other in last)]


def _doubt_about_the_first(save: Save) -> str:
    """Why a save with none before it to compare with seems incomplete, or else ""."""
    if not (save.tick and save.is_checkpoint) or "DCP metadata" in save.holds:
        return ""
    if save.uses_optimizer and "optimizer" not in save.holds:
        return "it was the first, and had no optimizer state yet"
    if 0 < save.ranked_writers < save.world_size:
        return f"only {save.ranked_writers} of {save.world_size} ranks had written their files"
    return ""


def _how_well_known(save: Save) -> tuple[int, bool, int, bool]:
    """A sort key for two descriptions of one save. The greater rests on more reports."""
    return save.writers, save.modified_ns > 0, save.work, save.is_settled


def _sum_of(shares: list[Save]) -> Save:
    """Add up the nodes' shares of one save."""
    shares.sort(key=lambda it: (not it.is_checkpoint, not it.entries, "weights" not in it.holds, it.first_rank))
    main, writing = shares[0], [share for share in shares if share.state_files]
    entries = tuple(dict.fromkeys(name for it in shares if it.folder == main.folder for name in it.entries))
    is_examined = all(share.modified_ns for share in writing)
    return replace(
        main,
        step=max((share.step for share in shares if share.step is not None), default=None),
        entries=entries[:MAX_ENTRIES],
        holds=main.holds.union(*(share.holds for share in shares)),
        is_new_folder=any(share.is_new_folder and share.name == main.name for share in shares),
        is_reused=any(share.is_reused for share in shares),
        work=sum(share.work for share in shares),
        is_irreversible=any(share.is_irreversible for share in shares),
        kinds=frozenset(sorted(main.kinds.union(*(share.kinds for share in shares)))[:MAX_KINDS]),
        ranked_writers=sum(share.ranked_writers for share in shares),
        parts=sum(share.parts for share in shares),
        writers=sum(share.writers for share in shares),
        state_files=sum(share.state_files for share in shares),
        modified_ns=max(share.modified_ns for share in shares) if is_examined else 0,
        flaw=max(share.flaw for share in shares),
        is_settled=all(share.is_settled for share in writing or shares),
        is_late=all(share.is_late for share in shares),
    )
