"""Jobs on the real CUDA build of torch, over the fake machine's GPUs."""

import os

import pytest
from support.fake_gpus import DRIVER
from support.jobs import REPO

VENV = REPO / "-".join(filter(None, [".venv-nccl", os.environ.get("NCCL_TORCH")]))


@pytest.fixture(autouse=True)
def on_the_fake_machine(job, fake_gpus):
    fake_gpus.set(DRIVER, count=4)
    job.python = str(VENV / "bin/python")
    job.env |= fake_gpus.env | {"LD_PRELOAD": str(VENV / "libcuda.so.1"), "XDG_CACHE_HOME": str(job.home / "cache")}
