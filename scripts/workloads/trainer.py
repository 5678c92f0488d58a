"""Hugging Face's Trainer on a GPT-2. It saves now and then, resumes by itself, and knows nothing of ftrun."""

import argparse
import datetime
import time

import torch
from steplog import note_step
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--save-steps", type=int, default=140, help="the default takes 30 s")
parser.add_argument("--width", type=int, default=8, help="2624 gives 1 GB of state")
args = parser.parse_args()


class Pace(TrainerCallback):
    def on_train_begin(self, *_, **__):
        # Only now: a node that starts cold takes about as long to arrive.
        if torch.distributed.is_initialized():
            torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=10))
        self.pause_s = 0  # so that a recovery's time holds no pause

    def on_step_begin(self, *_, **__):
        self.began = time.monotonic()
        time.sleep(self.pause_s)
        self.pause_s = 0.2  # stands for the wait for a GPU

    def on_step_end(self, args, state, control, **_):
        note_step(state.global_step, time.monotonic() - self.began)


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=args.width, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (4096, 8))]
arguments = TrainingArguments(
    "saves",
    max_steps=10**6,
    save_steps=args.save_steps,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=data, callbacks=[Pace()]).train(get_last_checkpoint("saves"))
