"""The agent's part, with ranks that fill their slots by hand and so need no torch."""

import os
import signal
from pathlib import Path

import pytest
from support.jobs import PRELUDE, until

from ftrun.node import memory
from ftrun.snapshots.slot import Header
from ftrun.snapshots.staging import Staging, own_checkpoints

BY_HAND = (
    PRELUDE
    + """
import io, socket, zipfile, msgspec
from ftrun.snapshots.slot import *
from ftrun.snapshots.staging import Staging

def greet(generation=GENERATION, **fields):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect("\\0" + os.environ[AGENT_VARIABLE])
    link.send(msgspec.json.encode(Hello(generation, RANK, os.path.abspath("run").encode(), **fields)))
    return socket.recv_fds(link, 65536, 2)[:2]

data, fds = greet(claim=True)
welcome, slots = msgspec.json.decode(data, type=Welcome), [Slot(fd) for fd in fds]
if RANK == 0:
    Staging(pathlib.Path("run"), welcome.job, GENERATION).open()
note("welcome", step=welcome.resume_step, held=sorted(each.header().step for each in slots if each.header()))
meet()

def take(step):
    shard, metadata = io.BytesIO(), b"" if RANK else b"\\x80\\x02N."
    with zipfile.ZipFile(shard, "w") as archive:
        archive.writestr("step", str(step))
    os.pwrite(slots[step % 2].fd, shard.getvalue() + metadata, HEADER_BYTES)
    sizes = dict(shard_bytes=shard.tell(), metadata_bytes=len(metadata), world_size=int(os.environ["WORLD_SIZE"]))
    slots[step % 2].seal(Header(id=f"{step:08x}", step=step, rank=RANK, keep=3, taken_at=time.time(), **sizes))
    touch(f"took-{step}-{RANK}")
"""
)


def steps_on_disk(job):
    return [each.step for each in own_checkpoints(job.home / "run")]


def test_nodes_resume_from_and_commit_the_newest_that_all_have(job, etcd):
    body = """
        take(GENERATION * 2 + 1)
        if RANK == 0:
            take(GENERATION * 2 + 2)
            wait_for(f"took-{GENERATION * 2 + 1}-1")
            sys.exit(3)
        time.sleep(600)
    """
    command = *job.on(etcd, 2), "--checkpoint-dir=run", "--max-restarts=1", job.script(body, prelude=BY_HAND)
    assert [node.exit_code() for node in [job.start(*command), job.start(*command)]] == [1, 1]
    assert [(each["step"], each["held"]) for each in job.notes("welcome", generation=1)] == [(1, [1])] * 2
    assert steps_on_disk(job) == [3]


def test_growing_saves_the_snapshot_first_in_a_folder_that_was_never_named(job, etcd):
    body = """
        if GENERATION == 0:
            take(7)
            time.sleep(600)
        note("found", names=[path.name for path in pathlib.Path("run").glob("step-*")])
    """
    command = *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=0.1", job.script(body, prelude=BY_HAND)
    first = job.start(*command)
    until((job.home / "took-7-0").exists, "the snapshot")
    assert (job.start(*command).exit_code(), first.exit_code()) == (0, 0)
    assert [each["names"] for each in job.notes("found")] == [["step-7"]] * 2


def test_growing_saves_the_snapshot_first(job, etcd):
    body = """
        if GENERATION == 0:
            take(7)
            time.sleep(600)
    """
    options = "--rdzv-conf=last_call_timeout=0.1", "--checkpoint-dir=run"
    command = *job.on(etcd, "1:2"), *options, job.script(body, prelude=BY_HAND)
    first = job.start(*command)
    until((job.home / "took-7-0").exists, "the snapshot")
    assert (job.start(*command).exit_code(), first.exit_code()) == (0, 0)
    assert [Path(each["resume"]).name for each in job.started(1, 2)] == ["step-7"] * 2
    assert [(each["step"], each["held"]) for each in job.notes("welcome", generation=1)] == [(None, [])] * 2


