"""DataLoader workers that are not forked from the rank, as is the default from Python 3.14 on."""

import os
import signal

import pytest
from support.jobs import alive

SCRIPT = """
import os, signal, sys, time
import torch

def read_from_a_dead_mount():
    time.sleep(600)

class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if index > 3 and "stuck" in sys.argv:
            read_from_a_dead_mount()
        return os.getpid()

if __name__ == "__main__":
    exec(open("prelude.py").read())
    from ftrun.worker import heartbeat
    signal.signal(signal.SIGTERM, lambda *_: touch("asked"))
    batches = iter(torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context=sys.argv[1]))
    note("loading", worker=int(next(batches)))
    while not os.path.exists("asked"):
        next(batches)
        heartbeat()
        time.sleep(0.02)
    for _ in range(50):
        next(batches)
    note("saved")
"""


@pytest.fixture
def script(job):
    job.script("", "prelude.py")
    return job.script(SCRIPT, prelude="")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_they_end_with_a_crashed_rank_and_serve_a_stopped_one_until_it_has_saved(job, script, method):
    node = job.start(script, method)
    (first,) = job.until(lambda: job.notes("loading"))
    os.kill(first["pid"], signal.SIGKILL)
    job.until(lambda: job.notes("loading", generation=1))
    assert not alive(first["worker"])
    node.process.terminate()
    assert node.exit_code() == 143 and job.notes("saved", generation=1) and not node.processes()


def test_a_hang_shows_the_worker_and_none_of_multiprocessings_own_processes(job, script):
    options = "--hang-timeout=4", "--max-restarts=0", "--shutdown-timeout=1"
    node = job.run(*options, script, "forkserver", "stuck", code=1)
    assert "1 of its worker processes" in node.output and "read_from_a_dead_mount (" in node.output
    assert "resource_tracker" not in node.output and "forkserver.py" not in node.output
