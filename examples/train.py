"""An ordinary, resumable DDP script: it learns to tell three spirals apart.

It knows nothing of ftrun, and runs the same under torchrun.

    ftrun --nproc-per-node=4 --resume-arg='--resume {}' examples/train.py
"""

import argparse
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ARMS = 3
STEPS_PER_EPOCH = 25
BATCH = 240  # over all ranks, so the world's size may change without changing the training


def spirals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(ARMS, (count,), generator=generator)
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 5 * radius + labels * 2 * math.pi / ARMS + 0.15 * torch.randn(count, generator=generator)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


def join_world():
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checkpoint-dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", type=Path, help="the checkpoint to go on from; by default the newest")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--step-seconds", type=float, default=0.0, help="slow each step down, to have time to watch")
    args = parser.parse_args()

    device = join_world()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, ARMS)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)

    epochs_done = 0
    newest = max(args.checkpoint_dir.glob("epoch-*.pt"), key=lambda path: int(path.stem[6:]), default=None)
    if path := args.resume or newest:
        saved = torch.load(path, map_location=device)
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        epochs_done = saved["epoch"]
    model = DistributedDataParallel(net)

    for epoch in range(epochs_done + 1, args.epochs + 1):
        for step in range(STEPS_PER_EPOCH):
            points, labels = spirals(BATCH, seed=epoch * STEPS_PER_EPOCH + step)
            points, labels = points[rank::world_size].to(device), labels[rank::world_size].to(device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()
            time.sleep(args.step_seconds)
        if rank == 0:
            points, labels = spirals(2000, seed=0)
            accuracy = (net(points.to(device)).argmax(1).cpu() == labels).float().mean()
            args.checkpoint_dir.mkdir(parents=True, exist_ok=True)
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, args.checkpoint_dir / f"epoch-{epoch}.pt")
            print(f"epoch {epoch}: accuracy {accuracy:.1%}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
