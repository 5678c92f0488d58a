"""A process that gives way always gets its usual priority back."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from ftrun.node.processes.priority import give_way


@pytest.mark.skipif(not os.path.exists("/proc/self/autogroup"), reason="this kernel has no autogroups")
@pytest.mark.parametrize("why", ["it is done", "it gets no time"])
def test_its_session_is_at_the_lowest_priority_until(why):
    def group(pid):
        """Such as "/autogroup-7 nice 0". It is empty in the first session of a machine, where CI may run."""
        return Path(f"/proc/{pid}/autogroup").read_text().strip()

    async def watch(pid):
        is_done, ours = asyncio.Event(), group("self")
        task = asyncio.create_task(give_way(pid, is_done))
        while not group(pid).endswith("nice 19"):
            assert not task.done()
            await asyncio.sleep(0)
        assert group("self") == ours
        if why == "it is done":
            is_done.set()
        await task
        assert group(pid).endswith("nice 0")

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        asyncio.run(watch(process.pid))
