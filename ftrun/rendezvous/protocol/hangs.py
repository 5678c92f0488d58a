"""Judging a world that stands still: is there proof of a hang, and whose is it?"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ftrun.rendezvous.protocol.records import Cause, Member, Position, RankState, Stall, detail, line
from ftrun.words import rank_ranges, some_of

MAX_STACKS_SHOWN = 4
MAX_WAITS_SHOWN = 6
_SLOWER_BY, _SPREADS = 1.2, 4.5
_ENDS_FOR_ALL_AT_ONCE = ("all", "_all", "barrier", "reduce_scatter", "_reduce_scatter")


@dataclass(frozen=True)
class _Rank:
    """One rank of a stalled node, together with that node's report."""

    state: RankState
    member: Member
    stall: Stall
    is_gpu_behind: bool = False  # it has queued a collective that only the others' GPUs have started

    @property
    def number(self) -> int:
        return self.state.rank

    @property
    def waits(self) -> list[Position]:
        """The rank's position in each group in which it waits for others."""
        if self.state.condition in ("stopped", "left") or self.is_gpu_behind:
            return []
        return [position for position in self.state.positions if position.waiting_in]

    @property
    def waits_only_for_messages(self) -> bool:
        return bool(self.waits) and all(position.is_p2p for position in self.waits)

    @property
    def is_live(self) -> bool:
        """Whether the rank is running, or is stuck on its way out."""
        return self.state.condition == "running" or (self.state.condition == "left" and self.state.leaving)

    @property
    def world_size(self) -> int:
        return max((position.size for position in self.state.positions), default=0)

    @property
    def stack(self) -> str:
        index, stacks = self.state.stack, self.stall.stacks
        return stacks[index] if index is not None and index < len(stacks) else ""


def _has_started(position: Position) -> bool:
    return position.on_gpu == "started"


def _is_gpu_behind(state: RankState, started: Collection[tuple[str, int]]) -> bool:
    """Whether this rank's GPU has started nothing, though another GPU has started a collective that it queued."""
    is_missed = any(at.on_gpu and not at.is_p2p and (at.group, at.sequence) in started for at in state.positions)
    return is_missed and not any(map(_has_started, state.positions))


