"""At which steps a snapshot is taken: as often as it can be afforded, and when the agent or a signal asks for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ftrun.snapshots.slot import Slot
from ftrun.worker import heartbeat
from ftrun.worker.saving.pace import Pace
from ftrun.worker.saving.peers import Peers
from ftrun.worker.saving.requests import Request, Requests, timed


class Schedule:
    """All ranks call `after_step` at the same steps, and it has them all call `snapshot` at the same ones."""

    def __init__(self, peers: Peers, step: int, snapshot: Callable[[Request | None], None]) -> None:
        self._peers, self._snapshot = peers, snapshot
        self.pace = Pace(step)
        self._requests: Requests | None = None
        self.ranks_may_leave = self.has_lost_a_rank = False

    def take_requests(self, step: int) -> None:
        self._requests = self._requests or Requests(self._peers, step)

    def stop_requests(self) -> None:
        requests, self._requests = self._requests, None
        if requests:
            requests.close()

    def leave(self) -> None:
        """A script's own loop may end sooner on one rank. The others must then not wait for it."""
        if self.ranks_may_leave:
            self._peers.tell_greatest(True)

    def after_step(self, step: int, slots: Sequence[Slot], is_due: bool = False) -> None:
        """While the agent reads one of the `slots`, the other holds the only safe snapshot, so none is taken."""
        heartbeat(step)
        requests = self._requests
        if self.ranks_may_leave and (is_due or step >= self.pace.due_step or (requests and requests.is_due(step))):
            self.has_lost_a_rank = bool(self._peers.greatest(False, as_the_script=True)[0])
            if self.has_lost_a_rank:
                return
        request = requests.poll(step) if requests else None
        if not (request or is_due or step >= self.pace.due_step):
            return
        is_busy = slots and self._peers.greatest(any(slot.is_busy for slot in slots), as_the_script=True)[0]
        if is_busy and not request:
            self.pace.put_off(step)
            return
        with requests.saving() if requests else timed("saving_s"):
            self._snapshot(request)
        if requests and request:
            requests.hold(step, request)
            self.pace = Pace(step)
