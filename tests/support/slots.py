"""A look into an agent's memory for snapshots."""

import os
from contextlib import suppress
from pathlib import Path

from ftrun.snapshots.slot import Slot


def sealed_slots(node):
    """Of its own ranks and of its peer's."""
    count = 0
    for link in Path(f"/proc/{node.agent_pid}/fd").iterdir():
        with suppress(OSError):
            if "ftrun-snapshot" in os.readlink(link):
                with open(link, "rb") as memory:
                    count += Slot(memory.fileno()).header() is not None
    return count
