"""Accelerate with automatic checkpoint names, resuming from the highest."""

import sys
from pathlib import Path

import crash  # noqa: F401
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

project = ProjectConfiguration(sys.argv[1], automatic_checkpoint_naming=True)
accelerator = Accelerator(cpu=True, project_config=project)
model = torch.nn.Linear(16, 16)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
first = 0
if any(Path(sys.argv[1], "checkpoints").glob("checkpoint_*")):
    accelerator.load_state()
    first = int(optimizer.state_dict()["state"][0]["step"])
    project.iteration = first // 2
print(f"starting after {first} steps")
for step in range(first + 1, 9):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 16)).square().mean())
    optimizer.step()
    if step % 2 == 0:
        accelerator.save_state()
        accelerator.wait_for_everyone()
print("finished after 8 steps")
accelerator.end_training()
