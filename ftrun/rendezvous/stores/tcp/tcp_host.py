"""The job's records as the TCPStore's host keeps them. It takes messages and sends messages, and does no I/O itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ftrun.rendezvous.stores.contract import NO_PLAN
from ftrun.rendezvous.stores.tcp.tcp_messages import (
    Alive,
    Answer,
    Beat,
    CurrentPlan,
    Expired,
    Goodbye,
    Hello,
    Publish,
    ReadSeats,
    ReplacePlan,
    ToHost,
    ToMember,
    TurnedAway,
)


@dataclass
class _Guest:
    member_id: str
    ttl_s: float
    silent_s: float = 0.0


class Host:
    def __init__(
        self,
        job_id: str,
        send: Callable[[str, ToMember], None],
        discard_box: Callable[[str], None],
        member_changed: Callable[[str, bytes | None], None],
    ) -> None:
        self._job_id = job_id
        self._send = send
        self._discard_box = discard_box
        self._member_changed = member_changed
        self.guests: dict[str, _Guest] = {}  # by box
        self.members: dict[str, bytes] = {}
        self.closing = False
        self._plan = CurrentPlan(NO_PLAN, None)
        self._plans_written = 0
        self._plan_left_s: float | None = None
        self._roster: str | None = None
        self._seats: dict[str, bytes] = {}

    @property
    def job_is_over(self) -> bool:
        return self._plan_left_s is not None

    def receive(self, message: ToHost) -> None:
        if isinstance(message, Hello):
            self._greet(message)
            return
        guest = self.guests.get(message.box)
        if guest is None:
            if isinstance(message, Beat):
                self._send(message.box, Expired())
            return
        guest.silent_s = 0.0
        match message:
            case Beat():
                self._send(message.box, Alive())
            case Publish():
                self.members[guest.member_id] = message.member
                self._member_changed(guest.member_id, message.member)
            case Goodbye():
                self._drop(message.box)
            case ReplacePlan():
                self._send(message.box, Answer(message.call, written=self._replace_plan(message)))
            case ReadSeats():
                seats = self._seats if message.roster == self._roster else {}
                if message.only_own:
                    seats = {guest.member_id: seats[guest.member_id]} if guest.member_id in seats else {}
                self._send(message.box, Answer(message.call, seats=dict(seats)))

    def tick(self, passed_s: float) -> None:
        """Time is counted in ticks, so that a host which was suspended blames nobody for the silence."""
        for box, guest in list(self.guests.items()):
            if guest.silent_s >= guest.ttl_s:
                self._drop(box)
            guest.silent_s += passed_s
        if self._plan_left_s is not None:
            if self._plan_left_s <= 0:
                self._set_plan(CurrentPlan(NO_PLAN, None), None)
            else:
                self._plan_left_s -= passed_s

    def _greet(self, hello: Hello) -> None:
        # A newcomer after the verdict belongs to the next job on this port, whatever its id.
        ending = self.closing or self.job_is_over
        if hello.job_id != self._job_id or (ending and not hello.returning):
            self._send(hello.box, TurnedAway(self._job_id, ending))
            return
        for box in [box for box, guest in self.guests.items() if guest.member_id == hello.member_id]:
            del self.guests[box]  # its earlier connection; the member stays
        self.guests[hello.box] = _Guest(hello.member_id, hello.ttl_s)
        self._send(hello.box, self._plan)

    def _drop(self, box: str) -> None:
        guest = self.guests.pop(box)
        self._discard_box(box)
        if self.members.pop(guest.member_id, None) is not None:
            self._member_changed(guest.member_id, None)

    def _replace_plan(self, request: ReplacePlan) -> bool:
        if request.version != self._plan.version:
            return False
        if request.expire_s is not None:
            self._roster, self._seats = None, {}
        elif request.seats is not None:
            self._roster, self._seats = request.roster, request.seats
        self._plans_written += 1
        self._set_plan(CurrentPlan(self._plans_written, request.plan), request.expire_s)
        return True

    def _set_plan(self, plan: CurrentPlan, left_s: float | None) -> None:
        self._plan, self._plan_left_s = plan, left_s
        for box in self.guests:
            self._send(box, plan)
