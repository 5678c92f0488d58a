"""Accelerate saving on the main process alone, and deleting its only checkpoint before it writes the next."""

import sys
from pathlib import Path

import crash
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

project = ProjectConfiguration(sys.argv[1], automatic_checkpoint_naming=True, total_limit=1)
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
    crash.after_step(step)
    if step % 2 == 0:
        if accelerator.is_main_process:
            accelerator.save_state()
        else:
            accelerator.wait_for_everyone()  # save_state has a barrier between deleting and writing
print("finished after 8 steps")
accelerator.end_training()
