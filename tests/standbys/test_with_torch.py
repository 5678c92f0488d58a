"""Standbys under real training."""

import os
import signal

import pytest

TRAIN = """
    import random, numpy, torch, torch.distributed as dist, lib
    from ftrun.worker import Checkpointer
    draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]

    if GENERATION and RANK == 0:  # late to serve the store
        wait_for("knocking")
        time.sleep(0.3)
    touch("knocking") if GENERATION and RANK else None
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpointer = Checkpointer({"model": model, "optimizer": optimizer})
    seen = {"draws": draws, "resumed": checkpointer.restore()}
    for _ in range(1 if GENERATION else 20):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.1)
        checkpointer.step()
"""


def test_warm_ranks_resume_from_a_snapshot_with_random_streams_of_their_own(job, parking):
    del job.env["PYTHONDONTWRITEBYTECODE"]
    env = {"TORCH_CPP_LOG_LEVEL": "INFO", "TORCH_DISTRIBUTED_DEBUG": "INFO"}
    node = parking.start(TRAIN, "--nproc-per-node=2", "--checkpoint-dir=saves", env=env)
    pids = parking.parked_with_all(2)
    parking.restart()
    cold, warm = ([parking.ready(generation, rank) for rank in range(2)] for generation in range(2))
    assert {each["pid"] for each in warm} == set(pids)
    assert [each["warm"] for each in warm] == [["lib"], ["lib"]]
    assert "leave out" not in node.output

    assert warm[0]["seen"]["resumed"] == warm[1]["seen"]["resumed"] > 0
    assert f"resuming from step {warm[0]['seen']['resumed']} in memory" in node.output
    for stream in zip(*(each["seen"]["draws"] for each in cold + warm), strict=True):
        assert len(set(stream)) == 4

    assert "The client socket has connected" in node.output
    assert "will retry" not in node.output, "a rank came before the store was served, and backed off"
    (recovery,) = job.until(lambda: job.journal("recovery"))
    stages = {f"{each}_s" for each in ("detect", "teardown", "gpu_release", "rendezvous", "start", "first_step")}
    assert stages <= set(recovery)


@pytest.mark.parametrize("rank_0_serves", ["0", "1"])
def test_a_warm_rank_waits_for_a_cold_ones_imports_beyond_the_scripts_timeout(job, parking, rank_0_serves):
    parking.install("lib", "time.sleep(30 if 'ftrun: standby' in open('/proc/self/cmdline').read() else 0)")
    script = """
        import datetime, torch.distributed as dist, lib
        time.sleep(12 if (GENERATION, RANK) == (1, 1) else 0)  # the rest of its imports
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10 if GENERATION == 1 else 300))
    """
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": rank_0_serves}
    parking.start(script, "--nproc-per-node=2", env=env)
    pids = parking.parked_with_all(2)
    os.kill(parking.events("parked", local_rank=1)[-1]["pid"], signal.SIGKILL)
    assert parking.restart()["generation"] == 1
    assert [parking.ready(1, rank)["pid"] in pids for rank in range(2)] == [True, False]


@pytest.mark.timeout(700)
def test_lightning_and_the_trainer_are_preloaded(job, parking):
    body = """
        import rich.console
        import numpy, accelerate, lightning, pytorch_lightning, lightning_fabric
        from transformers import Trainer
        accelerate.utils.extract_model_from_parallel(lightning.LightningModule())  # imports DeepSpeed, as in Trainer
        import lib
        watched = ("torch", "transformers", "lightning", "deepspeed")
        seen = sorted(name for name in sys.modules if name.partition(".")[0] in watched)
    """
    node = parking.start(body)
    parking.parked_with_all(patience_s=600)
    assert "leave out" not in node.output and "deepspeed" in job.journal("standby", state="parked")[-1]["libraries"]
    warm = parking.restart()
    assert (warm["warm"], warm["seen"]) == (["lib"], parking.ready(0)["seen"])


def test_a_patch_of_torch_before_transformers_survives_a_restart(job, parking):
    body = """
        import torch
        class CappedReLU(torch.nn.ReLU):
            def forward(self, x): return x.clamp(0, 1)
        torch.nn.ReLU = CappedReLU
        from transformers.activations import ACT2FN
        import lib
        seen = ACT2FN["relu"](torch.tensor(5.0)).item()
    """
    node = parking.start(body)
    parking.parked_with_all()
    assert parking.restart()["seen"] == 1.0 and "torch.nn.ReLU had been changed" in node.output


@pytest.mark.parametrize("module", ["torch.onnx.symbolic_helper", "yaml"], ids=["as torchvision does", "with Cython"])
def test_an_ordinary_import_is_not_taken_for_a_patch(job, parking, module):
    del job.env["PYTHONDONTWRITEBYTECODE"]
    node = parking.start(f"import torch, {module}, numpy.random, lib")
    parking.parked_with_all()
    assert parking.restart()["warm"] == ["lib"], node.output


def test_the_patches_of_autosave_do_not_make_a_restart_cold(job, parking):
    del job.env["PYTHONDONTWRITEBYTECODE"]
    script = """
        import torch
        from ftrun.worker.saving import pace, patching
        torch.utils.data.DataLoader([0])
        with patching.wrapped(torch, "load", pace.Pace(0).put_off):  # as an adapter does with its own methods
            import lib
    """
    node = parking.start(script, "--autosave")
    parking.parked_with_all()
    assert parking.restart()["warm"] == ["lib"], node.output
