"""DDP training that loses about a second to a crash. It also runs under torchrun and plain python.

ftrun --nproc-per-node=4 examples/train_with_checkpointer.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ftrun.worker import Checkpointer

BATCH = 240  # over all ranks, so the world's size may change without changing the training


def batch(step, rank, world_size):
    points = torch.randn(BATCH, 2, generator=torch.Generator().manual_seed(step))[rank::world_size]
    return points, (points[:, :1] * points[:, 1:]).sin()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checkpoint-dir", default="checkpoints")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--step-seconds", type=float, default=0.0, help="slow each step down, to have time to watch")
    args = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    if world_size > 1:
        dist.init_process_group("nccl" if on_gpus else "gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    checkpointer = Checkpointer({"model": model, "optimizer": optimizer, "scheduler": scheduler}, args.checkpoint_dir)
    for step in range(checkpointer.restore(), args.steps):
        points, values = batch(step, rank, world_size)
        loss = nn.functional.mse_loss(model(points.to(device)), values.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        time.sleep(args.step_seconds)
        checkpointer.step()
        if rank == 0 and (step + 1) % 100 == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")
    checkpointer.save()

    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
