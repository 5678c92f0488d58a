"""What befalls a made-up script, by the variables KILL_AT and EVERY."""

import os
import signal
import zlib

import torch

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
