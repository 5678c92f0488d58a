"""Links that were up when the job began, and have gone down since."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

RECENT_S = 600.0
_ACTIVE = ("4", "5")  # ACTIVE, ACTIVE_DEFER


@dataclass(frozen=True)
class Link:
    """One reading of an InfiniBand port or an NVLink."""

    is_up: bool
    drops: int | None = None  # by its own counter, if it has one


def infiniband_ports(root: Path = Path("/")) -> dict[str, Link]:
    """Read this node's InfiniBand ports, by name. RoCE and EFA adapters are listed among them."""
    found = {}
    for port in root.glob("sys/class/infiniband/*/ports/*"):
        drops = None
        with suppress(OSError, ValueError):
            drops = int((port / "counters/link_downed").read_text())
        with suppress(OSError):
            is_up = (port / "state").read_text().startswith(_ACTIVE)
            found[f"InfiniBand port {port.parents[1].name}:{port.name}"] = Link(is_up, drops)
    return found


class LinkHistory:
    """Follows the links that were up at the start.

    One that is down or flaps is `trouble`, and one drop is a `doubt`.
    """

    def __init__(self, at_start: Mapping[str, Link]) -> None:
        self._last = {name: link for name, link in at_start.items() if link.is_up}
        self._dropped_at: dict[str, list[float]] = {name: [] for name in self._last}

    def __bool__(self) -> bool:
        return bool(self._last)

    def note(self, links: Mapping[str, Link], now: float) -> None:
        for name, before in self._last.items():
            link = self._last[name] = links.get(name, Link(is_up=False))  # its adapter has vanished
            counted = link.drops - before.drops if link.drops is not None and before.drops is not None else 0
            drops = min(max(counted, before.is_up and not link.is_up), 100)
            self._dropped_at[name] = [at for at in self._dropped_at[name] if at > now - RECENT_S] + [now] * drops

    def forget_those_down(self) -> None:
        """Stop following the links that are down, because training goes on without them."""
        for name in [name for name, link in self._last.items() if not link.is_up]:
            del self._last[name], self._dropped_at[name]

    def trouble(self) -> str:
        for name, link in self._last.items():
            if not link.is_up:
                return f"{name} was up when the job began, and is down"
            if (drops := len(self._dropped_at[name])) > 1:
                return f"{name} is flapping: it went down {drops} times in {RECENT_S / 60:g} minutes"
        return ""

    def doubt(self) -> str:
        return next((f"{name} was down for a moment" for name, drops in self._dropped_at.items() if drops), "")
