"""RETURNN, which finds its newest epoch by itself. Each epoch is two steps."""

import sys
import tempfile
from pathlib import Path

import crash  # noqa: F401
from returnn import __main__ as returnn

CONFIG = """#!returnn.py
import torch
import returnn.frontend as rf

backend, task, device = "torch", "train", "cpu"
train = {"class": "DummyDataset", "input_dim": 16, "output_dim": 2, "num_seqs": 2}
extern_data = {"data": {"dim": 16}, "classes": {"dim": 2, "sparse": True}}
batch_size, max_seqs, num_epochs, learning_rate = 100, 1, 4, 0.01
optimizer = {"class": "adam"}
rf_native_opt = False  # or each test compiles C++ first
torch_dataloader_opts = {"num_workers": 0}

def get_model(**_):
    return torch.nn.Linear(16, 16)

def train_step(*, model, extern_data, **_):
    if not hasattr(model, "started"):
        model.started = True
        print(f"starting after {rf.get_run_ctx().step} steps")
    rf.get_run_ctx().mark_as_loss(model(extern_data["data"].raw_tensor).square().mean(), "square")
"""

if __name__ == "__main__":  # RETURNN spawns helpers, which import this file
    with tempfile.NamedTemporaryFile("w", dir=Path(sys.argv[1]).parent, suffix=".config") as config:
        print(CONFIG, f"model = {sys.argv[1] + '/epoch'!r}", sep="\n", file=config, flush=True)
        returnn.main(["rnn.py", config.name])
    print(f"finished after {returnn.engine.global_train_step} steps")