class Standstill:
    """Who waits for whom, from the nodes' reports of their stalls."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.stalls = [member.stall for member in members if member.stall]
        reports = [(state, member, member.stall) for member in members if member.stall for state in member.stall.ranks]
        started = {(at.group, at.sequence) for state, _, _ in reports for at in state.positions if _has_started(at)}
        self.ranks = [_Rank(*report, _is_gpu_behind(report[0], started)) for report in reports]
        self.everywhere = len(self.stalls) == len(members)
        self.joining = any(rank.state.joining for rank in self.ranks)
        self.waiting: dict[str, list[tuple[_Rank, Position]]] = defaultdict(list)  # by group
        for rank in self.ranks:
            for position in rank.waits:
                self.waiting[position.group].append((rank, position))
        claims = Counter((at.group, at.size, rank.world_size) for rank in self.ranks for at in rank.state.positions)
        # Ranks that have split into several worlds use the same names in each, so nothing shows who is whose peer.
        self.is_ambiguous = any(count > size for (_, size, _), count in claims.items())

    def awaited(self, rank: _Rank) -> list[tuple[_Rank, Position, Position]]:
        """The waits that this rank holds up, one for each group.

        Each is a tuple of a waiting rank, that rank's position, and this rank's own position.
        """
        if not rank.state.positions and self.everywhere:
            # It stopped before its first report. Only a group of all ranks is sure to include it.
            firsts = (waiters[0] for waiters in self.waiting.values())
            return [(waiter, theirs, theirs) for waiter, theirs in firsts if theirs.size == len(self.ranks)]
        held_up = [own for own in rank.state.positions if own.group in self.waiting and own not in rank.waits]
        waits = [(*self.waiting[own.group][0], own) for own in held_up]
        # Names start again from "0" when the others form a new, smaller world.
        return [wait for wait in waits if wait[1].size == wait[2].size and wait[0].world_size == rank.world_size]

    def absent(self) -> list[_Rank]:
        """The ranks that others wait for, the likeliest culprit first.

        A rank that is itself waiting in another group only passes the wait on, so it is left out.
        """
        missed = [rank for rank in self.ranks if not rank.waits and (self.awaited(rank) or not rank.state.positions)]
        if not self.waiting:
            stopped = [rank for rank in self.ranks if rank.state.condition == "stopped"]
            missed = stopped or [rank for rank in missed if self.joining and not rank.state.joining]
        return sorted(
            missed, key=lambda rank: (rank.state.condition in ("failed", "left"), rank.is_gpu_behind, rank.number)
        )

    def mismatch(self) -> list[_Rank]:
        """If all ranks of a group wait at the same count but in different collectives, return the minority."""
        for waiters in self.waiting.values():
            by_operation: dict[str, list[_Rank]] = defaultdict(list)
            for rank, position in waiters:
                by_operation[position.waiting_in].append(rank)
            whole = len(waiters) == waiters[0][1].size and len({position.sequence for _, position in waiters}) == 1
            if whole and len(by_operation) > 1 and not any(position.is_p2p for _, position in waiters):
                return min(by_operation.values(), key=lambda ranks: (len(ranks), min(rank.number for rank in ranks)))
        return []


def judge(members: Sequence[Member]) -> Cause | str | None:
    """Return a Cause if the job must restart, a diagnosis to show if the standstill may be healthy, or else None."""
    still = Standstill(members)
    if not still.stalls or any(rank.state.condition == "debugged" for rank in still.ranks):
        return None
    if not any(rank.is_live for rank in still.ranks):
        return None  # the scheduler has suspended the job
    # A node that shows nothing may be at work, unless ranks elsewhere stand still for it.
    awaiting = any(rank.stall.overdue and rank.is_live for rank in still.ranks)
    if still.everywhere and awaiting and all(stall.overdue or stall.blank for stall in still.stalls):
        quiet_s = min((rank.stall.quiet_s for rank in still.ranks if rank.is_live), default=0)
        return Cause(kind="hang", summary=f"no rank has made progress for {quiet_s:.0f} s (--hang-timeout)")
    if not still.is_ambiguous and (cause := _proof(still)):
        return cause
    # With no proof, the user is shown a diagnosis, once every node has had the time to read its ranks' stacks.
    looked = all(rank.stack or rank.state.condition != "running" or rank.stall.stacks for rank in still.ranks)
    if still.everywhere and looked and (still.waiting or any(stall.stacks for stall in still.stalls)):
        advice = "this may be healthy, so ftrun waits; --hang-timeout would restart the job instead"
        return detail("\n".join(["no rank has made progress for over a minute", *_diagnosis(still), advice]))
    return None


def _proof(still: Standstill) -> Cause | None:
    """The cause of the hang, if the reports prove that the wait can never end.

    There are three proofs: others wait for a rank that is stopped, others wait for a rank that has left (in a
    collective or in init_process_group), or the ranks of a group are in different collectives.
    """
    for absent in still.absent():
        for waiter, waiter_at, absent_at in still.awaited(absent):
            if absent.state.stopped_long and waiter.stall.long:
                return _blaming(absent, "has been stopped for a minute while the others wait for it")
            if absent.state.condition == "left" and _waits_in_vain(still, waiter, waiter_at, absent_at):
                return _blaming(absent, f"has left while the others wait for it in {waiter_at.waiting_in}")
    leavers = [rank for rank in still.ranks if rank.state.condition == "left"]
    others = [rank for rank in still.ranks if rank.state.condition != "left"]
    all_join = others and all(rank.state.joining and not rank.state.positions and rank.stall.long for rank in others)
    # A rank has left without ever joining a group, and all others have waited for it in init_process_group for long.
    if leavers and all_join and still.everywhere and not leavers[0].state.positions:
        return _blaming(leavers[0], "has left while the others wait for it in init_process_group")
    if (odd := still.mismatch()) and all(rank.stall.long for rank in still.ranks if rank.waits):
        return _blaming(odd[0], f"is in {odd[0].waits[0].waiting_in} while the others are in another collective")
    return None


def _waits_in_vain(still: Standstill, waiter: _Rank, waiter_at: Position, leaver_at: Position) -> bool:
    """Whether this wait for a rank that has left can never end."""
    # A receive may have been posted long ahead, by a rank that is still at work.
    may_be_at_work = any(it.waits_only_for_messages for it in still.ranks if it is not waiter)
    have_all_left = still.everywhere and all(it.state.condition == "left" for it in still.absent())
    awaits_only_leavers = have_all_left and not may_be_at_work
    # A leaver's count may be a moment old, and it may have done its part of a gather or a broadcast.
    has_not_entered = leaver_at.entered < waiter_at.entered and not waiter_at.is_p2p
    if has_not_entered and (awaits_only_leavers or waiter_at.waiting_in.startswith(_ENDS_FOR_ALL_AT_ONCE)):
        return True
    # Sends and receives skew the counts. Then it takes a minute, with nobody else to wait for.
    return waiter.stall.long and awaits_only_leavers


def _blaming(rank: _Rank, what: str) -> Cause:
    summary = line(f"rank {rank.number} ({rank.member.node}) {what}")
    return Cause(kind="hang", summary=summary, member=rank.member.id, node=rank.member.node, rank=rank.number)


def blame_leaver(cause: Cause, still: Standstill) -> Cause | None:
    """Blame a rank that left early, if there is one. This is for when every failure was a lost connection."""
    leavers = [rank for rank in still.ranks if rank.state.condition == "left" or rank.state.leaving]
    if not leavers:
        return None
    leaver = min(leavers, key=lambda rank: rank.state.leaving)
    what, status = ("closed its connections", None) if leaver.state.leaving else ("exited with code 0", 0)
    advice = "give all ranks the same number of steps, or end the script with a barrier"
    early = _blaming(leaver, f"{what} while the others still had data to exchange with it, so they failed; {advice}")
    return replace(early, kind="crash", status=status, at=cause.at, followers=cause.followers + 1)


def blame_absentee(cause: Cause, still: Standstill) -> Cause:
    """Return the cause of a hang or a timeout with a diagnosis, and naming the rank that the others waited for.

    A timeout is reported by its victims. The culprit shows only in where the ranks stood before they were killed.
    """
    report = detail("\n".join(_diagnosis(still)))
    if cause.kind == "hang" and cause.rank is not None:
        return replace(cause, diagnosis=report)
    absent = [rank for rank in still.absent() if rank.state.condition != "failed"]
    if not (culprits := absent or still.mismatch()):
        return replace(cause, diagnosis=report, member="")
    awaited = still.awaited(culprits[0])
    place = awaited[0][1].waiting_in if awaited else "init_process_group" if still.joining and absent else ""
    what = f"never arrived at {place}" if place else "is stuck" if absent else "took another path"
    if culprits[0].is_gpu_behind:
        what = f"has a stuck GPU, which never started {place}"
    guilty = _blaming(culprits[0], what)
    effect = cause.summary if cause.kind == "hang" else f"rank {cause.rank} timed out waiting"
    summary = line(f"{guilty.summary}; {effect}")
    return replace(guilty, kind=cause.kind, summary=summary, detail=cause.detail, diagnosis=report, at=cause.at)


def _diagnosis(still: Standstill) -> list[str]:
    """Lines for the user that say which ranks wait in which collective, and where the missing ranks are."""
    waits: dict[tuple[str, int, str], list[int]] = defaultdict(list)
    for group, waiters in still.waiting.items():
        for rank, position in waiters:
            waits[group, 0 if position.is_p2p else position.sequence, position.waiting_in].append(rank.number)
    lines = [
        f"{rank_ranges(ranks)}: waiting in {operation}, {f'collective {sequence} of ' * bool(sequence)}group {group}"
        for (group, sequence, operation), ranks in sorted(waits.items())[:MAX_WAITS_SHOWN]
    ]
    if len(waits) > MAX_WAITS_SHOWN:
        lines.append(f"other ranks wait in {len(waits) - MAX_WAITS_SHOWN} more collectives")
    absent = still.absent()
    waiting_on_gpus = [position.on_gpu for rank in still.ranks for position in rank.waits if position.on_gpu]
    # All ranks have queued the same collective, and no GPU is known to have started it.
    if waiting_on_gpus and "started" not in waiting_on_gpus and not absent and not still.mismatch():
        lines.append("no rank is missing, so a GPU or a link may be stuck; TORCH_NCCL_ENABLE_TIMING=1 shows which GPU")
    alike: dict[tuple[str, str], list[_Rank]] = defaultdict(list)
    for rank in absent or still.ranks:
        alike[rank.state.condition, rank.stack].append(rank)
    for (condition, stack), ranks in sorted(alike.items(), key=lambda pair: len(pair[1]))[:MAX_STACKS_SHOWN]:
        notes = ["never arrived"] * bool(absent and still.waiting) + [condition] * (condition != "running")
        if notes or stack:
            nodes = some_of(dict.fromkeys(rank.member.node for rank in ranks))
            lines.append(f"{rank_ranges(rank.number for rank in ranks)} ({nodes}): {', '.join(notes) or 'at'}")
            lines += [f"    {frame}" for frame in stack.splitlines()]
    for rank in [rank for rank in still.ranks if rank.state.in_flight][:MAX_STACKS_SHOWN]:
        lines.append(f"rank {rank.number} ({rank.member.node}) is handling {rank.state.in_flight}")
    if len(alike) > MAX_STACKS_SHOWN:
        lines.append(f"{len(alike) - MAX_STACKS_SHOWN} more stacks are in the log folders")
    return lines


def slow_ranks(members: Sequence[Member]) -> str:
    """A sentence that names the ranks that are steadily slower than the rest, or else "".

    A slow rank shows as one that waits far less in collectives than the others do.
    """
    if not all(member.waiting_percent and member.seat for member in members):
        return ""
    shares = {
        (member.seat.first_rank + index, member.node): percent
        for member in members
        if member.seat
        for index, percent in enumerate(member.waiting_percent)
    }
    samples, usual = min(member.waiting_samples for member in members), sorted(shares.values())[len(shares) // 2]
    slow = [rank for rank, percent in shares.items() if _is_slower(percent, usual, samples)]
    if not slow or len(slow) > max(1, len(shares) // 4):
        return ""
    who = f"{rank_ranges(rank for rank, _ in slow)} ({some_of(dict.fromkeys(node for _, node in slow))})"
    return f"{who}: steadily slower than the rest, who spend {usual}% of their time waiting"


def _is_slower(percent: int, usual_percent: int, samples: int) -> bool:
    """Whether a rank that waits for `percent` of its time is slower than one that waits for `usual_percent`.

    A rank is at work whenever it does not wait. The shares are sampled, so the gap must be too large for chance.
    """
    own, usual = percent / 100, usual_percent / 100
    spread = math.sqrt((own * (1 - own) + usual * (1 - usual)) / max(samples, 1))
    return usual - own > _SPREADS * spread and 1 - own > _SLOWER_BY * (1 - usual)
