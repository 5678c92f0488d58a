"""The CPUs near each GPU, by torch's four rules, read from sysfs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path


class CannotBind(Exception):
    """--numa-binding cannot be applied on this node. The message says why."""


def cpus_by_gpu(
    mode: str, pci_addresses: Sequence[str], ranks: int, allowed: Collection[int], sysfs: Path = Path("/sys")
) -> tuple[frozenset[int], ...]:
    """The CPUs for each of the first `ranks` visible GPUs. Idle GPUs count too when a NUMA node is shared out."""
    if len(pci_addresses) < ranks:
        raise CannotBind(f"it needs a GPU for each of {ranks} rank(s), and {len(pci_addresses)} are visible")
    topology = _Topology(sysfs, frozenset(allowed))
    try:
        homes = [topology.node_of(address) for address in pci_addresses]
        return tuple(
            topology.share(mode, home, place=homes[:gpu].count(home), gpus=homes.count(home))
            for gpu, home in enumerate(homes[:ranks])
        )
    except (OSError, ValueError) as error:
        raise CannotBind(f"the machine's layout cannot be read ({error})") from None


class _Topology:
    def __init__(self, sysfs: Path, allowed: frozenset[int]) -> None:
        self._pci, self._system, self._allowed = sysfs / "bus/pci/devices", sysfs / "devices/system", allowed

    def node_of(self, pci_address: str) -> int:
        return max(0, int((self._pci / pci_address / "numa_node").read_text()))  # -1 where there is only one

    def share(self, mode: str, node: int, place: int, gpus: int) -> frozenset[int]:
        """The CPUs for the GPU that has number `place` among the `gpus` of this NUMA node."""
        cpus = _cpu_list(self._system / f"node/node{node}/cpulist") & self._allowed
        if not cpus:
            raise CannotBind(f"this process may use no CPU of NUMA node {node}, where one of its GPUs is")
        if mode == "socket":
            socket = self._socket_of(min(cpus))
            return frozenset(cpu for cpu in self._allowed if self._socket_of(cpu) == socket)
        if mode == "exclusive":
            cores = _grouped(cpus, lambda cpu: _cpu_list(self._cpu(cpu) / "topology/thread_siblings_list"))
            share, spare = divmod(len(cores), gpus)
            if not share:
                raise CannotBind(f"NUMA node {node} has {len(cores)} usable core(s) for {gpus} GPUs")
            first = place * share + min(place, spare)
            return frozenset[int]().union(*cores[first : first + share + (place < spare)])
        if mode == "core-complex":
            complexes = sorted(_grouped(cpus, self._sharing_last_cache), key=lambda group: -len(group))
            return complexes[place % len(complexes)]
        return cpus

    def _cpu(self, cpu: int) -> Path:
        return self._system / f"cpu/cpu{cpu}"

    def _socket_of(self, cpu: int) -> int:
        return int((self._cpu(cpu) / "topology/physical_package_id").read_text())

    def _sharing_last_cache(self, cpu: int) -> frozenset[int]:
        caches = self._cpu(cpu).glob("cache/index[0-9]*")
        for_data = (cache for cache in caches if (cache / "type").read_text().strip() != "Instruction")
        return _cpu_list(max(for_data, key=lambda cache: int((cache / "level").read_text())) / "shared_cpu_list")


def _grouped(cpus: frozenset[int], companions: Callable[[int], frozenset[int]]) -> list[frozenset[int]]:
    return [group & cpus for group in sorted({companions(cpu) for cpu in cpus}, key=min)]


def _cpu_list(path: Path) -> frozenset[int]:
    spans = [item.split("-") for item in path.read_text().strip().split(",") if item]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