def test_a_spare_that_takes_a_suspects_place_gets_the_snapshot_from_disk(job, etcd):
    body = """
        if not os.environ["FTRUN_RESUME_FROM"]:
            take(5)
            wait_for("go")
            sys.exit(3)
    """
    command = *job.on(etcd, 1), "--checkpoint-dir=run", "--max-restarts=6", job.script(body, prelude=BY_HAND)
    first = job.start(*command)
    job.started(0, 1)
    spare = job.start(*command)
    spare.says("spare")
    job.touch("go")
    assert (first.exit_code(), spare.exit_code()) == (0, 0)
    assert (job.notes()[-1]["node"], Path(job.notes()[-1]["resume"]).name) == (spare.name, "step-5")


def test_snapshots_earn_restarts_and_one_that_cannot_be_loaded_is_dropped(job):
    body = """
        if GENERATION < 5:
            take(GENERATION + 1)
        elif welcome.resume_step is None:
            sys.exit(0)
        else:
            header = slots[1].header()
            slots[1].seal(msgspec.structs.replace(header, unfinished_loads=header.unfinished_loads + 1))
        sys.exit(3)
    """
    node = job.run("--checkpoint-dir=run", "--restart-delay=0", job.script(body, prelude=BY_HAND))
    assert [each["step"] for each in job.notes("welcome")] == [None, 1, 2, 3, 4, 5, 5, None]
    assert "step 5 in memory twice failed to load" in node.output


def test_another_generation_gets_no_memory_and_none_outlives_ftrun(job):
    body = """
        take(1)
        note("again", stale=len(greet(GENERATION + 1)[0]), fds=greet()[1], links=os.fstat(slots[0].fd).st_nlink)
        time.sleep(600)
    """
    node = job.start("--checkpoint-dir=run", job.script(body, prelude=BY_HAND))
    (again,) = until(lambda: job.notes("again"), "the rank's note")
    assert (again["stale"], again["fds"], again["links"]) == (0, [], 0)  # no name, so it goes with its last holder
    os.kill(node.agent_pid, signal.SIGKILL)
    assert node.exit_code() == 137
    until(lambda: not node.processes(), "every holder to die")


def test_a_job_whose_only_snapshot_cannot_be_written_does_not_end_with_0(job):
    body = """
        take(1)
        (staging,) = pathlib.Path("run/.ftrun").glob("saving-*")
        (staging / "00000001").touch()  # in the way of the snapshot's folder
    """
    node = job.start(job.script(body, prelude=BY_HAND))
    assert node.exit_code() != 0 and "could not commit any checkpoint" in node.output


@pytest.mark.parametrize("fenced_after", ["nothing", "its shard"])
def test_an_old_generation_cannot_commit(tmp_path, fenced_after):
    header = Header(id="a", step=1, rank=0, world_size=1, shard_bytes=1, metadata_bytes=1, keep=1, taken_at=0)
    old = Staging(tmp_path, "job", 0)
    old.open()
    if fenced_after == "its shard":
        old.add(header, lambda fd: os.write(fd, b"x"), b"m")
    Staging(tmp_path, "job", 1).fence()
    for attempt in (lambda: old.add(header, lambda fd: os.write(fd, b"x"), b"m"), old.open):
        with pytest.raises(OSError, match="a later generation"):
            attempt()
    assert old.commit(header) is None and not own_checkpoints(tmp_path)


def test_free_memory_is_that_of_the_tightest_cgroup_above(tmp_path, monkeypatch):
    for folder, limit in [(tmp_path / "job", "1000"), (tmp_path / "job/step", "max")]:
        folder.mkdir()
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("900")
        (folder / "memory.stat").write_text("shmem 400\nactive_file 20\ninactive_file 3\n")
    monkeypatch.setattr(memory, "cgroup_folder", lambda: tmp_path / "job/step")
    assert memory.available_bytes() == 123
