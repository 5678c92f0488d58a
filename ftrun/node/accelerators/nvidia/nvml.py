"""Readings from NVML. Importing this loads the binding, so do it only where there is a driver."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pynvml

# By name, so that a binding which is too old fails here and not in the middle of a job.
from pynvml import (
    NVML_DEVICE_MIG_ENABLE,
    NVML_FEATURE_DISABLED,
    NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
    NVML_NVLINK_MAX_LINKS,
    NVML_VOLATILE_ECC,
    NVMLError,
    nvmlDeviceGetComputeInstanceId,
    nvmlDeviceGetCount,
    nvmlDeviceGetFieldValues,
    nvmlDeviceGetGpuInstanceId,
    nvmlDeviceGetHandleByIndex,
    nvmlDeviceGetMaxMigDeviceCount,
    nvmlDeviceGetMemoryInfo,
    nvmlDeviceGetMigDeviceHandleByIndex,
    nvmlDeviceGetMigMode,
    nvmlDeviceGetName,
    nvmlDeviceGetNumaNodeId,
    nvmlDeviceGetNvLinkState,
    nvmlDeviceGetPciInfo,
    nvmlDeviceGetRemappedRows,
    nvmlDeviceGetTotalEccErrors,
    nvmlDeviceGetUUID,
    nvmlDeviceRegisterEvents,
    nvmlEventSetCreate,
    nvmlEventSetWait_v2,
    nvmlEventTypeXidCriticalError,
    nvmlInit,
    nvmlMemory_v2,
    nvmlShutdown,
)

from ftrun.node.accelerators.gpu_memory import Usage

Error: type[Exception] = NVMLError

_LOST = (15, 16)  # GPU_IS_LOST, RESET_REQUIRED
_UNAVAILABLE = (3, 4, 13, 25)  # NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND, ARGUMENT_VERSION_MISMATCH
_GRACE = re.compile(r"\bG[HB]\d00\b")  # for a driver that does not tell of NUMA nodes
_RECOVERY_ACTION = 230  # a field, from driver R565
_WHOLE_GPU = 0xFFFFFFFF
_MAX_EVENTS_PER_POLL = 1000


@dataclass(frozen=True, eq=False)
class Device:
    """A GPU, or one MIG instance of it. The handles are kept because one lost GPU can fail every later lookup."""

    label: str
    handle: Any  # None for a GPU that was lost before we first looked
    board: Any  # the handle of the whole GPU, which events and error counters need
    uuid: str = ""
    model: str = ""
    instances: tuple[Device, ...] = ()
    instance_ids: tuple[int, int] | None = None  # GPU instance, compute instance
    is_numa_node: bool = False  # the OS manages its memory, and keeps pages after a process has ended


def start() -> bool:
    try:
        nvmlInit()
    except Error:
        return False
    return True


def stop() -> None:
    _optional(nvmlShutdown)


def means_lost(error: Exception) -> bool:
    return getattr(error, "value", None) in _LOST


def list_gpus() -> list[Device]:
    """The GPUs in PCI order, without those that this process may not use. CUDA does not count those either."""
    gpus = []
    for index in range(_optional(nvmlDeviceGetCount) or 0):
        try:
            handle = nvmlDeviceGetHandleByIndex(index)
        except Error as error:
            if not _means_unavailable(error):
                gpus.append(Device(str(index), None, None))
            continue
        model = _optional(nvmlDeviceGetName, handle) or ""
        is_numa_node = _optional(nvmlDeviceGetNumaNodeId, handle) is not None or bool(_GRACE.search(model))
        instances = tuple(replace(it, is_numa_node=is_numa_node) for it in _instances(index, handle))
        gpus.append(Device(str(index), handle, handle, _uuid(handle), model, instances, is_numa_node=is_numa_node))
    return gpus


def _instances(index: int, board: Any) -> Iterator[Device]:
    mode = _optional(nvmlDeviceGetMigMode, board)
    if not mode or mode[0] != NVML_DEVICE_MIG_ENABLE:
        return
    for slot in range(_optional(nvmlDeviceGetMaxMigDeviceCount, board) or 0):
        if handle := _optional(nvmlDeviceGetMigDeviceHandleByIndex, board, slot):
            ids = (
                _optional(nvmlDeviceGetGpuInstanceId, handle),
                _optional(nvmlDeviceGetComputeInstanceId, handle),
            )
            yield Device(f"{index} (MIG {slot})", handle, board, _uuid(handle), instance_ids=ids)


def pci_address(device: Device) -> str:
    pci = _optional(nvmlDeviceGetPciInfo, device.board) if device.board else None
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "unknown"


def processes(device: Device) -> dict[int, int | None]:
    found: dict[int, int | None] = {}
    for kind in ("Graphics", "Compute"):
        newer, older = (getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v{n}", None) for n in (3, 2))
        listed = _optional(newer, device.handle) if newer else None
        if listed is None and older:
            listed = _optional(older, device.handle)
        found.update((process.pid, process.usedGpuMemory) for process in listed or ())
    return found


def usage(device: Device) -> Usage:
    """Read the device's memory. Raises Error if the device does not answer."""
    before = processes(device)
    used_bytes = _used_bytes(device)
    after = processes(device)
    # The readings are not atomic. The lesser size never explains memory that a process did not yet hold.
    sizes = {pid: size and min(size, before.get(pid) or 0) for pid, size in after.items()}
    if used_bytes is None or device.is_numa_node:  # the first shares the host's memory
        used_bytes = sum(size or 0 for size in sizes.values())
    return Usage(used_bytes, sizes)


