"""Jobs on a real FUSE mount. Each node has its own, in a namespace that ends with the node."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import until
from support.mounts import lagging
from support.plain_scripts import files, names_set_aside, plain, resumed, step_in, write

# Each rank writes its shard. Rank 1 dies after save 2, or in save 3.
SHARDED = """
    start = resume(RESUME and f"{RESUME}/model_rank{RANK}.pt")
    for step in range(start + 1, 4):
        if (GENERATION, RANK, step) == (0, 1, 3):
            wait_for("wrote-0-3-0") if "torn" in sys.argv else None
            die()
        if (GENERATION, step) == (0, 3) and "torn" not in sys.argv:
            train_until_told("never")
        write(f"out/step-{step}/model_rank{RANK}.pt", step)
        touch(f"wrote-{GENERATION}-{step}-{RANK}")
        wait_for(*(f"wrote-{GENERATION}-{step}-{rank}" for rank in (0, 1)))
        train_until(lambda: times_seen(f"step-{step}"))
"""
OVERWRITES = """
    resume()
    if GENERATION == 0:
        save_and_move_on("out/ckpt.pt", 2)
        write("out/ckpt.pt", 3, torn=True)
        die()
"""


@pytest.fixture
def disk(job):
    for name in ("disk", "out"):
        (job.home / name).mkdir()
    return job.home / "disk"


@pytest.fixture
def mounted(disk, lag):
    return functools.partial(lagging, lag)


def run_on_two(job, etcd, wrappers, *args):
    nodes = [job.start(*job.on(etcd, 2), *args, wrapper=wrapper) for wrapper in wrappers]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert {each["node"] for each in job.started(1, 2)} == {node.name for node in nodes} and job.generations() == 2
    said = "".join(node.output for node in nodes)
    assert not [word for word in ("WARNING", "exclud", "not every node", "trouble") if word in said]


def test_the_mount_lags_and_its_clock_is_off(job, disk, mounted):
    script = """
        began = time.time()
        write("out/a", 1)
        note("wrote", took_s=time.time() - began, ahead_s=os.stat("disk/a").st_mtime - began)
    """
    job.run(plain(job, script), wrapper=mounted(open_ms=50, skew_s=3600))
    (wrote,) = job.notes("wrote")
    assert wrote["took_s"] >= 0.05 and wrote["ahead_s"] == pytest.approx(3600, abs=60)


@pytest.mark.parametrize(
    ("flag", "death", "moved"),
    [("--checkpoint-dir=out", "between", []), ("--checkpoint-dir=out", "torn", ["step-3"]), ("", "torn", ["step-3"])],
    ids=["between-saves", "in-a-save", "in-a-save-without-the-flag"],
)
def test_two_slow_mounts_with_caches_and_clocks_hours_apart(job, etcd, disk, mounted, flag, death, moved):
    cached = "-o attr_timeout=1,entry_timeout=1,negative_timeout=1"
    wrappers = [mounted(cached, open_ms=50, skew_s=skew_s) for skew_s in (7200, -7200)]
    run_on_two(job, etcd, wrappers, *filter(None, [flag]), plain(job, SHARDED), death)
    assert resumed(job, rank=0) == resumed(job, rank=1) == [0, 2] and names_set_aside(disk) == moved
    assert [step_in(path) for path in sorted(disk.glob("step-*/*"))] == [1, 1, 2, 2, 3, 3]


def test_a_node_can_save_again_in_a_folder_that_another_node_set_aside_and_made_anew(job, disk, mounted):
    write(disk / "step-1/model_rank0.pt", 1)
    write(disk / "step-2/model_rank0.pt", 2, torn=True)
    this_node = """if True:
        import os
        from pathlib import Path
        from ftrun.node import mounts
        assert os.listdir("out/step-2")
        os.rename("disk/step-2", "disk/aside")
        mounts.await_forgotten([Path("out/step-2")])
        os.mkdir("disk/step-2")
        os.makedirs("out/step-2", exist_ok=True)
        open("out/step-2/model_rank0.pt", "wb").close()
    """
    wrapper = mounted("-o attr_timeout=0,entry_timeout=600")
    subprocess.run([*wrapper, sys.executable, "-c", this_node], cwd=job.home, check=True)
    assert os.listdir(disk / "step-2") == ["model_rank0.pt"]


@pytest.mark.parametrize("skew_s", [7200, -7200], ids=["ahead", "behind"])
def test_an_overwritten_file_survives_whatever_the_clock(job, disk, mounted, skew_s):
    write(disk / "ckpt.pt", 1)
    wrapper = mounted("-o attr_timeout=0", open_ms=50, skew_s=skew_s)
    node = job.run("--checkpoint-dir=out", plain(job, OVERWRITES), wrapper=wrapper)
    assert resumed(job) == [1, 2] and "WARNING" not in node.output


def test_slow_opens_of_many_shards_condemn_nothing(job, disk, mounted):
    for step in (1, 2, 3, 4):
        for rank in range(32):
            write(disk / f"step-{step}/model_rank{rank}.pt", step)
    before = files(disk)
    job.run("--checkpoint-dir=out", plain(job, 'resume(f"{RESUME}/model_rank0.pt")'), wrapper=mounted(open_ms=50))
    assert resumed(job) == [4] and files(disk) == before


def test_without_rename_two_nodes_resume_after_a_death_between_saves(job, etcd, disk, mounted):
    run_on_two(job, etcd, [mounted("--rename-deny")] * 2, "--checkpoint-dir=out", plain(job, SHARDED), "between")
    assert resumed(job) == [0, 2] and names_set_aside(disk) == []


def test_without_rename_a_torn_save_does_not_end_the_job_or_cost_a_node(job, etcd, disk, mounted):
    args = *job.on(etcd, 2), "--checkpoint-dir=out", plain(job, SHARDED), "torn"
    nodes = [job.start(*args, wrapper=mounted("--rename-deny")) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0] and resumed(job) == [0, 2]
    assert [step_in(path) for path in sorted(disk.glob("step-*/*"))] == [1, 1, 2, 2, 3, 3]


def test_without_rename_an_overwritten_file_survives(job, mounted):
    job.run("--checkpoint-dir=out", plain(job, OVERWRITES), wrapper=mounted("--rename-deny"))
    assert resumed(job) == [0, 2]


def test_an_overwritten_file_survives_stale_attributes(job, mounted):
    job.run("--checkpoint-dir=out", plain(job, OVERWRITES), wrapper=mounted("-o attr_timeout=3"))
    assert resumed(job) == [0, 2]


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_fifty_thousand_other_files_condemn_nothing_and_leave_the_agent_idle(job, disk, mounted):
    others = {f"sample-{number:05}.png" for number in range(50_000)}
    for name in others:
        os.mknod(disk / name)
    script = """
        resume()
        if GENERATION == 0:
            save_and_move_on("out/ckpt-1.pt", 1)
            write("out/ckpt-2.pt", 2, torn=True)
            die()
        began = time.monotonic()
        for event, after_s in (("settled", 2), ("trained", 7)):
            train_until(lambda: time.monotonic() > began + after_s)
            note(event)
        train_until_told("finish")
    """
    node = job.start("--checkpoint-dir=out", plain(job, script), wrapper=mounted(open_ms=50))
    job.until(lambda: job.notes("settled"), "the second generation")
    launcher = [pid for pid in node.processes() if b"-m\0ftrun\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    before_s = sum(map(cpu_s, launcher))
    until(lambda: job.notes("trained"), "five seconds of training")
    assert (sum(map(cpu_s, launcher)) - before_s) / 5 < 0.05  # a clock tick is 0.2% here; the benchmark is finer
    job.touch("finish")
    assert node.exit_code() == 0 and resumed(job) == [0, 1] and names_set_aside(disk) == ["ckpt-2.pt"]
    assert set(os.listdir(disk)) == {*others, "ckpt-1.pt", ".ftrun"} and "WARNING" not in node.output
    shutil.rmtree(disk)
