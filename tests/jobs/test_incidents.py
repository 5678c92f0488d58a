"""The main job, and the five incidents that ftrun exists for, with real DDP ranks on gloo."""

import os

import pytest
import torch
from support.jobs import REPO, alive
from support.torch_versions import needs_gloos_recorder

# Runs the example unchanged, with a fault before one rank's optimizer step in the second epoch.
SABOTAGED = """
import runpy, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
torch.cuda.device_count = lambda: 0  # a CUDA build would count the fake GPUs
steps = iter(range(10**9))
def fault():
    {fault}
register_optimizer_step_pre_hook(lambda *_: (GENERATION, RANK, next(steps)) == (0, {rank}, 30) and fault() or None)
runpy.run_path({example!r}, run_name="__main__")
"""


def start(job, rank, fault, *args, folder="c", **options):
    script = job.script(SABOTAGED.format(fault=fault, rank=rank, example=str(REPO / "examples/train.py")))
    saves = f"--checkpoint-dir={folder}"
    return job.start(*args, saves, script, saves, "--epochs=3", **options)


def recovers(job, node, rank, told):
    assert node.exit_code() == 0
    assert f"ftrun: rank {rank} ({os.uname().nodename}" in node.output and told in node.output
    assert "resuming from epoch-1.pt" in node.output and "epoch 3: accuracy" in node.output
    assert job.generations() == 2
    (recovery,) = job.journal("recovery")
    stages = ("detect", "teardown", "gpu_release", "rendezvous", "start", "first_step")
    first_step_at = job.journal("first_step", generation=1)[0]["step_at"]
    assert recovery["failed_at"] + sum(recovery[f"{stage}_s"] for stage in stages) == pytest.approx(
        first_step_at, abs=1e-3
    )


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_killed_rank_leaves_no_trace_in_the_weights(job, etcd, nodes):
    calm = job.start("--nproc_per_node=2", REPO / "examples/train.py", "--checkpoint-dir=calm", "--epochs=3")
    shape = ("--nproc_per_node=2",) if nodes == 1 else job.on(etcd, 2)
    hit = [start(job, 1, "os.kill(os.getpid(), signal.SIGKILL)", *shape) for _ in range(nodes)]
    assert [node.exit_code() for node in (calm, *hit)] == [0] * (1 + nodes) and job.generations() == 2
    expected, found = (torch.load(job.home / name / "epoch-3.pt")["net"] for name in ("calm", "c"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_bus_error_whose_pid_still_holds_the_gpu(job, fake_gpus):
    fault = "note('dying'); wait_for('held'); os.kill(os.getpid(), signal.SIGBUS)"
    node = start(job, 1, fault, "--nproc-per-node=2", env=fake_gpus.env)
    pid = job.until(lambda: job.notes("dying"))[0]["pid"]
    fake_gpus.use(1, 73_318, {pid: 73_318})
    job.touch("held")
    node.says(f"71.6 GiB still held by pid {pid}")
    assert job.generations() == 1
    fake_gpus.free(1)
    recovers(job, node, 1, "SIGBUS")


def test_an_illegal_memory_access_among_peers_that_only_lose_their_connection(job):
    fault = "torch.distributed.destroy_process_group(); raise RuntimeError('CUDA error: an illegal memory access')"
    node = start(job, 2, fault, "--nproc-per-node=4")
    recovers(job, node, 2, "failed: RuntimeError: CUDA error: an illegal memory access")
    assert "ftrun: 3 other ranks stopped" in node.output


def test_a_failed_dataloader_worker_among_many(job):
    fault = """
    def collate(batch):
        raise RuntimeError("CUDA error: initialization error")
    def announce(_):
        note("worker")
    workers = {"num_workers": 20, "worker_init_fn": announce, "multiprocessing_context": "fork"}
    next(iter(torch.utils.data.DataLoader(range(99), collate_fn=collate, **workers)))
    """
    node = start(job, 0, fault, "--nproc-per-node=2")
    job.started(1, size=2)
    assert job.notes("worker") and not any(alive(note["pid"]) for note in job.notes("worker"))
    recovers(job, node, 0, "in DataLoader worker process 0")


def test_an_out_of_memory_error_that_hangs_at_exit(job):
    fault = "import atexit; atexit.register(time.sleep, 600); raise torch.OutOfMemoryError('CUDA out of memory')"
    recovers(job, start(job, 1, fault, "--nproc-per-node=2"), 1, "CUDA out of memory")


@needs_gloos_recorder
def test_the_rank_that_reported_nothing_is_blamed_for_the_timeout(job, etcd):
    script = job.script("""
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        world = dist.new_group(timeout=datetime.timedelta(seconds=8))
        def another_path():
            time.sleep(600)
        if (GENERATION, RANK) == (0, 0):
            another_path()
        dist.broadcast(torch.zeros(1), 0, world)
        dist.barrier()
        dist.destroy_process_group()
    """)
    nodes = [job.start(*job.on(etcd, 2), f"--node-rank={n}", f"--nproc-per-node={n + 1}", script) for n in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    for node in nodes:
        assert f"ftrun: rank 0 ({os.uname().nodename}) never arrived at broadcast" in node.output
        assert "ranks 1-2: waiting in broadcast" in node.output and "another_path (" in node.output
