import importlib

import pytest
from support.torch_versions import torch_version

from ftrun.worker.hook import torch_parts


@pytest.mark.parametrize("part", torch_parts.PARTS)
def test_the_installed_torch_has_each_private_part(part):
    if torch_parts.PARTS[part] == torch_parts.RECORDS and torch_version() < (2, 8):
        pytest.skip("this torch does not record gloo's collectives")
    torch_parts.lacks(torch_parts.PARTS[part])  # which imports its module
    assert torch_parts.find(part) is not None


def test_a_job_says_what_it_cannot_do_without_a_part(job):
    script = """
    import torch
    del torch._foreach_norm
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    wait_for("finish")
    """
    job.start(job.script(script)).says("with this version of torch, ftrun cannot notice weights that turn to NaN")


def test_an_attribute_that_a_function_no_longer_speaks_of_counts_as_missing(monkeypatch):
    loaders = importlib.import_module("torch.utils.data.dataloader")
    assert not torch_parts.lacks(torch_parts.SNAPSHOTS)
    monkeypatch.setattr(loaders._BaseDataLoaderIter, "_next_index", lambda self: None)
    assert torch_parts.lacks(torch_parts.SNAPSHOTS)


def test_no_part_counts_as_missing_once_torch_compile_has_patched_torch(job):
    script = """
    import torch
    from ftrun.worker.hook import torch_parts
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert not torch_parts.lacks(torch_parts.SNAPSHOTS)
    """
    job.run("--max-restarts=0", job.script(script))
