"""The processes that torchrun would leave to finish, and that ftrun therefore signals only once they are idle."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ftrun.node.processes import tree
from ftrun.node.processes.activity import WorkWatch, sent_bytes
from ftrun.node.processes.rank import Rank


class Spared:
    """There are two kinds, and either may be sending a checkpoint to a bucket.

    The rank that raised first is waiting for its threads and running its exit handlers; its peers' handlers would
    only wait for each other. Orphans are what a rank that has ended left behind. After a success all of them are
    spared. After a failure, when time counts, only those that have a connection open are.
    """

    def __init__(self, ranks: Sequence[Rank], job_pids: Sequence[int], number: int) -> None:
        self._number, self._work = number, WorkWatch()
        first = min((rank for rank in ranks if rank.raised), key=_raised_at, default=None)
        self.raiser = first if first and first.status is None and job_pids else None
        in_ranks = tree.with_descendants(rank.child.pid for rank in ranks if rank.status is None)
        orphans = {pid for pid in job_pids if pid not in in_ranks}
        self.pids = orphans if all(rank.status == 0 for rank in ranks) else _connected_among(orphans)
        self.has_orphans = bool(self.pids)
        self.pids.update(tree.with_descendants([self.raiser.child.pid]) if self.raiser else ())

    def is_idle(self, job_pids: Collection[int], spinning: Collection[int]) -> bool:
        """Poll it. False if nothing is spared."""
        self.pids = set(tree.with_descendants(self.pids.intersection(job_pids)))
        if self.raiser and (self.raiser.spent or self.raiser.status is not None):
            # The rank itself has nothing left to do, so its children count as orphans from here on.
            uploaders = _connected_among(self.pids - {self.raiser.child.pid})
            tree.signal_each(self.pids - uploaders, self._number)
            self.pids, self.raiser = uploaders, None
        return bool(self.pids) and not self._work.is_working(self.pids, spinning)

    def release(self) -> None:
        tree.signal_groups(self.pids, self._number)
        self.pids, self.raiser = set(), None


def is_data_loader(pid: int) -> bool:
    return tree.status_of(pid).get("Name") == "pt_data_worker"


def _connected_among(pids: Collection[int]) -> set[int]:
    """With their parents and children. A DataLoader worker has only inherited its rank's connections."""
    families = (tree.with_descendants([pid]) for pid in pids if not is_data_loader(pid))
    return {pid for family in families if sent_bytes(family) for pid in family}


def _raised_at(rank: Rank) -> float:
    return rank.raised.at if rank.raised else 0.0
