"""What every part of an agent may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ftrun.agent.clock import Clock
from ftrun.agent.delivery import Delivery
from ftrun.agent.own_member import OwnMember
from ftrun.agent.reporting.reporter import Reporter
from ftrun.node.offloop import OffLoop
from ftrun.node.processes.children import Children
from ftrun.rendezvous.protocol.records import Plan
from ftrun.settings import Settings


@dataclass(frozen=True)
class AgentContext:
    settings: Settings
    me: OwnMember
    clock: Clock
    reporter: Reporter
    delivery: Delivery
    children: Children
    logs: OffLoop  # for whatever touches the log folder
    current_plan: Callable[[], Plan | None]  # of our job; the store client holds it
    stop_is_coming: Callable[[], bool]  # a signal has arrived, and is not handled yet
