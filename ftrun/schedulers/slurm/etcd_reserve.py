"""A node that waits to take the place of a lost member of the job's own etcd.

The lost member is removed before the reserve is added. So the quorum is two throughout, and the two members that are
left make it up even if the reserve never starts. Members are known by their index in the record.
"""

from __future__ import annotations

import time

from ftrun.schedulers.slurm.etcd_calls import EtcdCalls, encoded
from ftrun.schedulers.slurm.record import ETCD_MEMBERS, StepRecord

_LOST_AFTER_S = 15.0
_POLL_S = 2.0
_TURN_S = 30  # far longer than the calls that are made on the strength of it
_PREFIX = b"reserves/"
_TURN_KEY = encoded(_PREFIX + b"turn")


class Reserve:
    """Watches the members of the job's etcd, and adds this node to them when one is lost."""

    def __init__(self, record: StepRecord, index: int, calls: EtcdCalls) -> None:
        self._record, self._index, self._calls = record, index, calls
        self._peer_urls = [f"https://{peer}" for peer in record.peers]
        self._silent_since: dict[int, float] = {}
        self._has_applied = False  # before that, a member at this address is the one that this node lost

    def await_place(self) -> list[int]:
        """Returns the members, once this node has been added to them."""
        while True:
            time.sleep(_POLL_S)
            members = self._members_by_anyone()
            if self._has_applied and self._index in members:
                return sorted(members)
            healthy = self._probe(members)
            if self._has_vacancy(members, healthy) and self._take_turn(healthy[0]):
                self._fill_vacancy(members, healthy)

    def _members_by_anyone(self) -> dict[int, str]:
        # A node that is gone costs a timeout, so those that were silent are asked last.
        others = sorted(set(range(len(self._peer_urls))) - {self._index}, key=self._silent_since.__contains__)
        return next(filter(None, map(self._members, others)), {})

    def _members(self, asked: int) -> dict[int, str]:
        """The ids of etcd's members by their index, as the member `asked` lists them. Empty if it does not answer."""
        reply = self._calls.post(self._record.endpoints[asked], "cluster/member/list", {}) or {}
        return {self._peer_urls.index(member["peerURLs"][0]): member["ID"] for member in reply.get("members", ())}

    def _probe(self, members: dict[int, str]) -> list[int]:
        """Return the members that answer and have a leader, and note since when the others have been silent."""
        healthy = []
        for index in members:
            if self._calls.count(self._record.endpoints[index], _PREFIX) is None:
                self._silent_since.setdefault(index, time.monotonic())
            else:
                self._silent_since.pop(index, None)
                healthy.append(index)
        return healthy

    def _has_vacancy(self, members: dict[int, str], healthy: list[int]) -> bool:
        """Whether exactly two members are healthy, and any other has been silent for long enough to count as lost."""
        silences_s = (time.monotonic() - self._silent_since[index] for index in members if index not in healthy)
        return len(healthy) == ETCD_MEMBERS - 1 and all(silence_s > _LOST_AFTER_S for silence_s in silences_s)

    def _take_turn(self, asked: int) -> bool:
        """Try to become the one reserve that may act.

        A turn only ever expires, so its holder also has time to start.
        """
        endpoint, me = self._record.endpoints[asked], encoded(b"%d" % self._index)
        lease = self._calls.post(endpoint, "lease/grant", {"TTL": _TURN_S})
        if lease is None:
            return False
        claim = {"request_put": {"key": _TURN_KEY, "value": me, "lease": lease["ID"]}}
        is_free = {"key": _TURN_KEY, "target": "CREATE", "create_revision": 0}
        is_mine = {"key": _TURN_KEY, "target": "VALUE", "value": me}
        replies = (
            self._calls.post(endpoint, "kv/txn", {"compare": [condition], "success": [claim]})
            for condition in (is_free, is_mine)
        )
        return any(reply and reply.get("succeeded") for reply in replies)

    def _fill_vacancy(self, members: dict[int, str], healthy: list[int]) -> None:
        """Remove the lost member, and add this node. If a call fails, the next round sees how far this got."""
        # That member has just applied our turn, and so all that another reserve did before it.
        if self._members(healthy[0]) != members:
            return
        endpoint = self._record.endpoints[healthy[0]]
        for lost in members.keys() - healthy:
            if self._calls.post(endpoint, "cluster/member/remove", {"ID": members[lost]}) is None:
                return
        self._has_applied = True
        self._calls.post(endpoint, "cluster/member/add", {"peerURLs": [self._peer_urls[self._index]]})
