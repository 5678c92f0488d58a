"""A warm rank comes to `init_process_group` early by the time that its imports took, and a cold peer does not.

That time must not count against the script's timeout, as it would not under torchrun.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

left_s = 0.0  # a standby sets it
_has_arrived = False


def await_cold_ranks(store: Any, world_size: int) -> None:
    """Every rank counts itself in, once. A rank without the hook does not, and costs the others their head start."""
    global left_s, _has_arrived
    if _has_arrived:
        return
    began, key = time.monotonic(), f"ftrun/arrived/{world_size}"
    limit_s, left_s, _has_arrived = left_s, 0.0, True
    with suppress(RuntimeError, AttributeError):  # torch meets the same trouble next, and says what it is
        arrived = store.add(key, 1)
        while arrived < world_size and (waited_s := time.monotonic() - began) < limit_s:
            time.sleep(min(0.002 + waited_s / 20, 0.5))
            arrived = store.add(key, 0)
