"""The processes that torchrun would leave to finish, and that ftrun therefore signals only once they are idle."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ftrun.node.processes import tree
from ftrun.node.processes.activity import WorkWatch, sent_bytes
from ftrun.node.processes.rank import Rank

_ALIKE_CHARS = 30


class Spared:
    """The processes that a teardown does not signal at first, because they may be sending a checkpoint to a bucket.

    One kind is the ranks that failed first, which are waiting for their threads and running their exit handlers. Ranks
    that failed only because a peer was gone are not spared, as their handlers would wait for each other.

    The other kind is orphans, which a rank that has ended left behind. After a success all of them are spared. After a
    failure, when time counts, only those that have a connection open are.
    """

    def __init__(self, ranks: Sequence[Rank], job_pids: Sequence[int], number: int) -> None:
        self._number, self.work = number, WorkWatch()
        self.failing = failing_first(ranks) if job_pids else []
        in_ranks = tree.with_descendants(rank.child.pid for rank in ranks if rank.status is None)
        orphans = {pid for pid in job_pids if pid not in in_ranks}
        self.follows_a_success = all(rank.status == 0 for rank in ranks)
        self.pids = orphans if self.follows_a_success else _connected_among(orphans)
        self.has_orphans = bool(self.pids)
        self.pids.update(tree.with_descendants(rank.child.pid for rank in self.failing))

    def is_idle(self, job_pids: Collection[int], spinning: Collection[int]) -> bool:
        """Whether the spared processes have stopped working. It is False if there are none. Call it again and again."""
        self.pids = set(tree.with_descendants(self.pids.intersection(job_pids)))
        if self.failing and all(rank.spent or rank.status is not None for rank in self.failing):
            # The ranks themselves have nothing left to do, so their children count as orphans from here on.
            uploaders = _connected_among(self.pids - {rank.child.pid for rank in self.failing})
            tree.signal_each(self.pids - uploaders, self._number)
            self.pids, self.failing = uploaders, []
        return bool(self.pids) and not self.work.is_working(self.pids, spinning)

    def release(self) -> None:
        """Signal the spared processes after all."""
        tree.signal_groups(self.pids, self._number)
        self.pids, self.failing = set(), []


def failing_first(ranks: Sequence[Rank]) -> list[Rank]:
    """The live ranks that raised the same kind of error as the first to raise, or that called `sys.exit`."""
    errors = sorted((rank.raised for rank in ranks if rank.raised), key=lambda raised: raised.at)
    alike = [raised for raised in errors if raised.summary[:_ALIKE_CHARS] == errors[0].summary[:_ALIKE_CHARS]]
    return [rank for rank in ranks if rank.status is None and (rank.raised in alike or rank.lingers_with)]


def is_data_loader(pid: int) -> bool:
    return tree.status_of(pid).get("Name") == "pt_data_worker"


def _connected_among(pids: Collection[int]) -> set[int]:
    """The processes that have a connection open, or whose descendants have, together with their descendants.

    A DataLoader worker does not count, as it has only inherited its rank's connections.
    """
    families = (tree.with_descendants([pid]) for pid in pids if not is_data_loader(pid))
    return {pid for family in families if sent_bytes(family) for pid in family}
