"""Whose GPUs this node has."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path

from ftrun.node.accelerators.amd.gpus import AmdGpus
from ftrun.node.accelerators.amd.kfd import DRIVER_FOLDER
from ftrun.node.accelerators.interface import Accelerators


def detect_accelerators(environ: Mapping[str, str], root: Path = Path("/")) -> Accelerators:
    """The interface for this node's GPUs. A maker's binding is imported only where its driver is installed."""
    if has_nvidia_driver():
        try:
            from ftrun.node.accelerators.nvidia.gpus import NvidiaGpus
        except ImportError as error:
            # PyPI's `pynvml` 11 hides nvidia-ml-py's module of that name, and pip sees no conflict.
            advice = "run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`"
            return Accelerators(environ, f"NVIDIA's Python binding is missing or too old ({error}); {advice}")
        return NvidiaGpus(environ)
    return AmdGpus(environ, root) if (root / DRIVER_FOLDER).exists() else Accelerators(environ)


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
