"""Hugging Face's Trainer on a tiny GPT-2."""

import time

import torch
from steplog import note_step
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Pace(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note_step(state.global_step)
        time.sleep(0.2)  # stands for the wait for a GPU


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (256, 8))]
arguments = TrainingArguments("saves", max_steps=10**6, save_steps=10, use_cpu=True, report_to=[], disable_tqdm=True)
Trainer(model, arguments, train_dataset=data, callbacks=[Pace()]).train(get_last_checkpoint("saves"))
