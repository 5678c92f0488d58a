"""The check of a resume, with a restore that is broken on purpose."""

import os
from contextlib import closing

import pytest
from support.jobs import Job

# BREAK names what goes wrong in the second generation, after ftrun has repaired all that it can.
SCRIPT = """
    import torch, torch.distributed as dist
    from ftrun.worker.saving import loaders, pace
    from ftrun.worker.saving.check import LiveState
    pace.steps_between = lambda *_: 3
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(torch.randn(40, 4) + RANK, batch_size=2, shuffle=True)

    def then(holder, name, spoil):
        original = getattr(holder, name)
        setattr(holder, name, lambda *it: spoil(original(*it)))

    if BREAK := os.environ.get("BREAK") if GENERATION == 1 else None:
        if BREAK in ("weight", "Adam"):
            put = LiveState._put
            LiveState._put = lambda self, key, saved, *rest: put(self, key, saved + key.startswith(KIND), *rest)
            KIND = "weight" if BREAK == "weight" else "optimizer"
        elif BREAK == "data":
            expect = loaders.expect
            loaders.expect = lambda places: expect([{**it, "count": it["count"] - 1} for it in places])
        else:
            then(LiveState, "restore_the_rest", lambda _: schedule.step() if BREAK == "schedule" else torch.rand(1))

    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step(), schedule.step()
        if step == 11 and not GENERATION and "BREAK" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
    note("result", weights=net[0].weight.tolist())
"""
PARTS = {
    "weight": "the weights",
    "Adam": "the optimizer's state",
    "schedule": "the schedule",
    "random": "the random state",
    "data": "the place in the data",
}


@pytest.fixture(scope="module")
def undisturbed_weights(tmp_path_factory):
    with closing(Job(tmp_path_factory.mktemp("undisturbed"))) as job:
        job.run("--no-standby", job.script(SCRIPT))
    [result] = job.notes("result")
    return result["weights"]


@pytest.mark.parametrize("part", PARTS)
def test_each_part_that_comes_back_wrong_is_caught_and_the_result_is_an_undisturbed_one(job, part, undisturbed_weights):
    output = job.run("--autosave", "--no-standby", "--restart-delay=0", job.script(SCRIPT), env={"BREAK": part}).output
    [complaint] = [row for row in output.splitlines() if "has failed its check" in row]
    [resumed] = job.notes("result")
    assert PARTS[part] in complaint and resumed["weights"] == undisturbed_weights


NOISY = """
    import random, torch, torch.distributed as dist
    from ftrun.worker.saving import pace
    pace.steps_between = lambda *_: 5
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(28, 8) + RANK, batch_size=4, shuffle=True)
    resumes = int(sys.argv[1])

    def noise(gradient):  # as a GPU's rounding might, and otherwise in each generation
        entropy = torch.Generator().manual_seed(int(os.environ["FTRUN_GENERATION"]))
        return gradient * (1 + 1e-4 * torch.randn(gradient.shape, generator=entropy))

    def is_fatal(step):
        generation = int(os.environ["FTRUN_GENERATION"])
        return generation < resumes and step == 14 * generation + 12 + random.Random(generation).randrange(5)

    for epoch in range(2 * resumes + 3):
        for number, batch in enumerate(loader):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            for weight in net.parameters():
                weight.grad = noise(weight.grad)
            optimizer.step()
            if RANK == 2 and is_fatal(7 * epoch + number):
                os.kill(os.getpid(), signal.SIGKILL)
"""


def test_three_ranks_with_noise_on_their_gradients_raise_no_false_alarm(job):
    resumes = int(os.environ.get("NOISY_RESUMES", "3"))
    options = "--autosave", "--nproc-per-node=3", "--restart-delay=0", f"--max-restarts={resumes}"
    node = job.start(*options, job.script(NOISY), resumes)
    assert node.exit_code(300 + 20 * resumes) == 0
    assert "failed its check" not in node.output and node.output.count("ftrun: checked step") == resumes


REHEARSED = """
    import torch
    torch.manual_seed(0)
    net, start = torch.nn.Linear(4, 4), 0
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    data, forgets = torch.randn(9999, 4), sys.argv[1]
    if path := os.environ.get("FTRUN_RESUME_FROM"):
        state = torch.load(path)
        net.load_state_dict(state["model"])
        start = state["step"]
        forgets == "optimizer" or optimizer.load_state_dict(state["optimizer"])
        optimizer.param_groups[0]["lr"] = state["optimizer"]["param_groups"][0]["lr"] if forgets != "rate" else 0.001
    loader = torch.utils.data.DataLoader(data, sampler=range(start * (forgets != "data"), 9999))
    for step, batch in enumerate(loader, start + 1):
        optimizer.zero_grad()
        net(batch).square().sum().backward()
        optimizer.step(), schedule.step(), time.sleep(0.01)
        if step == 5:
            torch.save({"step": step, "model": net.state_dict(), "optimizer": optimizer.state_dict()}, "ckpt-5.pt")
        if GENERATION and step == 10:
            break
"""


@pytest.mark.parametrize(
    ("forgets", "verdict"),
    [
        ("nothing", "rehearsal passed"),
        ("optimizer", "its resume loses the optimizer's state"),
        ("rate", "its resume loses the learning rate"),
        ("data", "its resume loses the place in the data"),
    ],
)
def test_a_rehearsal_tells_what_a_scripts_own_resume_loses(job, forgets, verdict):
    assert verdict in job.run("--rehearse", "--no-standby", job.script(REHEARSED), forgets).output
