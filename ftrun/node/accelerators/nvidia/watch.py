"""The memory and the health of a job's NVIDIA GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

from ftrun.node.accelerators.gpu_memory import MemoryLedger, job_on_gpus
from ftrun.node.accelerators.interface import GpuWatch, Held
from ftrun.node.accelerators.nvidia import nvml
from ftrun.node.accelerators.nvidia.nvml import Device
from ftrun.node.accelerators.nvidia.visible_gpus import in_cuda_order, select_visible
from ftrun.node.links import Link

_HARDWARE_XIDS = {
    46: "the GPU has stopped processing",
    48: "double-bit memory error",
    62: "internal micro-controller halt",
    64: "memory row remapping failure",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained memory error",
    109: "context switch timeout",
    110: "security fault",
    119: "GSP timeout",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered memory error",
    143: "initialisation error",
    **dict.fromkeys(range(144, 151), "NVLink error"),
    156: "resource retirement",
    158: "fatal timeout",
}
_DOUBLE_BIT, _CONTAINED = 48, 94
# With the other actions the GPU can go on being used, or can again once the ranks have ended.
_UNUSABLE_UNTIL = {1: "a reset", 2: "a reboot", 6: "a reset of its bus", 7: "a reboot"}
_DRAIN_P2P = 3  # passes once no process uses the GPU. If it stays, the GPU needs a reset


class NvidiaWatch(GpuWatch):
    """Watches the GPUs that the ranks get by local rank, and any that they are seen on. NVML must have been started."""

    def __init__(self, environ: Mapping[str, str], nproc: int) -> None:
        gpus = nvml.list_gpus()
        visible = select_visible(in_cuda_order(gpus, environ), environ)
        self.visible = len(visible)
        self._given = visible[:nproc]
        self._watched = list(self._given)
        self._xids = nvml.Xids(gpus)
        self._reported: dict[Device, list[int]] = {}  # Xids
        self._faults: dict[Device, str] = {}
        self._links = {(it, link): True for it in self._given if it.handle for link in nvml.links_that_are_up(it)}
        self._job: dict[int, int | None] = {}
        self._ledgers: dict[Device, MemoryLedger] = {}
        self._errors_at_start: dict[Device, int | None] = {}
        self._old_remapping_failures: set[Device] = set()  # the flag stays set for the GPU's whole life
        # Of hidden devices too, since a script may set CUDA_VISIBLE_DEVICES for itself.
        for device in (device for gpu in gpus if gpu.handle for device in gpu.instances or (gpu,)):
            self._errors_at_start[device] = nvml.uncorrectable_errors(device)
            if nvml.row_remapping_failed(device):
                self._old_remapping_failures.add(device)
            with contextlib.suppress(nvml.Error):
                self._ledgers[device] = MemoryLedger(device.label, nvml.usage(device))

    def label(self, local_rank: int) -> str | None:
        return self._given[local_rank].label if 0 <= local_rank < len(self._given) else None

    def note_users(self, pids: Collection[int]) -> None:
        """Note which processes are on each GPU, and start watching any GPU that the job's `pids` are seen on."""
        if not self._ledgers:
            return
        alive = set(pids)
        on_a_gpu: set[int] = set()
        for device, ledger in self._ledgers.items():
            listed = nvml.processes(device)
            ledger.note_running(listed)
            on_a_gpu.update(listed)
            # A process of the job, live or seen earlier, is on a GPU that no local rank was given.
            if device not in self._watched and not (alive | self._job.keys()).isdisjoint(listed):
                self._watched.append(device)
        self._job = job_on_gpus(self._job, alive, on_a_gpu)

    def held(self) -> list[Held]:
        """The job's GPUs that are not yet free for new ranks, each with the reason."""
        found = []
        for device, ledger in self._ledgers.items():
            # A GPU that no rank was given counts only if one of the job's processes is on it.
            if device not in self._watched:
                if self._job.keys().isdisjoint(nvml.processes(device)):
                    continue
                self._watched.append(device)
            try:
                if held := ledger.held(nvml.usage(device), self._job):
                    found.append(held)
                elif nvml.recovery_action(device) == _DRAIN_P2P:
                    found.append(Held(device.label, "it needs a reset, as its driver still asks for a drain"))
            except nvml.Error as error:
                # A lost GPU is not worth waiting for. `fault` reports it.
                if not nvml.means_lost(error):
                    found.append(Held(device.label, f"its memory cannot be read ({error})"))
        if not found:
            for ledger in self._ledgers.values():
                ledger.note_released()
        return found

    def fault(self) -> str | None:
        if not self._watched:
            return None
        errors = {device: nvml.uncorrectable_errors(device) for device in self._watched}  # before their Xids
        for device, xid in self._xids.drain():
            self._reported.setdefault(device, []).append(xid)
        for device in self._watched:
            if fault := self._faults.get(device) or self._examine(device, errors[device]):
                self._faults[device] = fault
                return f"GPU {device.label} {fault}"
        return None

    def links(self) -> dict[str, Link]:
        for (device, link), was_up in self._links.items():
            is_up = nvml.is_link_up(device, link)
            self._links[device, link] = was_up if is_up is None else is_up
        return {f"NVLink {link} of GPU {device.label}": Link(is_up) for (device, link), is_up in self._links.items()}

    def _examine(self, device: Device, errors: int | None) -> str | None:
        """What is wrong with this GPU, if anything. `errors` is its count of uncorrectable errors."""
        xids = self._reported.get(device, [])
        if _CONTAINED in xids:  # only the process that used that memory is harmed
            self._errors_at_start[device] = nvml.uncorrectable_errors(device)
            xids, errors = [xid for xid in xids if xid != _DOUBLE_BIT], None
        xids = self._reported[device] = [xid for xid in xids if xid in _HARDWARE_XIDS][-1:]
        reported = f"reported Xid {xids[0]} ({_HARDWARE_XIDS[xids[0]]})" if xids else None
        if nvml.is_lost(device):
            return reported or "is lost: it has fallen off the bus or needs a reset"
        if (action := nvml.recovery_action(device)) is not None:
            needs = f"needs {_UNUSABLE_UNTIL[action]}, its driver says" if action in _UNUSABLE_UNTIL else None
            return f"{reported} and {needs}" if needs and reported else needs
        if nvml.row_remapping_failed(device) and device not in self._old_remapping_failures:
            return "has uncorrectable memory errors in rows that it could not remap"
        # Errors from before the job were contained, or their memory was retired.
        before = self._errors_at_start.get(device)
        if not reported and before is not None and errors is not None and errors > before:
            return f"has uncorrectable memory errors ({errors - before} since the job started)"
        return reported
