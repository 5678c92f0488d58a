"""torch.distributed.checkpoint, resuming from FTRUN_RESUME_FROM."""

import os
import sys

import crash  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
state = {"model": model.state_dict(), "step": 0}
if resume_from := os.environ.get("FTRUN_RESUME_FROM"):
    dcp.load(state, checkpoint_id=resume_from)
print(f"starting after {state['step']} steps")
for step in range(state["step"] + 1, 9):
    with torch.no_grad():
        model[0].weight *= 0.9
    if step % 2 == 0:
        dcp.save(state | {"step": step}, checkpoint_id=f"{sys.argv[1]}/step-{step}")
print("finished after 8 steps")
dist.destroy_process_group()
