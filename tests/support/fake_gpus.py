"""GPUs without hardware: the real NVML binding on the stand-in library in fake_machine/."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

DRIVER = -1
GPU_IS_LOST = 15
SOURCES = Path(__file__).with_name("fake_machine")


class FakeGpus:
    """Two idle GPUs to begin with, for any process that is started with `env` added to its environment."""

    def __init__(self, folder: Path, count: int = 2, old_driver: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._library = folder / "libnvidia-ml.so.1"
        self._file = folder / "state"
        (folder / "state.use").mkdir(exist_ok=True)
        self._state: dict[tuple[int, str, int], int] = {}
        source = SOURCES / "nvml.c"
        flags = ["-DOLD_DRIVER"] if old_driver else []
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", self._library, source], check=True)
        search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"LD_LIBRARY_PATH": search_path, "FAKE_GPUS_STATE": str(self._file)}
        self.set(DRIVER, count=count)

    @staticmethod
    def instance(gpu: int, slot: int) -> int:
        """The device number of a MIG instance; `set(gpu, instances=N)` makes them."""
        return 100 * (gpu + 1) + slot

    @staticmethod
    def uuid(device: int) -> str:
        return f"{'GPU' if device < 100 else 'MIG'}-ab{device:06x}-0000-0000-0000-000000000000"

    def use(self, device: int, used_mib: int, mib_by_pid: Mapping[int, int | None] | None = None) -> None:
        """Set the memory in use, and the processes that NVML lists."""
        for index, (pid, mib) in enumerate((mib_by_pid or {}).items()):
            self._state[device, "pid", index] = pid
            self._state[device, "bytes", index] = -1 if mib is None else mib << 20
        self.set(device, used=used_mib << 20, processes=len(mib_by_pid or {}))

    def free(self, device: int) -> None:
        self.use(device, 0)

    def lose(self, gpu: int) -> None:
        self.set(gpu, error=GPU_IS_LOST)

    def xid(self, gpu: int, xid: int, slot: int | None = None) -> None:
        index = self._state.get((gpu, "xids", 0), 0)
        self._state[gpu, "xid", index] = xid
        self._state[gpu, "xid_instance", index] = -1 if slot is None else slot + 1
        self.set(gpu, xids=index + 1)

    def events(self, what: str) -> list[int]:
        """The pid of each process, each time that the stand-in for CUDA has logged that."""
        log = self._file.with_suffix(".log")
        rows = [row.partition(" ") for row in log.read_text().splitlines()] if log.exists() else []
        return [int(pid) for pid, _, text in rows if text.startswith(what)]

    def order_for_cuda(self, *gpus: int) -> None:
        self._library.with_name("libcuda.so.1").symlink_to(self._library)
        self._state.update({(DRIVER, "cuda_order", ordinal): gpu for ordinal, gpu in enumerate(gpus)})
        self.set(DRIVER)

    def set(self, device: int, **values: int) -> None:
        """The keys are those that the sources in fake_machine/ `get`."""
        self._state.update({(device, key, 0): value for key, value in values.items()})
        staged = self._file.with_suffix(".new")
        staged.write_text("".join(f"{d} {key} {index} {value}\n" for (d, key, index), value in self._state.items()))
        staged.replace(self._file)


@pytest.fixture
def fake_gpus(tmp_path_factory: pytest.TempPathFactory) -> FakeGpus:
    return FakeGpus(tmp_path_factory.mktemp("gpus"))
