"""Data-parallel SGD on gloo whose result depends on every step, in order, but not on the size of the world."""

import datetime
import json
import os
import time

import torch
import torch.distributed as dist

BATCH, RATE, SAVE_EVERY = 12, 0.01, 10


def fresh_state():
    return {"step": 0, "weights": torch.zeros(8, dtype=torch.float64), "sum": torch.zeros(8, dtype=torch.float64)}


def batch_of(step):
    return torch.randn(BATCH, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def advance(state, rank=0, world_size=1, reduce=lambda _: None):
    data = batch_of(state["step"])
    x, noise = data[rank::world_size, :8], data[rank::world_size, 8]
    gradient = x.T @ (x @ state["weights"] - x.sum(1) - noise) / BATCH
    reduce(gradient)
    state["weights"] -= RATE * gradient
    state["sum"] += state["weights"]  # the weights themselves forget a wrong step
    state["step"] += 1


def note(event, **fields):
    with open("notes.log", "a") as notes:
        generation = int(os.environ["FTRUN_GENERATION"])
        notes.write(json.dumps({"event": event, "generation": generation, "at": time.time(), **fields}) + "\n")


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    rank, world_size = dist.get_rank(), dist.get_world_size()
    resume_from = os.environ["FTRUN_RESUME_FROM"]
    state = torch.load(resume_from) if resume_from else fresh_state()
    note("resumed", step=state["step"], rank=rank, pid=os.getpid())
    while True:
        began, finish = time.time(), torch.tensor(float(os.path.exists("finish")))
        advance(state, rank, world_size, dist.all_reduce)
        dist.all_reduce(finish)
        if finish:
            break
        if rank == 0 and state["step"] % SAVE_EVERY == 0:
            print("saving step", state["step"])
            torch.save(state, f"checkpoints/run/step-{state['step']}.pt")
            note("saved", step=state["step"], began=began)
        time.sleep(0.05)
    if rank == 0:
        torch.save(state, "result.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
