"""The checks of this node's GPUs, stack dumps and shared memory. Each may block."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import ftrun
from ftrun.ctl.doctor.findings import Finding
from ftrun.node.accelerators.detect import detect_accelerators, has_nvidia_driver
from ftrun.node.accelerators.gpu_memory import TOLERANCE_BYTES
from ftrun.node.accelerators.nvidia.visible_gpus import in_cuda_order, select_visible
from ftrun.node.processes.stacks import find_py_spy
from ftrun.words import plural, size_in_words, some_of

if TYPE_CHECKING:
    from ftrun.node.accelerators.nvidia.nvml import Device

GPU_FIX = "check nvidia-smi, report the node, and leave it out (sbatch --exclude)"
SHM_FIX = "clear or enlarge it (docker --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory)"
STACKS_FIX = "allow ptrace (docker --cap-add=SYS_PTRACE; kernel.yama.ptrace_scope 0 or 1), or use a newer py-spy"
TORCH_FIX = "use a version of torch that the README names"
_SHM_FULL = "DataLoader workers and NCCL die of SIGBUS when it fills"
_SHM_NEEDED_BYTES, _SHM_ADVISED_BYTES = 16 << 20, 1 << 30
# Like a rank, it lets its parent's children read it. It ends when its input does.
_PATIENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(0x59616D61, os.getppid(), 0, 0, 0)
def waiting_for_the_doctor():
    print(flush=True)
    sys.stdin.read()
waiting_for_the_doctor()
"""


def check_gpus(note_count: Callable[[int], None]) -> Iterator[Finding]:
    """Check that the GPUs are sound and free. If they are, `note_count` is told how many there are."""
    if not has_nvidia_driver():
        note_count(0)
        yield Finding("gpus", "skip", "there is no NVIDIA driver")
        return
    if trouble := detect_accelerators(os.environ).trouble:
        problem, _, fix = trouble.rpartition("; ")
        yield Finding("gpus", "warn", problem, fix)
        return
    from ftrun.node.accelerators.nvidia import nvml

    if not nvml.start():
        yield Finding("gpus", "warn", "NVIDIA's library is installed, but its driver does not start", GPU_FIX)
        return
    gpus = select_visible(in_cuda_order(nvml.list_gpus(), os.environ), os.environ)
    if not gpus:
        yield Finding("gpus", "warn", "no GPU is visible", "check CUDA_VISIBLE_DEVICES, or ask Slurm for --gpus")
    elif findings := [finding for gpu in gpus for finding in _examine(gpu)]:
        yield from findings
    else:
        note_count(len(gpus))
        yield Finding("gpus", "ok", f"{plural(len(gpus), 'GPU')}, sound and free")


def _examine(gpu: Device) -> Iterator[Finding]:
    from ftrun.node.accelerators.nvidia import nvml

    name = f"GPU {gpu.label}"
    if nvml.is_lost(gpu):
        yield Finding("gpus", "fail", f"{name} has fallen off the bus or needs a reset", GPU_FIX)
        return
    if nvml.row_remapping_failed(gpu):
        yield Finding("gpus", "warn", f"{name} has had bad memory rows that it could not remap", GPU_FIX)
    elif errors := nvml.uncorrectable_errors(gpu):
        yield Finding("gpus", "warn", f"{name} has had {plural(errors, 'uncorrectable memory error')}", GPU_FIX)
    usage = nvml.usage(gpu)
    if usage.used_bytes > TOLERANCE_BYTES:
        holders = some_of(map(_describe, usage.bytes_by_pid)) or "a process that NVML does not list"
        fix = "end what is yours, or choose other GPUs with CUDA_VISIBLE_DEVICES"
        yield Finding("gpus", "warn", f"{name}: {size_in_words(usage.used_bytes)} is held by {holders}", fix)


def _describe(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"pid {pid} ({process.name()}, of {process.username()})"
    except psutil.Error:
        return f"pid {pid} (exited, or outside this container)"


def check_stacks(python: str, timeout_s: float) -> Iterator[Finding]:
    effect = "so a hang's diagnosis will lack the stacks of stopped ranks and spawned workers"
    spy = find_py_spy()
    if spy is None:
        yield Finding("stacks", "warn", f"py-spy is not installed, {effect}", "pip install py-spy")
        return
    with subprocess.Popen([python, "-c", _PATIENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as patient:
        assert patient.stdout
        patient.stdout.readline()
        command = [spy, "dump", "--nonblocking", f"--pid={patient.pid}"]
        dump = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout_s)
    if "waiting_for_the_doctor" in dump.stdout:
        yield Finding("stacks", "ok", "py-spy can read a rank's stack")
    else:
        why = dump.stderr.strip().partition("\n")[0][:200]
        yield Finding("stacks", "warn", f"py-spy cannot read a rank ({why}), {effect}", STACKS_FIX)


def check_torch(python: str, timeout_s: float) -> Iterator[Finding]:
    program = Path(ftrun.__file__).parent / "worker/hook/torch_parts.py"
    done = subprocess.run([python, "-c", program.read_text()], capture_output=True, text=True, timeout=timeout_s)
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2][:200]
        yield Finding("torch", "warn", f"{python} cannot use torch ({why})", "install torch there, or set PYTHON_EXEC")
        return
    version, lost = json.loads(done.stdout.strip().rpartition("\n")[2])
    for feature in lost:
        yield Finding("torch", "warn", f"with torch {version}, ftrun cannot {feature}", TORCH_FIX)
    if not lost:
        yield Finding("torch", "ok", f"torch {version} has all that ftrun uses")


def check_shm() -> Iterator[Finding]:
    if not os.access("/dev/shm", os.W_OK):
        yield Finding(
            "shm", "fail", "/dev/shm cannot be written, and DataLoader workers need it", "mount a tmpfs there"
        )
    elif (free_bytes := shutil.disk_usage("/dev/shm").free) < _SHM_ADVISED_BYTES:
        summary = f"/dev/shm has only {size_in_words(free_bytes)} free; {_SHM_FULL}"
        yield Finding("shm", "fail" if free_bytes < _SHM_NEEDED_BYTES else "warn", summary, SHM_FIX)
    else:
        yield Finding("shm", "ok", f"/dev/shm has at least {size_in_words(_SHM_ADVISED_BYTES)} free")
