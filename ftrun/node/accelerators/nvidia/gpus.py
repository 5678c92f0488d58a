"""The accelerator interface on NVML."""

from __future__ import annotations

from ftrun.node.accelerators.interface import Accelerators, GpuWatch
from ftrun.node.accelerators.nvidia import nvml
from ftrun.node.accelerators.nvidia.visible_gpus import in_cuda_order, select_visible
from ftrun.node.accelerators.nvidia.watch import NvidiaWatch


class NvidiaGpus(Accelerators):
    """NVIDIA's GPUs. A driver that is installed but does not start counts as having none."""

    def count(self) -> int:
        if not nvml.start():
            return 0
        try:
            return len(select_visible(nvml.list_gpus(), self._environ))
        finally:
            nvml.stop()

    def pci_addresses(self) -> list[str]:
        if not nvml.start():
            return []
        try:
            visible = select_visible(in_cuda_order(nvml.list_gpus(), self._environ), self._environ)
            return [nvml.pci_address(gpu) for gpu in visible]
        finally:
            nvml.stop()

    def watch(self, nproc: int) -> GpuWatch:
        return NvidiaWatch(self._environ, nproc) if nvml.start() else GpuWatch()
