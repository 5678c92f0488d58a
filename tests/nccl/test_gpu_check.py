import subprocess

import pytest
from support.fake_gpus import DRIVER
from support.jobs import REPO


@pytest.mark.timeout(900)
def test_a_rehearsal_on_one_gpu(job, fake_gpus):
    fake_gpus.set(DRIVER, count=1)
    command = [job.python, REPO / "scripts/gpu-check", "--megabytes=10", "--patience=2"]
    done = subprocess.run(command, cwd=job.home, env=job.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [report] = job.home.glob("gpu-check-*.txt")
    assert report.read_text().count("\nok ") == 11 and "1 x Stand-in GPU" in report.read_text()
