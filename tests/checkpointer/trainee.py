"""Training in which every part of the state shows in the loss. `orders.json` says what befalls each generation."""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn

from ftrun.worker import Checkpointer
from ftrun.worker.saving import pace

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GENERATION = int(os.environ.get("FTRUN_GENERATION", "0"))
ORDERS = json.loads(Path("orders.json").read_text())
FATE = ORDERS.get("fates", {}).get(str(GENERATION), {})


def note(event, **fields):
    with open("notes.log", "a") as notes:
        notes.write(json.dumps(dict(event=event, rank=RANK, generation=GENERATION, size=SIZE, **fields)) + "\n")


class Loader:
    """Its state differs by rank, and outgrows its room."""

    def __init__(self):
        self.generator, self.seen = torch.Generator().manual_seed(RANK), []

    def state_dict(self):
        return {"generator": self.generator.get_state(), "seen": self.seen}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.seen = state["seen"]

    def batch(self):
        self.seen += [random.random() + numpy.random.rand() for _ in range(50)]
        return torch.randn(12, 6, generator=self.generator) * self.seen[-1] + self.seen[len(self.seen) // 2]


def die_at_line(file, count):
    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.endswith(file):
            return None
        count -= event == "line"
        if count == 0:
            note("kill", victim=FATE["victim"], node=os.environ["TEST_NODE"], at=f"{file}:{frame.f_lineno}")
            os.kill(os.getppid() if FATE["victim"] == "agent" else os.getpid(), signal.SIGKILL)
            time.sleep(600)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)


def await_writer():
    for thread in threading.enumerate():
        if thread.name == "ftrun-checkpoint":
            thread.join()


pace.steps_between = lambda *_: 1
torch.set_num_threads(1)  # sums must be rounded alike however the ranks are spread over nodes
dist.init_process_group("gloo")
torch.manual_seed(0)
fixed = torch.randn(12, 6)
noisy = [] if ORDERS.get("same_at_any_size") else [nn.BatchNorm1d(7), nn.Dropout(0.3)]
net = nn.Sequential(nn.Linear(6, 7), *noisy, nn.Tanh(), nn.Linear(7, 1))
if ORDERS.get("fsdp"):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net)
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
for seed in (torch.manual_seed, random.seed, numpy.random.seed):
    seed(RANK)
loader = Loader()
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
checkpointer = Checkpointer(state, "run", save_every_s=ORDERS.get("save_every_s", 3600), keep=2)
first = checkpointer.restore()
note("start", step=first)
for step in range(first, ORDERS["steps"]):
    points = loader.batch() if noisy else fixed.roll(step, 1)
    mine = points if noisy else points[RANK::SIZE]
    loss = (model(mine) - mine[:, :1].sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    note("loss", step=step, loss=loss.item(), mean=float(net[1].running_mean.sum()) if noisy else 0)
    if FATE.get("rank") == RANK and step == first + 2:
        die_at_line(FATE["file"], FATE["lines"])
    checkpointer.step()
    if "rank" in FATE and step > first + 2:
        await_writer()  # or training might end before the writer has come to the fatal line
    if FATE.get("crash_after") == step + 1:
        os._exit(3) if RANK == 0 else time.sleep(600)
    if FATE.get("pause_after") == step + 1:
        note("paused")
        time.sleep(600)
checkpointer.save()
dist.destroy_process_group()
