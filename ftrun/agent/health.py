"""Is this node fit to run ranks? Its GPUs, and the site's own check."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection
from contextlib import suppress

from ftrun.agent.rank_specs import public_environment
from ftrun.agent.reporting.reporter import Reporter
from ftrun.errors import MachineError
from ftrun.node.accelerators.detect import detect_accelerators
from ftrun.node.accelerators.interface import GpuWatch
from ftrun.node.links import Link
from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.node.processes.children import Children
from ftrun.settings import Settings

DRIVER_TIMEOUT_S = 60.0
_QUIET_WAIT_S = 1.0
_POLL_S = 0.05


class NodeHealth:
    """Asks the GPU driver, always under a deadline because it can hang, and runs --health-check."""

    _gpus: GpuWatch

    def __init__(self, settings: Settings, children: Children, reporter: Reporter) -> None:
        self._settings, self._children, self._reporter = settings, children, reporter
        self._driver = OffLoop("the GPU driver")
        self.broken_gpu: str | None = None

    async def open(self) -> None:
        nproc = self._settings.nproc
        try:
            found = await self._driver.call(lambda: detect_accelerators(os.environ), DRIVER_TIMEOUT_S)
            self._gpus = await self._driver.call(lambda: found.watch(nproc), DRIVER_TIMEOUT_S)
        except NoAnswer as error:
            raise MachineError(f"{error}; check nvidia-smi or amd-smi on this node") from None
        if found.trouble:
            self._reporter.say(f"the job runs without a watch on this node's GPUs, as {found.trouble}")
        if 0 < self._gpus.visible < nproc and self._gpus.label(0):
            self._reporter.say(f"there are more ranks on this node ({nproc}) than GPUs ({self._gpus.visible})")

    def note_gpu_use(self) -> None:
        if not self._gpus.visible:
            self._reporter.say_once("cannot watch this node's GPUs, so a restart does not wait for their memory")

    def gpu_label(self, local_rank: int) -> str | None:
        return self._gpus.label(local_rank)

    async def note_users(self, pids: Collection[int], timeout_s: float) -> None:
        with suppress(NoAnswer):
            await self._driver.call(lambda: self._gpus.note_users(pids), timeout_s)

    async def gpu_fault(self) -> str | None:
        """What is wrong with this node's GPUs, if anything.

        A driver that is merely slow is no reason to stop the ranks.
        """
        with suppress(NoAnswer):
            self.broken_gpu = await self._driver.call(self._gpus.fault, DRIVER_TIMEOUT_S)
        return self.broken_gpu

    async def gpu_links(self, timeout_s: float) -> dict[str, Link]:
        """The state of the GPUs' links, by name. Raises NoAnswer if the driver hangs."""
        return await self._driver.call(self._gpus.links, timeout_s)

    async def await_gpus(self, node: str, now: Callable[[], float], abandon: Callable[[], bool]) -> str | None:
        """Wait until the last ranks' GPU memory is free.

        Returns what is wrong if it stays held, or if a GPU is broken.
        """
        timeout_s, began, told = self._settings.gpu_release_timeout_s, now(), set[str]()
        while not abandon():
            try:
                fault, held = await self._driver.call(
                    lambda: (self._gpus.fault(), self._gpus.held()), min(timeout_s, 10) + 1
                )
                problems = {holding.gpu: str(holding) for holding in held}
            except NoAnswer as error:
                fault, problems = None, {"": str(error)}
            if fault or not problems:
                self.broken_gpu = fault
                return fault
            if now() - began >= timeout_s:
                return f"{'; '.join(problems.values())} after {timeout_s:g} s (--gpu-release-timeout)"
            # A short wait is normal and is not mentioned. After that, name each GPU once.
            for gpu in problems.keys() - told if now() - began >= _QUIET_WAIT_S else ():
                self._reporter.say(f"waiting on {node} for {problems[gpu]}")
                told.add(gpu)
            await asyncio.sleep(_POLL_S)
        return None

    async def health_check(self) -> str | None:
        command, timeout_s = self._settings.health_check, self._settings.health_check_timeout_s
        fault = await self._children.run_shell(command, timeout_s, public_environment()) if command else None
        return fault and f"--health-check {fault}"
