"""What scripts/gpu-check trains under --autosave: FSDP2, in a loop that knows nothing of ftrun."""

import itertools
import os
import signal
import time

import torch
import torch.distributed as dist
from gpu_ballast import GENERATION, RANK, Ballast, device, note
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl", device_id=device)
mesh = init_device_mesh("cuda", (dist.get_world_size(),))
torch.manual_seed(0)
layers = [fully_shard(torch.nn.Linear(128, 128).to(device), mesh=mesh) for _ in range(2)]
model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
ballast, order = Ballast(), f"fault-{GENERATION}"

for step in itertools.count(1):
    if GENERATION:
        note("ballast", step=step, is_whole=ballast.is_whole_at(step - 1))
    optimizer.zero_grad()
    model(torch.randn(16, 128).to(device)).square().mean().backward()
    optimizer.step()
    ballast.move_to(step)
    note("step", step=step)
    if RANK and os.path.exists(order):
        note("fault")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
