"""Hugging Face Trainer, resuming from whichever checkpoint it finds newest."""

import sys

import crash  # noqa: F401
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Report(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"starting after {state.global_step} steps")


folder = sys.argv[1]
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 8))]
arguments = TrainingArguments(folder, max_steps=8, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Report()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
print(f"finished after {trainer.state.global_step} steps")
