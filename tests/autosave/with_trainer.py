"""A Trainer script with dropout, accumulation, evaluations and three epochs."""

import os
import sys

import fate
from fate import ORDERS

KIND = ORDERS.get("kind")
if KIND == "deepspeed":
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles an all-reduce over shared memory
else:
    sys.modules["deepspeed"] = None  # accelerate would spend seconds on importing it
if KIND != "lora":
    sys.modules["peft"] = None

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments  # noqa: E402


class Watch(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        fate.at_step(state.global_step + 1)

    def on_save(self, args, state, control, **_):
        fate.note("on_save", step=state.global_step, folder=sorted(os.listdir(args.output_dir)))


class Sampling(Trainer):
    """Like GRPO, it samples once for several batches. Like DPO, it moves a reference model now and then."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reference, self.batches, self.sampled = torch.nn.Linear(1, 1).requires_grad_(False), 0, None

    def compute_loss(self, model, inputs, *arguments, **options):
        loss = super().compute_loss(model, inputs, *arguments, **options)
        if not model.training:
            return loss
        if self.batches % 7 == 0:
            self.sampled = {"scale": torch.rand(1)}
            self.reference.bias.data.lerp_(loss.detach(), 0.1)
            assert not vars(self).keys() & vars(Trainer).keys() - {"train_dataset"}  # so it still pickles
        self.batches += 1
        return loss * (2 + self.reference(self.sampled["scale"]).sum())


def masking(rows):
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


def train():
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (44, 8))]
    settings = {"max_steps": 14, "save_strategy": "no", "eval_strategy": "epoch"}
    if KIND == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1))
        model.base_model.model.transformer.ln_f.requires_grad_()  # PEFT does not save it
    if KIND == "experts":  # Trainer's save renames their tensors, and its sampler draws from the global generator
        sizes = {"hidden_size": 8, "moe_intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        config = transformers.Qwen3MoeConfig(
            vocab_size=16, num_hidden_layers=1, num_experts=2, num_experts_per_tok=2, **sizes
        )
        if not os.path.exists("base"):
            with torch.random.fork_rng():
                transformers.Qwen3MoeForCausalLM(config).save_pretrained("base")
        model = transformers.AutoModelForCausalLM.from_pretrained("base", attention_dropout=0.1)
        is_new = hasattr(TrainingArguments, "train_sampling_strategy")
        settings |= {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}
        settings["eval_on_start"] = True
    if KIND == "deepspeed":
        zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        sizes = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        settings |= {"deepspeed": {**sizes, "zero_optimization": zero}, "eval_strategy": "no"}
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        use_cpu=not ORDERS.get("on_gpu"),
        ddp_backend="nccl" if ORDERS.get("on_gpu") else "gloo",
        report_to=[],
        disable_tqdm=True,
        **settings | ORDERS.get("settings", {}),
    )
    trainer = (Trainer if KIND else Sampling)(
        model, arguments, masking, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Watch()]
    )
    asked = ORDERS.get("resume", {}).get(str(fate.GENERATION))
    if asked == "newest":
        asked = transformers.trainer_utils.get_last_checkpoint("out")
    (Trainer.train.__wrapped__ if fate.is_reference else Trainer.train)(trainer, asked)
    return model.parameters()


fate.run(train)
