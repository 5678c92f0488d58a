"""The Checkpointer and the standbys touch no GPU that the script has not."""

import pytest
from support.fake_gpus import DRIVER

WITHOUT_SET_DEVICE = """
    import torch, torch.distributed as dist
    from ftrun.worker import Checkpointer
    device = torch.device("cuda", RANK)
    dist.init_process_group("gloo")
    numbers = {"own": torch.tensor([7.0 + RANK]).to(device)}
    checkpointer = Checkpointer({"model": torch.nn.Linear(4, 4).to(device), "numbers": numbers})
    checkpointer.restore()
    generator = torch.cuda.default_generators[RANK]
    note("restored", offset=generator.get_offset(), numbers={k: (str(v.device), v.item()) for k, v in numbers.items()})
    if not GENERATION:
        generator.set_offset(40)
        numbers["new"] = torch.tensor([3.0]).to(device)
        checkpointer.step(); checkpointer.save(); dist.barrier()
    os._exit(not GENERATION)
"""


@pytest.mark.parametrize("cannot_pin", [0, 1])
def test_the_checkpointer_takes_the_gpu_from_the_state(job, fake_gpus, cannot_pin):
    fake_gpus.set(DRIVER, cannot_pin=cannot_pin)
    job.run("--nproc-per-node=2", "--checkpoint-dir=out", job.script(WITHOUT_SET_DEVICE))
    [note] = job.notes("restored", generation=1, rank=1)
    assert (note["offset"], note["numbers"]) == (40, {"own": ["cuda:1", 8], "new": ["cuda:1", 3]})
    assert set(fake_gpus.events("context on GPU 0")) == {start["pid"] for start in job.notes(rank=0)}
    assert bool(fake_gpus.events("pinned copy of 64 bytes")) != cannot_pin  # the weights


def test_a_standby_may_ask_about_the_gpu_but_repeats_no_import_that_makes_a_context(job, parking, fake_gpus):
    parking.install("lib", "import torch; torch.cuda.get_device_capability()")
    parking.install("risky", "import torch; torch.ones(1).cuda(); import colorsys")
    node = parking.start("import lib, risky")
    parking.parked_with_all()
    node.says("standbys leave out risky and the imports after it: it makes a CUDA context")
    assert fake_gpus.events("context") == [parking.ready(0)["pid"]]
    assert parking.restart()["warm"] == ["lib"]
