"""At which steps a snapshot is taken: as often as it can be afforded, and when the agent or a signal asks for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ftrun.snapshots.slot import Slot
from ftrun.worker import heartbeat
from ftrun.worker.saving import meeting
from ftrun.worker.saving.pace import Pace
from ftrun.worker.saving.peers import Peers, scripts_timeout
from ftrun.worker.saving.requests import Request, Requests, timed

_PATIENCE_S = (3.0, 10.0, 30.0)  # for the other ranks, at each of the steps in a row to which some do not come


class Schedule:
    """All ranks call `after_step` at the same steps, and it has them all call `snapshot` at the same ones."""

    def __init__(self, peers: Peers, step: int, snapshot: Callable[[Request | None], None]) -> None:
        self._peers, self._snapshot = peers, snapshot
        self.pace = Pace(step)
        self._requests: Requests | None = None
        self.own_loop = ""  # its name, if it is a script's own, in which the ranks may take different steps
        self._last_met, self._meetings, self._misses = "", 0, 0

    @property
    def has_lost_a_rank(self) -> bool:
        return self._misses == len(_PATIENCE_S)

    def take_requests(self, step: int) -> None:
        self._requests = self._requests or Requests(self._peers, step)

    def stop_requests(self) -> None:
        requests, self._requests = self._requests, None
        if requests:
            requests.close()

    def _do_all_come_to(self, step: int) -> bool:
        """One that does not may be evaluating, or may be waiting for this rank in a collective of the script's."""
        place = f"{self.own_loop}/{self._meetings}/{step}"
        if not meeting.do_all_come(place, min(_PATIENCE_S[self._misses], scripts_timeout().total_seconds() / 4)):
            self._misses += 1
            return False
        meeting.forget(self._last_met)
        self._last_met, self._meetings, self._misses = place, self._meetings + 1, 0
        return True

    def after_step(self, step: int, slots: Sequence[Slot], is_due: bool = False) -> None:
        """While the agent reads one of the `slots`, the other holds the only safe snapshot, so none is taken."""
        heartbeat(step)
        requests = self._requests
        is_due = is_due or step >= self.pace.due_step
        if not (is_due or (requests and requests.is_due(step, self.pace.due_step))):
            return
        if self.own_loop and self._peers.size > 1 and not self._do_all_come_to(step):
            return
        request, is_busy = None, any(slot.is_busy for slot in slots)
        if requests:
            request, is_busy = requests.poll(step, is_busy)
        elif slots:
            is_busy = self._peers.on_any_rank(is_busy, as_the_script=True)
        if not (request or is_due):
            return
        if is_busy and not request:
            self.pace.put_off(step)
            return
        with requests.saving() if requests else timed("saving_s"):
            self._snapshot(request)
        if requests and request:
            requests.hold(step, request)
            self.pace = Pace(step)
