"""The agent and its GPUs, through the real NVML binding on a stand-in library."""

from support.jobs import STEADY

TWO = "--nproc-per-node=2"


def test_the_next_generation_waits_for_a_dead_ranks_memory(job, fake_gpus):
    node = job.start("--nproc-per-node=gpu", job.script(STEADY), env=fake_gpus.env)
    pid = job.started(0, size=2)[1]["pid"]
    fake_gpus.use(1, 73_318, {pid: 73_318})
    job.touch("crash-0")
    node.says(f"GPU 1: 71.6 GiB still held by pid {pid} (exited)")
    assert ", GPU 1) exited with code 3" in node.output and job.generations() == 1
    fake_gpus.free(1)
    job.started(1, size=2)


def test_memory_that_never_comes_back_ends_the_job(job, fake_gpus):
    node = job.start(TWO, "--gpu-release-timeout=1", job.script(STEADY), env=fake_gpus.env)
    job.started(0, size=2)
    fake_gpus.use(0, 5000)
    job.touch("crash-0")
    assert node.exit_code() == 75
    assert "GPU 0" in node.output and "--exclude=" in node.output and job.generations() == 1


def test_a_node_with_a_hardware_fault_gives_way_to_a_spare(job, etcd, fake_gpus):
    args = (*job.on(etcd, 2), job.script(STEADY))
    job.start(*args, name="sound")
    broken = job.start(*args, name="broken", env=fake_gpus.env)
    before = [note["node"] for note in job.started(0, size=2)]
    job.start(*args, name="spare").says("this node is a spare")
    fake_gpus.xid(0, 79)
    after = [note["node"] for note in job.started(1, size=2)]
    assert after == [name.replace("broken", "spare") for name in before]
    assert broken.exit_code() == 75 and "Xid 79" in broken.output
    job.node("sound").says("Xid 79")


def test_more_ranks_than_gpus_is_said_once(job, fake_gpus):
    node = job.run("--nproc-per-node=3", job.script(""), env=fake_gpus.env)
    assert node.output.count("more ranks on this node (3) than GPUs (2)") == 1
