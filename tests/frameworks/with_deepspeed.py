"""DeepSpeed's ZeRO stage 2 on its CPU accelerator, resuming from the tag in `latest`."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import crash
import deepspeed
import torch

deepspeed.ops.__compatible_ops__ = {}  # or it compiles an all-reduce over shared memory, which gloo can stand in for
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
engine.load_checkpoint(sys.argv[1])
print(f"starting after {engine.global_steps} steps")
for step in range(engine.global_steps + 1, 9):
    engine.backward(engine(torch.randn(4, 16)).square().mean())
    engine.step()
    crash.after_step(step)
    if step % 2 == 0:
        engine.save_checkpoint(sys.argv[1])
print(f"finished after {engine.global_steps} steps")
torch.distributed.destroy_process_group()
