"""DDP with AdamW and 6 MB of state. It saves with torch.save, or with the Checkpointer."""

import argparse
import datetime
import itertools
import os
import time

import torch
import torch.distributed as dist
from steplog import note_step

parser = argparse.ArgumentParser()
parser.add_argument("--checkpointer", action="store_true")
parser.add_argument("--pause-s", type=float, default=0.2, help="stands for the wait for a GPU")
parser.add_argument("--save-every-s", type=float, default=30)
args = parser.parse_args()

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(2))))
optimizer = torch.optim.AdamW(model.parameters())

first = 0
if args.checkpointer:
    from ftrun.worker import Checkpointer

    checkpointer = Checkpointer({"model": model, "optimizer": optimizer}, "saves", save_every_s=args.save_every_s)
    first = checkpointer.restore()
elif steps := [int(name[5:-3]) for name in os.listdir("saves") if name.startswith("step-")]:
    first = max(steps)
    saved = torch.load(f"saves/step-{first}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

saved_at = time.monotonic()
for step in itertools.count(first + 1):
    began = time.monotonic()
    if step > first + 1:  # so that a recovery's time holds no pause
        time.sleep(args.pause_s)
    optimizer.zero_grad()
    model(torch.randn(16, 512)).square().mean().backward()
    optimizer.step()
    note_step(step, time.monotonic() - began)
    if args.checkpointer:
        checkpointer.step()
    elif dist.get_rank() == 0 and time.monotonic() - saved_at >= args.save_every_s:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "unfinished")
        os.replace("unfinished", f"saves/step-{step}.pt")
        saved_at = time.monotonic()
