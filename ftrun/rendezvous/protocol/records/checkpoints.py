"""Records about checkpoints: what each node sees and loads, and what the leader orders it to move."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from ftrun.rendezvous.protocol.records.fields import MAX_LISTED, Count, Line, Positive, Record, Word

Resumed = Literal["", "read", "unsure", "no"]


class Checkpoint(Record, frozen=True, kw_only=True):
    """One checkpoint, in the terms in which nodes compare what they see."""

    name: Line  # relative to its folder
    order: tuple[int, ...] = ()  # its place in its series; the greater is the newer
    stamp: Word = ""  # tells one content from the next under a name that is overwritten
    series: int = 0  # identifies its series; orders compare only within one
    folder: Line = ""  # empty for --checkpoint-dir
    step: int | None = None
    mark: int | None = None  # a digest of the script's own counters, where `order` is ftrun's count of steps
    is_remote: bool = False  # it went to a bucket or the like, so it counts only as progress


class Listing(Record, frozen=True, kw_only=True):
    """One node's look at its checkpoint folder."""

    whole: Annotated[tuple[Checkpoint, ...], Meta(max_length=MAX_LISTED)] = ()  # newest first
    late: Count = 0  # how many at the head of `whole` were begun only after the failure
    ours: Count = 0  # how many at the head of `whole` this job wrote
    saved: Checkpoint | None = None  # the last that the generation completed in time, whether it is still there or not
    foreign: bool = False  # another live job owns the folder
    emptied: bool = False  # the folder is the one that held checkpoints, so none there means that they were taken
    writer: Word = ""  # another member of this job that owns the folder, and seems to be alive
    ledger_serial: int = 0  # the digest of the plan's ledger when the node looked
    torn: Line = ""  # the first thing that must be set aside, and why
    is_provisional: bool = False  # `whole` may change once `torn` has been undone
    refusal: Line = ""  # why no generation may start from what is there
    unrecognised: bool = False  # the folder holds what sounds like checkpoints, but none was recognised
    error: Line = ""  # why the node could not look
    settled: Count = 0  # the last Settlement.number that it carried out


class Loads(Record, frozen=True, kw_only=True):
    """What a node's ranks have loaded, in a generation that has a checkpoint to resume from."""

    read: Line = ""  # that checkpoint or another name for it, once a rank has read it
    other: Line = ""  # some other state that a rank has loaded
    blind: bool = False  # they may have loaded something that ftrun could not see
    training: bool = False  # they have begun to train or to save
    held: Line = ""  # a save of this job that a rank waits to overwrite or delete


class Settlement(Record, frozen=True, kw_only=True):
    """The leader's order to set aside whatever is torn or newer than `keep`, or else to write snapshots to disk."""

    number: Positive
    keep: Line | None
    newest: Line | None = None  # a node that sees beyond this knows more than the order did, and moves nothing
    rejection: bool = False  # the checkpoint after `keep` could not be decoded
    persist: bool = False  # instead, write the snapshots in memory to disk
    absent: Annotated[tuple[Word, ...], Meta(max_length=MAX_LISTED)] = ()  # and the copies of these members' too
