"""The training of train.py on three ranks, by a Trainer that never saves and never resumes."""

import os
import sys
import time

sys.modules["deepspeed"] = sys.modules["peft"] = None  # they would only take seconds to import

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from train import BATCH, RATE, SAVE_EVERY, batch_of, fresh_state, note  # noqa: E402
from transformers import Trainer, TrainerCallback, TrainingArguments  # noqa: E402


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * 100_000

    def __getitem__(self, index):
        return {"rows": batch_of(index // BATCH)[index % BATCH]}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(fresh_state()["weights"])
        self.register_buffer("sum", fresh_state()["sum"])

    def forward(self, rows):
        x, noise = rows[:, :8], rows[:, 8]
        return {"loss": (x @ self.weights - x.sum(1) - noise).square().mean() / 2}


class Watch(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        note("resumed", step=state.global_step, rank=dist.get_rank(), pid=os.getpid())

    def on_step_begin(self, *_, **__):
        time.sleep(0.1)
        self.began = time.time()

    def on_step_end(self, args, state, control, **_):
        model.sum += model.weights.detach()
        finish = torch.tensor(float(os.path.exists("finish")))
        dist.all_reduce(finish)
        control.should_training_stop = bool(finish)
        if dist.get_rank() == 0 and state.global_step % SAVE_EVERY == 0:
            note("trained", step=state.global_step, began=self.began)


model = Model()
arguments = TrainingArguments(
    "checkpoints/run",
    per_device_train_batch_size=BATCH // 3,
    train_sampling_strategy="sequential",
    optim="sgd",
    learning_rate=RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    logging_strategy="no",
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=Rows(), callbacks=[Watch()])
trainer.train()
if dist.get_rank() == 0:
    torch.save({"step": trainer.state.global_step, **model.state_dict()}, "result.pt")
