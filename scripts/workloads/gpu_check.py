"""What scripts/gpu-check trains: DDP on NCCL. Rank 1 suffers the fault that the file `fault-GENERATION` names."""

import ctypes
import itertools
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ftrun.worker import Checkpointer

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
BALLAST_MB, TIMEOUT_S = map(int, sys.argv[1:3])


def note(event, **fields):
    fields = {"event": event, "rank": RANK, "generation": GENERATION, "pid": os.getpid(), "at": time.time(), **fields}
    with open("notes.log", "a") as notes:
        notes.write(json.dumps(fields) + "\n")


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


device = torch.device("cuda", RANK % torch.cuda.device_count())
if torch.cuda.device_count() == 1:
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # NCCL refuses two ranks on one GPU of one host
torch.cuda.set_device(device)
dist.init_process_group("nccl")
impatient = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128).to(device))
optimizer = torch.optim.AdamW(model.parameters())
own = torch.zeros(1).to(device)  # the step
ballast = torch.zeros(BALLAST_MB * 10**6, dtype=torch.uint8, device=device)
state = {"model": model, "optimizer": optimizer, "own": own, "ballast": ballast}
checkpointer = Checkpointer(state, "checkpoints", save_every_s=3600)
first = checkpointer.restore()
note("restored", step=first, on_gpu=own.item())

for step in itertools.count(first + 1):
    optimizer.zero_grad()
    model(torch.randn(16, 128).to(device)).square().mean().backward()
    optimizer.step()
    own.copy_(torch.tensor([float(step)]))
    order = Path(f"fault-{GENERATION}")
    is_due = torch.tensor([float(RANK and order.exists())]).to(device)
    dist.all_reduce(is_due, group=impatient)
    fault = order.read_text() if is_due.item() else ""
    note("step", step=step)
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
