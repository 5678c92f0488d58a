"""What ftrun asks of a maker's GPUs. The answers here are those of a node that has none. Every call may block."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ftrun.node.links import Link


@dataclass(frozen=True)
class Held:
    """Why a GPU is not free yet: the job has not given its memory back, or the driver is still draining it."""

    gpu: str
    detail: str

    def __str__(self) -> str:
        return f"GPU {self.gpu}: {self.detail}"


class GpuWatch:
    """The job's GPUs on this node: are they free again, and are they sound?"""

    visible = 0

    def label(self, local_rank: int) -> str | None:
        """That rank's GPU, as the maker's own tool numbers it."""
        return None

    def note_users(self, pids: Collection[int]) -> None:
        """Learn which GPUs the job uses. Call it with the job's live pids while the ranks run."""

    def held(self) -> list[Held]:
        """The GPUs that are not free yet.

        Poll this after a teardown until it is empty. A lost GPU is left to `fault`.
        """
        return []

    def fault(self) -> str | None:
        """One line if a watched GPU is lost or broken. Once found, a fault stays."""
        return None

    def links(self) -> dict[str, Link]:
        """The state of the links of the job's GPUs, each under its name for messages."""
        return {}


class Accelerators:
    """The GPUs that are visible in this environment. The launcher forks, so only watch() keeps a driver open."""

    # For messages. Someone who misses a GPU on a node without any driver most likely means NVIDIA's.
    tool = "nvidia-smi"
    visible_variable = "CUDA_VISIBLE_DEVICES"

    may_be_for_graphics = False  # the driver is there on many machines whose torch cannot use it

    def __init__(self, environ: Mapping[str, str], trouble: str = "") -> None:
        self._environ = environ
        self.trouble = trouble  # why GPUs that may well be there cannot be seen, and what to do about it

    def count(self) -> int:
        return 0

    def pci_addresses(self) -> list[str]:
        """The visible GPUs' addresses as sysfs names them, in the order of the local ranks."""
        return []

    def watch(self, nproc: int) -> GpuWatch:
        """Start watching the GPUs. Call it before the first launch, while none of their memory is the job's."""
        return GpuWatch()
