"""The position in the data, when the number of ranks changes."""

import re
import textwrap

from support.jobs import REPO

SET_UP = """
    import itertools, torch, torch.distributed as dist
    from torch.utils.data import DataLoader
    from ftrun.worker import Checkpointer
    from ftrun.worker.saving import pace
    pace.steps_between = lambda *_: 1
    dist.init_process_group("gloo")
    rank, world_size = RANK, dist.get_world_size()
    torch.manual_seed(0)  # there is no DDP to give all ranks the same weights
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
"""


def test_the_manuals_recipe_skips_and_repeats_no_sample(job):
    (recipe,) = re.findall(r"```python\n(def indices.*?)```", (REPO / "docs/checkpointer.md").read_text(), re.S)
    training = """
    dataset, batch_size, epochs = range(23), 2, 3

    def train_one_step(batch):
        dist.barrier()
        if world_size == 3 and progress["samples"] == 30:  # within the second epoch
            os._exit(3)
        note("batch", done=progress["samples"], samples=batch.tolist())
    """
    script = job.script(textwrap.dedent(SET_UP + training) + recipe)
    job.run("--nproc-per-node=3", "--max-restarts=0", script, code=1)
    assert "WARNING" not in job.run("--nproc-per-node=2", script).output
    order = []
    for done in sorted({each["done"] for each in job.notes("batch")}):
        batches = [each["samples"] for each in sorted(job.notes("batch", done=done), key=lambda each: each["rank"])]
        order += [sample for column in zip(*batches, strict=True) for sample in column]
    epochs = [order[start : start + 23] for start in (0, 23, 46)]
    assert len(order) == 70 and [sorted(epoch) for epoch in epochs] == [list(range(23))] * 3 and epochs[0] != epochs[1]


def test_it_names_the_state_that_was_each_ranks_own(job):
    body = """
    class Loader:
        state_dict = lambda self: {"batches": 5}
        load_state_dict = lambda self, state: None

    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "loader": Loader(),
        "same": {"epoch": 1, "mean": torch.ones(2), "scalar": torch.tensor(1), "none": torch.zeros(0)},
        "offsets": {"at": torch.tensor([rank])},
    }
    checkpointer = Checkpointer(state, "run")
    checkpointer.restore()
    checkpointer.save()
    """
    script = job.script(SET_UP + body)
    assert "WARNING" not in job.run("--nproc-per-node=2", script).output
    changed, unchanged = job.run(script).output, job.run(script).output
    assert "step-0 is from a world of 2, and this one is of 1" in changed and "own 'loader', 'offsets';" in changed
    assert "WARNING" not in unchanged
