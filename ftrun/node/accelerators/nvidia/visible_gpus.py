"""Which of NVML's devices a rank sees, in CUDA's order."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ftrun.node.accelerators.nvidia.nvml import Device

_ASK_CUDA_TIMEOUT_S = 15
_PRINT_CUDA_ORDER = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
raw = ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), ordinal) and not cuda.cuDeviceGetUuid(raw, device)
    print("GPU-%s" % uuid.UUID(bytes=raw.raw))
"""


def in_cuda_order(gpus: Sequence[Device], environ: Mapping[str, str]) -> Sequence[Device]:
    """Put the GPUs in CUDA's order.

    It puts the fastest first by a rule of its own, so among unlike GPUs it is asked.
    """
    if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.model for gpu in gpus if gpu.model}) < 2:
        return gpus
    unmasked = {name: value for name, value in environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _PRINT_CUDA_ORDER]  # in a child: CUDA cannot be unloaded
    try:
        asked = subprocess.run(
            command, env=unmasked, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_CUDA_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return gpus
    order = asked.stdout.decode(errors="replace").split()
    return sorted(gpus, key=lambda gpu: order.index(gpu.uuid) if gpu.uuid in order else len(order))


def select_visible(gpus: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES: the list ends at the first invalid entry, and a repeated one voids it."""
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    chosen = list(gpus) if setting is None else []
    entries = [entry.strip() for entry in setting.split(",")] if setting else []
    for entry in entries:
        device = _by_id(gpus, entry) if entries[0].startswith(("GPU-", "MIG-")) else _by_index(gpus, entry)
        if device is None:
            break
        if device in chosen:
            return []
        chosen.append(device)
    # Given a GPU that is split up, CUDA takes its first instance.
    return [device.instances[0] if device.instances else device for device in chosen]


def _by_index(gpus: Sequence[Device], entry: str) -> Device | None:
    digits = re.match(r"\+?[0-9]{1,9}", entry)  # like CUDA, ignore what follows the number
    return gpus[int(digits[0])] if digits and int(digits[0]) < len(gpus) else None


def _by_id(gpus: Sequence[Device], entry: str) -> Device | None:
    if old_form := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]+)/([0-9]+)", entry):
        gpu, ids = _by_id(gpus, old_form[1]), (int(old_form[2]), int(old_form[3]))
        matches = [device for device in gpu.instances if device.instance_ids == ids] if gpu else []
    elif len(entry) > len("GPU-"):
        devices = (device for gpu in gpus for device in (gpu, *gpu.instances))
        matches = [device for device in devices if device.uuid.lower().startswith(entry.lower())]
    else:
        return None
    return matches[0] if len(matches) == 1 else None
