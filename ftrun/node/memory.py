"""What the kernel says about this job's memory."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_LIMITS = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def cgroup_folder(controller: str = "memory", marker: str = "memory.stat") -> Path | None:
    """The folder of our cgroup, under version 1 or 2, or of the nearest above it that has the file `marker`."""
    with suppress(OSError):
        rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
        places = [(_CGROUPS / controller, path) for _, kinds, path in rows if controller in kinds.split(",")]
        places += [(_CGROUPS, path) for _, kinds, path in rows if not kinds]
        for root, path in places:
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):  # a container may see its own cgroup as the root
                if (root / folder / marker).exists():
                    return root / folder
    return None


def available_bytes() -> int:
    """What the job can still take before the machine, or any cgroup above it, runs out. Cached files count as free."""
    amounts = [1024 * _numbers(Path("/proc/meminfo")).get("MemAvailable:", 2**50)]
    own = cgroup_folder()
    for folder in (own, *own.parents) if own else ():
        for limit, usage, prefix in _LIMITS:
            with suppress(OSError, ValueError):  # no such file, or "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _numbers(folder / "memory.stat")
                amounts.append(free + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0))
    return min(amounts)


def _numbers(table: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, table.read_text().splitlines())}


class OomWatch:
    """Has the out-of-memory killer struck since this was made?"""

    def __init__(self) -> None:
        folder = cgroup_folder()
        own = [folder / name for name in ("memory.events", "memory.oom_control")] if folder else []
        self._counter = next((path for path in own if _kills(path) is not None), Path("/proc/vmstat"))
        self.is_ours = self._counter in own  # otherwise the victim may have been anybody on this machine
        self._before = _kills(self._counter)

    def struck(self) -> bool:
        return _kills(self._counter) != self._before


def _kills(counter: Path) -> int | None:
    with suppress(OSError, ValueError):
        for row in counter.read_text().splitlines():
            if row.startswith("oom_kill "):
                return int(row.split()[1])
    return None
