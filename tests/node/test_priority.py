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
    def nice(pid):
        return Path(f"/proc/{pid}/autogroup").read_text().split()[-1]

    async def watch(pid):
        is_done, ours = asyncio.Event(), nice("self")
        task = asyncio.create_task(give_way(pid, is_done))
        while nice(pid) != "19":
            assert not task.done()
            await asyncio.sleep(0)
        assert nice("self") == ours
        if why == "it is done":
            is_done.set()
        await task
        assert nice(pid) == "0"

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        asyncio.run(watch(process.pid))
