import pytest


@pytest.mark.parametrize("url", ["env://", "tcp://127.0.0.2:{MASTER_PORT}"])
def test_the_agent_serves_the_store_of_this_torch_by_any_name(job, url):
    script = """
    import torch.distributed as dist
    dist.init_process_group("gloo", sys.argv[1].format(**os.environ), rank=0, world_size=1)
    note("joined", served=os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """
    job.run("--max-restarts=0", job.script(script), url)
    assert [note["served"] for note in job.notes("joined")] == ["True"]
