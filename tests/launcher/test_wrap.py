"""ftrun --wrap, and what other tools expect around a job."""

import os
import signal
import sys

import pytest
from support.jobs import STEADY, until

CRASHES_ONCE = """
    note("environment", path=os.environ.get("PYTHONPATH", ""), words=sys.argv[1:])
    meet()
    sys.exit(3 if (RANK, GENERATION) == (1, 0) else 0)
"""
TORCHRUNS = "--standalone --nproc-per-node=2 --max-restarts=0 job.py 'a b'"
IN_PROCESS = "import shlex; from torch.distributed import run; run.main(shlex.split(%r))"
STARTS = {
    "a program": ["sh", "-c", f"PYTHONPATH=own torchrun {TORCHRUNS}"],
    "a module": ["sh", "-c", f"python -m torch.distributed.run {TORCHRUNS}"],
    "in its own process": ["python", "-c", IN_PROCESS % TORCHRUNS],
    "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "job.py", "a b"],
}


@pytest.fixture(autouse=True)
def tools_on_the_path(job):
    job.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), job.env["PATH"]])


@pytest.mark.parametrize("way", STARTS)
def test_a_job_recovers_however_the_command_starts_torchrun(job, way):
    job.script(CRASHES_ONCE)
    job.run("--wrap", *STARTS[way])
    seen = job.notes("environment", generation=1)
    assert [note["words"] for note in seen] == [["a b"]] * 2 and "wrap/boot" not in seen[0]["path"]


def test_ftruns_options_apply_to_the_job_and_its_exit_code_passes_through_a_tool(job):
    job.script(CRASHES_ONCE)
    job.run("--max-restarts=0", "--wrap", "sh", "-c", f"torchrun {TORCHRUNS} || exit 77", code=1)
    assert job.generations() == 1


def test_a_signal_reaches_the_job_before_the_tool_and_no_further_job_starts(job):
    job.script(f"    signal.signal(signal.SIGTERM, lambda *_: (note('told'), os._exit(0))); note('ready'){STEADY}")
    node = job.start("--wrap", "sh", "-c", f"torchrun {TORCHRUNS}; torchrun {TORCHRUNS}")
    job.until(lambda: len(job.notes("ready")) == 2)
    node.process.send_signal(signal.SIGTERM)
    assert node.exit_code() == 143 and len(job.notes("told")) == len(job.notes()) == 2


def test_a_command_that_never_starts_torchrun_keeps_its_exit_code(job):
    assert "never started torchrun" in job.run("--wrap", "sh", "-c", "exit 5", code=5).output
    assert "was not found" in job.run("--wrap", "no-such-tool", code=2).output


@pytest.mark.parametrize("own_id", [None, "mine"])
def test_a_job_that_restarts_stays_one_wandb_run(job, own_id):
    script = """
        import wandb
        note("run", id=wandb.init(mode="offline").id)
        wandb.finish()
        sys.exit(0 if GENERATION else 3)
    """
    job.run(job.script(script), env={"WANDB_RUN_ID": own_id, "WANDB_ERROR_REPORTING": "false", "HOME": str(job.home)})
    first, second = (note["id"] for note in job.notes("run"))
    assert first == second == (own_id or first)


@pytest.mark.parametrize("trap", ["", "trap true TERM;"])
def test_a_stopped_job_never_ends_as_a_success(job, trap):
    job.script(f"    note('ready'){STEADY}")
    node = job.start("--wrap", "sh", "-c", f"{trap} torchrun {TORCHRUNS}; : > published")
    job.until(lambda: len(job.notes("ready")) == 2)
    node.process.send_signal(signal.SIGTERM)
    assert node.exit_code() == 143 and (job.home / "published").exists() == bool(trap)


def test_a_job_that_starts_after_the_command_has_ended_is_looked_after(job):
    job.script(CRASHES_ONCE)
    later = f'while [ -d "$_FTRUN_WRAP" ]; do sleep 0.1; done; torchrun {TORCHRUNS}; echo $? > code'
    job.start("--wrap", "sh", "-c", f"({later}) &")
    until(lambda: (job.home / "code").exists() and (job.home / "code").read_text(), "the job's end")
    assert (job.home / "code").read_text() == "0\n" and len(job.notes("environment", generation=1)) == 2
