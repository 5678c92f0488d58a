"""Which nodes a generation uses, and in what order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ftrun.rendezvous.protocol.records import JobConfig, Member, Seat


def usable_count(available: int, config: JobConfig) -> int:
    """The size of the largest world that so many nodes allow, or 0."""
    count = min(available, config.max_nodes) // config.node_multiple * config.node_multiple
    return count if count >= config.min_nodes else 0


def choose(
    candidates: Sequence[Member], count: int, last: Mapping[str, Seat], left_out: Collection[str] = ()
) -> list[Member]:
    """The `count` soundest candidates, in the order of their ranks.

    Members that had a seat in the `last` roster keep their places where they can, and newcomers fill the gaps.
    """
    veterans = sorted(
        (member for member in candidates if member.id in last), key=lambda veteran: last[veteran.id].group_rank
    )
    newcomers = sorted((member for member in candidates if member.id not in last), key=_natural_order)
    by_soundness = sorted(veterans + newcomers, key=lambda it: (it.id in left_out, bool(it.trouble), bool(it.doubt)))
    taken = {member.id for member in by_soundness[:count]}
    veterans, newcomers = ([member for member in some if member.id in taken] for some in (veterans, newcomers))
    if {member.node_rank for member in veterans + newcomers} == set(range(count)):
        return sorted(veterans + newcomers, key=_natural_order)
    places = {last[member.id].group_rank: member for member in veterans if last[member.id].group_rank < count}
    if len(places) < len(veterans):
        return veterans + newcomers  # the world has shrunk, so some ranks must move; keep their order at least
    for member in list(newcomers):
        # A replacement takes the place that its --node-rank names, if that is free.
        if last and member.node_rank is not None and member.node_rank < count and member.node_rank not in places:
            places[member.node_rank] = member
            newcomers.remove(member)
    rest = iter(newcomers)
    return [places.get(index) or next(rest) for index in range(count)]


def seats_of(members: Sequence[Member]) -> tuple[Seat, ...]:
    """Give these members their seats, numbering the ranks in this order."""
    role_sizes: Counter[str] = Counter()
    for member in members:
        role_sizes[member.role] += member.nproc
    seats, ranks_before, role_ranks_before = [], 0, Counter[str]()
    is_ring = len(members) > 1 and all(member.peer for member in members)
    for index, member in enumerate(members):
        seats.append(
            Seat(
                member=member.id,
                node=member.node,
                group_rank=index,
                first_rank=ranks_before,
                nproc=member.nproc,
                first_role_rank=role_ranks_before[member.role],
                role_size=role_sizes[member.role],
                copies_to=members[(index + 1) % len(members)].peer if is_ring else None,
                copies_from=members[index - 1].peer if is_ring else None,
            )
        )
        ranks_before += member.nproc
        role_ranks_before[member.role] += member.nproc
    return tuple(seats)


def _natural_order(member: Member) -> tuple[bool, int, str, str]:
    """A sort key: by --node-rank, and then by name, with n2 before n10."""
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(12), member.node)
    return member.node_rank is None, member.node_rank or 0, name, member.id
