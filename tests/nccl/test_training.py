"""torch's ways to train step on the stand-in, and come back from the faults that ftrun exists for."""

import pytest
from support.nccl_scripts import on_nccl, summary

TWO = "--nproc-per-node=2"
MODEL = """
from torch import nn
layers = [nn.Linear(8, 8).to(device) for _ in range(2)]
batch = torch.ones(4, 8).to(device)
"""
WAYS = {
    "DDP": """
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
def backward(): model(batch).sum().backward()
""",
    "FSDP2": """
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Sequential(*map(fully_shard, layers)))
def backward(): model(batch).sum().backward()
""",
    "pipelining": """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

class IntegersOnTheCpu(torch.overrides.TorchFunctionMode):
    '''The stages agree on their shapes by arithmetic, which no kernel does here.'''
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("mul", "sum", "add", "add_", "__radd__") and args[0].dtype in (torch.int, torch.long):
            result = function(*(it.cpu() if torch.is_tensor(it) else it for it in args)).to(args[0].device)
            return args[0].copy_(result) if function.__name__ == "add_" else result
        return function(*args, **kwargs or {})

IntegersOnTheCpu().__enter__()
model = layers[RANK]
schedule = ScheduleGPipe(PipelineStage(model, RANK, 2, device), 2, loss_fn=lambda output, target: output.sum())
def backward(): schedule.step(target=batch) if RANK else schedule.step(batch)
""",
}
# Kernels compute nothing, so `done` is moved by copies.
TRAINING = """
from ftrun.worker import Checkpointer
optimizer = torch.optim.AdamW(model.parameters())
done = torch.zeros(1).to(device)
checkpointer = Checkpointer({"model": model, "done": done} | ({} if "schedule" in globals() else {"adam": optimizer}))
first = checkpointer.restore()
note("restored", step=first, done=done.item())
for step in range(first, 20):
    backward(); optimizer.step(); optimizer.zero_grad()
    done.copy_(torch.tensor([step + 1.0]))
    checkpointer.step()
    if step == 9:
        checkpointer.save()
    if (GENERATION, RANK, step) == (0, 1, 12):
        driver.fake_illegal_access()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("way", WAYS)
def test_all_ranks_resume_from_one_step_after_an_illegal_memory_access(job, way):
    # The stand-in's kernels write nothing, so a tensor in reused memory may hold NaN, of which no snapshot is taken.
    job.env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    node = job.run(TWO, "--checkpoint-dir=out", on_nccl(job, MODEL + WAYS[way] + TRAINING))
    [(step, done)] = {(note["step"], note["done"]) for note in job.notes("restored", generation=1)}
    assert step == done >= 10 and job.generations() == 2
    assert "GPU 1) failed: " in node.output and "an illegal memory access" in node.output


def test_the_watchdogs_timeout_names_the_absent_rank_without_torchs_minute_of_sleep(job):
    script = on_nccl(job, "steps(12); time.sleep(600 * RANK); steps(1)", "timeout=datetime.timedelta(seconds=8)")
    node = job.run(TWO, "--max-restarts=0", script, code=1)
    assert "never arrived at all_reduce; rank 0 timed out waiting" in summary(node)
    assert job.journal("ended")[0]["statuses"]["0"] in (-9, -15)


def test_a_warm_restart_waits_for_memory_that_stays_held(job, fake_gpus):
    script = """
        weights = torch.empty(10 << 30, dtype=torch.uint8, device=device)
        steps(12); note("training")
        while not GENERATION:
            steps(1)
            if RANK and os.path.exists("crash"):
                os.kill(os.getpid(), signal.SIGKILL)
        dist.destroy_process_group()
    """
    node = job.start(TWO, on_nccl(job, script))
    job.until(lambda: len(job.journal("standby", state="parked")) >= 2, "standbys", 200)
    ranks = [note["pid"] for note in job.started(0, 2)]
    job.until(lambda: len(job.notes("training")) == 2)
    assert sorted(fake_gpus.events("context")) == sorted(ranks)
    fake_gpus.set(1, keeps_memory=1)
    job.touch("crash")
    node.says(f"GPU 1: 10.5 GiB still held by pid {ranks[1]} (exited)")
    assert job.generations() == 1
    fake_gpus.set(1, keeps_memory=0)
    assert node.exit_code() == 0 and len(job.journal("standby", state="woken")) == 2
    assert not job.journal("standby", state="cold")


def test_a_gpu_that_falls_off_the_bus_is_the_machines_fault(job, fake_gpus):
    node = job.start(TWO, on_nccl(job, "steps(12); note('training'); steps(10**6)"))
    job.until(lambda: len(job.notes("training")) == 2)
    fake_gpus.lose(1)
    assert node.exit_code() == 75 and "GPU 1 is lost" in summary(node)
