"""Readings from the files of ROCm's kernel driver, and which of its GPUs a rank sees."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftrun.node.accelerators.gpu_memory import Usage

DRIVER_FOLDER = "sys/class/kfd/kfd"


@dataclass(frozen=True)
class AmdDevice:
    """One AMD GPU, with the files in which the driver tells of its memory."""

    label: str
    uuid: str
    pci_address: str
    used_file: Path
    processes_folder: Path
    driver_id: int

    def processes(self) -> dict[int, int | None]:
        """The memory that each process holds on this GPU, by pid. Every process has a file, so zeros are left out."""
        found: dict[int, int | None] = {}
        for path in self.processes_folder.glob(f"*/vram_{self.driver_id}"):
            with suppress(OSError, ValueError):  # it has just ended
                if size_bytes := int(path.read_text()):
                    found[int(path.parent.name)] = size_bytes
        return found

    def usage(self) -> Usage:
        sizes = self.processes()
        try:
            return Usage(int(self.used_file.read_text()), sizes)
        except (OSError, ValueError):  # a partition has no figure of its own
            return Usage(sum(size or 0 for size in sizes.values()), sizes)


def list_gpus(root: Path) -> list[AmdDevice]:
    """The GPUs in ROCm's order, without those that this process may not open. ROCm does not count those either."""
    gpus: list[AmdDevice] = []
    for node in sorted((root / DRIVER_FOLDER).glob("topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        with suppress(OSError, ValueError, KeyError):
            facts = {name: int(value) for name, value in map(str.split, (node / "properties").read_text().splitlines())}
            render, place = f"renderD{facts['drm_render_minor']}", facts["location_id"]
            if facts["simd_count"] and os.access(root / "dev/dri" / render, os.R_OK | os.W_OK):
                device = AmdDevice(
                    label=str(len(gpus)),
                    uuid=f"GPU-{facts.get('unique_id', 0):016x}",
                    pci_address=f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0",
                    used_file=root / "sys/class/drm" / render / "device/mem_info_vram_used",
                    processes_folder=root / DRIVER_FOLDER / "proc",
                    driver_id=int((node / "gpu_id").read_text()),
                )
                gpus.append(device)
    return gpus


def select_visible(gpus: Sequence[AmdDevice], environ: Mapping[str, str]) -> list[AmdDevice]:
    """The GPUs that a rank sees. ROCR_VISIBLE_DEVICES applies first, and then HIP's variable, or else CUDA's."""
    for_hip = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    return _chosen(_chosen(gpus, environ.get("ROCR_VISIBLE_DEVICES")), for_hip)


def _chosen(gpus: Sequence[AmdDevice], setting: str | None) -> list[AmdDevice]:
    """The GPUs that one such variable names. Its list ends at the first invalid entry."""
    if setting is None:
        return list(gpus)
    by_name = {name.lower(): gpu for index, gpu in enumerate(gpus) for name in (str(index), gpu.uuid)}
    chosen: list[AmdDevice] = []
    for entry in setting.split(","):
        if (gpu := by_name.get(entry.strip().lower())) is None or gpu in chosen:
            break
        chosen.append(gpu)
    return chosen