def _used_bytes(device: Device) -> int | None:
    for version in (nvmlMemory_v2, None):
        try:
            return int(nvmlDeviceGetMemoryInfo(device.handle, version).used)
        except Error as error:
            if not _means_unavailable(error):
                raise
    return None


def is_lost(device: Device) -> bool:
    if device.handle is None:
        return True
    try:
        _used_bytes(device)
    except Error as error:
        return means_lost(error)
    return False


def uncorrectable_errors(device: Device) -> int | None:
    """How many uncorrectable memory errors there have been since the driver was loaded."""
    kind, period = NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC
    count: int | None = _optional(nvmlDeviceGetTotalEccErrors, device.board, kind, period)
    return count


def row_remapping_failed(device: Device) -> bool:
    rows = _optional(nvmlDeviceGetRemappedRows, device.board)
    return bool(rows and rows[3])


def recovery_action(device: Device) -> int | None:
    """The driver's code for what this GPU needs, such as a reset. None if the driver does not say."""
    fields = _optional(nvmlDeviceGetFieldValues, device.board, [_RECOVERY_ACTION])
    return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == 0 else None


def links_that_are_up(device: Device) -> list[int]:
    return [link for link in range(NVML_NVLINK_MAX_LINKS) if is_link_up(device, link)]


def is_link_up(device: Device, link: int) -> bool | None:
    state = _optional(nvmlDeviceGetNvLinkState, device.board, link)
    return None if state is None else state != NVML_FEATURE_DISABLED


class Xids:
    """Collects the driver's error reports (Xids) from the moment that it is made."""

    def __init__(self, gpus: Sequence[Device]) -> None:
        self._devices = [device for gpu in gpus if gpu.handle for device in gpu.instances or (gpu,)]
        self._events = _optional(nvmlEventSetCreate)
        for gpu in gpus:
            if self._events and gpu.handle:
                _optional(nvmlDeviceRegisterEvents, gpu.board, nvmlEventTypeXidCriticalError, self._events)

    def drain(self) -> Iterator[tuple[Device, int]]:
        for _ in range(_MAX_EVENTS_PER_POLL if self._events else 0):
            event = _optional(nvmlEventSetWait_v2, self._events, 0)
            if event is None:
                return
            for device in self._devices:
                in_scope = not device.instance_ids or event.gpuInstanceId in (_WHOLE_GPU, device.instance_ids[0])
                if in_scope and _address(device.board) == _address(event.device):
                    yield device, int(event.eventData)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _uuid(handle: Any) -> str:
    return _optional(nvmlDeviceGetUUID, handle) or ""


def _means_unavailable(error: Exception) -> bool:
    return getattr(error, "value", None) in _UNAVAILABLE


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """Call NVML, and return None if the call fails."""
    try:
        return call(*arguments)
    except Error:
        return None
