"""The accelerator interface on ROCm. It watches memory, and knows of no faults."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ftrun.node.accelerators.amd import kfd
from ftrun.node.accelerators.gpu_memory import MemoryLedger, job_on_gpus
from ftrun.node.accelerators.interface import Accelerators, GpuWatch, Held


class AmdGpus(Accelerators):
    tool = "amd-smi"
    visible_variable = "HIP_VISIBLE_DEVICES"
    may_be_for_graphics = True

    def __init__(self, environ: Mapping[str, str], root: Path) -> None:
        super().__init__(environ)
        self._visible = kfd.select_visible(kfd.list_gpus(root), environ)

    def count(self) -> int:
        return len(self._visible)

    def pci_addresses(self) -> list[str]:
        return [gpu.pci_address for gpu in self._visible]

    def watch(self, nproc: int) -> GpuWatch:
        return AmdWatch(self._visible, nproc)


class AmdWatch(GpuWatch):
    """Waits for a rank's GPU only once something has computed there, because a desktop's memory comes and goes."""

    def __init__(self, gpus: Sequence[kfd.AmdDevice], nproc: int) -> None:
        self._given = gpus[:nproc]
        self._gpus, self.visible = gpus, len(gpus)
        self._baselines = {gpu: gpu.usage() for gpu in gpus}
        self._ledgers: dict[kfd.AmdDevice, MemoryLedger] = {}
        self._job: dict[int, int | None] = {}

    def label(self, local_rank: int) -> str | None:
        return self._gpus[local_rank].label if self._ledgers and 0 <= local_rank < self.visible else None

    def note_users(self, pids: Collection[int]) -> None:
        on_a_gpu: set[int] = set()
        for gpu, baseline in self._baselines.items():
            listed = gpu.processes()
            on_a_gpu.update(listed)
            is_in_use = gpu in self._given and listed.keys() - baseline.bytes_by_pid.keys()  # in whatever namespace
            if gpu in self._ledgers or is_in_use or not listed.keys().isdisjoint(pids):
                self._ledgers.setdefault(gpu, MemoryLedger(gpu.label, baseline)).note_running(listed)
        self._job = job_on_gpus(self._job, pids, on_a_gpu)

    def held(self) -> list[Held]:
        found = [held for gpu, ledger in self._ledgers.items() if (held := ledger.held(gpu.usage(), self._job))]
        if not found:
            for ledger in self._ledgers.values():
                ledger.note_released()
        return found
