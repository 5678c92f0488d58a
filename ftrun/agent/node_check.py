"""This node's part in --node-check."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence
from functools import partial

from ftrun.agent.context import AgentContext
from ftrun.agent.rank_specs import public_environment, reachable
from ftrun.node.offloop import OffLoop
from ftrun.node.ports import PortReservation
from ftrun.node.processes.children import Child
from ftrun.node.trials.messages import Result
from ftrun.node.trials.tester import SLACK_S, Tester
from ftrun.rendezvous.protocol import events, pairing
from ftrun.rendezvous.protocol.actions import TakePart
from ftrun.rendezvous.protocol.records import TesterOffer, Trial

_IMPORT_S = 180.0  # a first import of torch from a network file system is slow


class NodeCheck:
    """Runs this node's trials in a helper process, the tester.

    The tester stays for the whole job, without a GPU context, so that a check after a failure need not import torch.
    """

    def __init__(self, context: AgentContext) -> None:
        self._context, self._me, settings = context, context.me, context.settings
        self._is_wanted = settings.node_check and settings.rendezvous.store != "memory"
        self._calls = OffLoop("the node check")
        self._tester: Tester | None = None
        self._child: Child | None = None
        self._port: PortReservation | None = None
        self._gpus = 0

    async def prepare(self) -> None:
        """Start the tester if it is wanted and is not running. This comes before the node reports Ready."""
        is_alive = self._tester and self._tester.answers and self._child and not self._child.exited.done()
        if not self._is_wanted or is_alive:
            return
        self.close()
        try:
            self._tester = Tester(self._context.settings.command.python, public_environment(), self._spawn)
            imported = partial(self._tester.await_import, time.monotonic() + _IMPORT_S)
            result = await self._calls.call(imported, _IMPORT_S + SLACK_S)
        except OSError as error:
            result = Result(str(error))
        if result.error:
            self._is_wanted = False
            self.close()
            self._context.reporter.say(f"WARNING: {self._me.member.node} takes no part in --node-check: {result.error}")
        else:
            self._gpus = min(result.gpus, self._context.settings.nproc)
            self._offer()

    async def take_part(self, action: TakePart) -> Trial:
        """Run this node's trial of one round. Then offer a port for the next, or close a tester that is silent."""
        group, this_round = action.group, action.round
        host = reachable(group.address, self._context.settings.rendezvous)
        order = pairing.order_for(self._me.member.id, group, host, this_round.on_gpus, this_round.timeout_s)
        result = Result(error="its tester has ended")  # this stands if there is no tester
        if self._tester:
            try:
                result = await self._calls.call(partial(self._tester.carry_out, order), order.timeout_s + 3 * SLACK_S)
            except OSError as error:
                result = Result(str(error))
        if self._tester and self._tester.answers:
            self._offer()  # another port, so that a late partner cannot get into the next trial
        else:
            self.close()
        return pairing.trial_of(result, this_round.number, group.members, action.generation)

    def close(self) -> None:
        if self._child:
            self._child.send(signal.SIGKILL)
        self._tester = self._child = None
        self._me.report(events.TesterChanged(None))

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str], fd: int) -> None:
        with open(os.devnull, "r+b") as nowhere:
            null = nowhere.fileno()
            self._child = self._context.children.spawn(
                argv, env=env, stdin=null, stdout=null, stderr=null, pass_fds=[fd], helper=True
            )

    def _offer(self) -> None:
        """Reserve a new port for the next trial, and tell the leader that this node can take part."""
        if self._port:
            self._port.release()
        self._port = PortReservation(self._me.member.address)
        self._me.report(events.TesterChanged(TesterOffer(gpus=self._gpus, port=self._port.port)))
