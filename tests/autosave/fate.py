"""What befalls a training script, by `orders`: in each generation, a kill at some point of some step."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ.get("FTRUN_GENERATION", "0"))
ORDERS = json.loads(Path("orders").read_text())
FATE = ORDERS.get("fates", {}).get(str(GENERATION), {})
is_reference = False


def note(event, **fields):
    with open("notes.log", "a") as notes:
        notes.write(json.dumps(dict(event=event, rank=RANK, generation=GENERATION, **fields)) + "\n")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _die_after_lines(count):
    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.endswith(("saving/image.py", "saving/saver.py")):
            return None
        count -= event == "line" and frame.f_code.co_name in ("_copy", "copying_ahead", "_copying_pairs")
        return trace if count else die()

    sys.settrace(trace)


def at_step(step, **fields):
    """As the step begins."""
    if is_reference:
        return
    note("step", step=step, **fields)
    time.sleep(ORDERS.get("pause_s", 0))
    if FATE.get("step") != step or FATE.get("rank", 0) != RANK:
        return
    match FATE["where"]:
        case "step":
            die()
        case "optimizer":
            register_optimizer_step_post_hook(die)
        case "save":
            sys.modules["ftrun.worker.saving.capture"].as_torch_file = die
        case "slot":
            _die_after_lines(FATE["lines"])
        case "signal":
            os.kill(os.getpid(), signal.SIGTERM)


def run(train):
    """`train` returns the weights. The first generation also trains as if there were no ftrun, to compare with."""
    global is_reference
    if ORDERS.get("snapshot_each_step"):
        from ftrun.worker.saving import pace

        pace.steps_between = lambda *_: 1
    if ORDERS.get("compare"):
        from ftrun.worker.saving.requests import hook

        hook().is_served = True  # the reference run goes round ftrun, which would warn of that
    for is_reference in [True] * (ORDERS.get("compare", False) and not GENERATION) + [False]:
        weights = b"".join(bytes(weight.detach().flatten().view(torch.uint8).tolist()) for weight in train())
        note("reference" if is_reference else "weights", digest=hashlib.sha1(weights).hexdigest())
