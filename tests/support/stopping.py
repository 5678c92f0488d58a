"""Stopping a small training with SIGTERM after its step 8, and running the same command again."""

import textwrap

SET_UP = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, TensorDataset
    from ftrun.worker.saving import pace, requests, schedule
    pace.steps_between = requests.steps_between = lambda *_: 1
    schedule._PATIENCE_S = (0.5, 0.5, 0.5) if "UNEVEN" in os.environ else schedule._PATIENCE_S
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.randn(12, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(loss, step):
        optimizer.zero_grad(), loss.square().mean().backward(), optimizer.step()
        note("step", step=step)
        if step == 8 and os.path.exists("stop"):
            os.kill(os.getpid(), signal.SIGTERM)
"""
ONE_IMPORT_LESS = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # for a run that only gives the result to compare with
RESULT = '\nnote("result", weights=model.weight.tolist())'


def script(job, loop):
    return job.script(textwrap.dedent(SET_UP) + textwrap.dedent(loop) + RESULT)


def run_and_stop(job, path, **env):
    job.touch("stop")
    job.run("--autosave", "--no-standby", "--max-restarts=0", path, env=env, code=1)
    (job.home / "stop").unlink()


def stopped_and_resumed(job, loop):
    """Returns the steps and the output of the last job."""
    command = "--no-standby", "--max-restarts=1", "--restart-delay=0", script(job, loop)
    job.run(*command, env=ONE_IMPORT_LESS)
    run_and_stop(job, command[-1])
    before, output = len(job.notes("step")), job.run("--autosave", *command).output
    undisturbed, resumed = (note["weights"] for note in job.notes("result"))
    assert resumed == undisturbed
    return [note["step"] for note in job.notes("step")[before:]], output
