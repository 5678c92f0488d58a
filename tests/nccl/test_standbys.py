"""Standbys on the stand-in."""

from support.nccl_scripts import on_nccl


def test_using_the_gpu_is_not_taken_for_a_patch_of_torch(job):
    """Compiled code adds to torch.cuda when the GPU starts. Optimizers import more of torch only after that."""
    script = on_nccl(
        job,
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
        model(x).sum().backward()
        torch.cuda.manual_seed_all(1), torch.cuda.get_device_properties(0), torch.cuda.Event().record()
        steps(2)
        note("patches", found=[patch.what for patch in patches.find()])
        """,
    )
    before = """
import torch, torch._dynamo
from ftrun.worker.hook.standby.patches import Patches
patches, loaded = Patches(), list(sys.modules)
patches.note(loaded), patches.watch(loaded)
import ctypes, datetime"""
    (job.home / script).write_text((job.home / script).read_text().replace("\nimport ctypes, datetime", before))
    job.run("--nproc-per-node=2", "--no-standby", script)
    assert [each["found"] for each in job.notes("patches")] == [[], []]
