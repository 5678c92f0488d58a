"""The training of train.py, with snapshots in memory and their copies on peers."""

import datetime
import os
import time

import torch
import torch.distributed as dist
from train import SAVE_EVERY, advance, fresh_state, note

from ftrun.worker import Checkpointer

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
rank, world_size, state = dist.get_rank(), dist.get_world_size(), fresh_state()
checkpointer = Checkpointer({"state": state}, save_every_s=20)
note("resumed", step=checkpointer.restore(), rank=rank, pid=os.getpid())
while True:
    began, finish = time.time(), torch.tensor(float(os.path.exists("finish")))
    advance(state, rank, world_size, dist.all_reduce)
    dist.all_reduce(finish)
    if finish:
        break
    checkpointer.step()
    if rank == 0 and state["step"] % SAVE_EVERY == 0:
        note("trained", step=state["step"], began=began)
    time.sleep(0.05)
if rank == 0:
    torch.save(state, "result.pt")
dist.destroy_process_group()
