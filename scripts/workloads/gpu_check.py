"""What scripts/gpu-check trains: DDP on NCCL. Rank 1 suffers the fault that the file `fault-GENERATION` names."""

import ctypes
import itertools
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from gpu_ballast import GENERATION, RANK, TIMEOUT_S, Ballast, device, note, random_digest

from ftrun.worker import Checkpointer


def fault_on_the_device():
    driver = ctypes.CDLL("libcuda.so.1")
    if hasattr(driver, "fake_illegal_access"):  # the stand-in, whose kernels cannot fail
        driver.fake_illegal_access()
    torch.zeros(1, device=device)[torch.tensor([1 << 30], device=device)].sum().item()


def capture_and_replay():
    """The capture lasts until ftrun looks into the standstill, and with the replay beyond --hang-timeout."""
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device=device)
    with torch.cuda.graph(graph):
        total += 1
        time.sleep(12)
    until = time.time() + TIMEOUT_S
    while time.time() < until:
        graph.replay()
        torch.cuda.synchronize()
        time.sleep(0.05)


if torch.cuda.device_count() == 1:
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # NCCL refuses two ranks on one GPU of one host
os.environ["LOCAL_RANK"] = str(device.index)  # from torch 2.15, NCCL goes by this
dist.init_process_group("nccl")
impatient = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128).to(device))
optimizer = torch.optim.AdamW(model.parameters())
ballast = Ballast()
state = {"model": model, "optimizer": optimizer, "ballast": ballast.numbers}
checkpointer = Checkpointer(state, "checkpoints", save_every_s=3600)
first = checkpointer.restore()
note("restored", step=first, is_whole=ballast.is_whole_at(first), random=random_digest())

for step in itertools.count(first + 1):
    optimizer.zero_grad()
    model(torch.randn(16, 128).to(device)).square().mean().backward()
    optimizer.step()
    ballast.move_to(step)
    torch.rand(8, device=device)
    order = Path(f"fault-{GENERATION}")
    is_due = torch.tensor([float(RANK and order.exists())]).to(device)
    dist.all_reduce(is_due, group=impatient)
    fault = order.read_text() if is_due.item() else ""
    note("step", step=step, random=random_digest())
    if fault == "graph":
        capture_and_replay()
        break
    if fault and RANK:
        note("fault")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        fault_on_the_device() if fault == "device" else time.sleep(3600)
    if fault:
        dist.all_reduce(is_due, group=impatient if fault == "timeout" else None)
        torch.cuda.synchronize()
    taken, began = checkpointer._taken, time.monotonic()
    checkpointer.step()
    if checkpointer._taken > taken >= 2:  # the first two lay their memory out
        note("snapshot", stall_s=time.monotonic() - began, is_pinned=checkpointer._images[0]._unpin is not None)
    time.sleep(0.05)
dist.destroy_process_group()
