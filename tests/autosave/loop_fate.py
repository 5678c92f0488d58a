"""What befalls a made-up script, by the variables KILL_AT, NOISE and EVERY."""

import os
import signal
import zlib

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ.get("FTRUN_GENERATION", "0"))
KILLS = [int(step) for step in os.environ.get("KILL_AT", "").split()]

if every := int(os.environ.get("EVERY", "0")):
    from ftrun.worker.saving import pace

    pace.steps_between = lambda *_: every


def fate(step):
    if RANK == 0:
        with open("steps", "a") as steps:
            print(step, file=steps)
    if KILLS[GENERATION : GENERATION + 1] == [step] and int(os.environ["WORLD_SIZE"]) - 1 == RANK:
        os.kill(os.getpid(), signal.SIGKILL)


def result(*values):
    torch.set_printoptions(precision=10, threshold=10**6)
    with open(f"result-{RANK}", "w") as file:
        print(zlib.crc32(repr(values).encode()), file=file)


def _add_noise(optimizer, *_):
    """As a GPU's rounding might, and otherwise in each process."""
    entropy = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None:
            weight.grad *= 1 + float(os.environ["NOISE"]) * torch.randn(weight.shape, generator=entropy)


if "NOISE" in os.environ:
    register_optimizer_step_pre_hook(_add_noise)
