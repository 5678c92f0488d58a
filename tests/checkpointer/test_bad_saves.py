"""States that must not replace a checkpoint, and file systems that do not take a save as a local disk does."""

import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from support.jobs import until
from support.slurm import need_namespaces

from ftrun.saves.checkpointers import is_unfinished
from ftrun.snapshots import staging
from ftrun.snapshots.slot import Header
from ftrun.snapshots.staging import Staging, own_checkpoints
from ftrun.worker import Checkpointer
from ftrun.worker.saving import pace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

NO_RENAME = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
int rename(const char *from, const char *to) {
  struct stat status;
  if (strstr(from, "/bucket/") && !stat(from, &status) && S_ISDIR(status.st_mode)) return errno = EMFILE, -1;
  return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "rename"))(from, to);
}
"""


def names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def header(step, rank=0, world_size=1, count=None, **fields):
    sizes = {"shard_bytes": 1, "metadata_bytes": 1, "world_size": world_size}
    return Header(id=f"a{count or step:08x}", step=step, rank=rank, keep=1, taken_at=0, **sizes, **fields)


def add(stage, header):
    stage.add(header, lambda fd: os.write(fd, b"x"), b"" if header.rank else b"m")


def write(stage, header):
    add(stage, header)
    return stage.commit(header)


@pytest.fixture(params=["folders", "anything"])
def cannot_rename(request, monkeypatch):
    def rename(path, target):
        if request.param == "anything" or path.is_dir():
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return real(path, target)

    real = Path.rename
    monkeypatch.setattr(Path, "rename", rename)


@pytest.fixture
def bucket(job):
    """As gcsfuse has it, for every process of the job."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    shim = job.home / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, "-xc", "-", "-ldl"], input=NO_RENAME, text=True, check=True)
    job.env["LD_PRELOAD"] = str(shim)
    (job.home / "bucket").mkdir()
    return job.home / "bucket"


def test_the_snapshot_that_a_job_gave_up_on_deletes_nothing(job):
    script = job.script("""
        import torch
        from ftrun.worker import Checkpointer
        from ftrun.worker.saving import pace
        pace.steps_between = lambda *_: 1
        weights = torch.ones(2)
        checkpointer = Checkpointer({"weights": weights}, keep=1)
        checkpointer.restore()
        checkpointer.step()
        checkpointer.save()
        weights /= 0
        checkpointer.step()
        sys.exit(3)
    """)
    job.run("--checkpoint-dir=run", "--max-restarts=0", script, code=1)
    assert names(job.home / "run") == ["step-1", "step-2"]
    shutil.rmtree(job.home / "run/step-2")
    weights = torch.zeros(2)
    assert (Checkpointer({"weights": weights}, job.home / "run").restore(), weights.tolist()) == (1, [1, 1])


def test_neither_a_save_in_an_except_nor_the_first_from_that_state_deletes_the_good_one(tmp_path):
    def step_and_save(saver):
        saver.step()
        saver.save()
        return names(tmp_path)

    saver = Checkpointer({"counts": {}}, tmp_path, keep=1)
    saver.restore()
    step_and_save(saver)
    try:
        raise StopIteration
    except StopIteration:
        assert step_and_save(saver) == ["step-2"]
    try:
        raise FloatingPointError
    except FloatingPointError:
        assert step_and_save(saver) == ["step-2", "step-3"]
    saver = Checkpointer({"counts": {}}, tmp_path, keep=1)
    assert saver.restore() == 3
    assert step_and_save(saver) == ["step-2", "step-3", "step-4"]
    assert step_and_save(saver) == ["step-5"]


def test_a_job_that_is_always_stopped_early_does_not_fill_the_disk(job):
    stage = Staging(job.home / "run", "earlier", 0)
    stage.open()
    write(stage, header(1))
    for step in (2, 3, 4):
        write(stage, header(step, occasion="unproven"))
    script = job.script("""
        from ftrun.worker import Checkpointer
        from ftrun.worker.saving import pace
        pace.steps_between = lambda *_: 1
        os.environ["FTRUN_RESUME_FROM"] = ""  # those are made by hand
        checkpointer = Checkpointer({"counts": {}}, "run", keep=1)
        for _ in range(checkpointer.restore(), 5):
            checkpointer.step()
        note("paused")
        time.sleep(600)
    """)
    node = job.start(script)
    job.until(lambda: job.notes("paused"))
    node.process.send_signal(signal.SIGTERM)
    assert node.exit_code() == 143
    assert names(job.home / "run") == ["step-1", "step-2", "step-4", "step-5"]


@pytest.mark.parametrize(("failing", "code"), [("all", 1), ("the last", 0)])
def test_a_script_that_could_commit_nothing_does_not_end_with_0(job, failing, code):
    body = f"""
        import atexit, contextlib, errno, os
        from ftrun.worker import Checkpointer
        def full(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        atexit.register(print, "its own handler ran")
        checkpointer = Checkpointer({{"counts": {{}}}}, "run", save_every_s=0)
        checkpointer.restore()
        if {failing != "all"}:
            checkpointer.save()
        os.write = full
        checkpointer.step()
    """
    job.script(body, prelude="")
    output = job.run(module="job", code=code).output
    assert ("could not commit any checkpoint: cannot save step 1" in output) == bool(code)
    assert "its own handler ran" in output


@pytest.mark.parametrize(("options", "last_call"), [(["--checkpoint-dir=run"], "save"), ([], "step")])
def test_a_script_may_clear_its_folder_away_at_the_end(job, options, last_call):
    script = job.script(f"""
        import shutil
        from ftrun.worker import Checkpointer
        checkpointer = Checkpointer({{"counts": {{}}}}, "run")
        checkpointer.restore()
        checkpointer.{last_call}()
        shutil.rmtree("run")
    """)
    job.run(*options, script)
    assert not (job.home / "run").exists()


def test_training_does_not_go_on_unsaved_once_the_folder_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "steps_between", lambda *_: 1)
    saver = Checkpointer({"counts": {}}, tmp_path, save_every_s=0)
    saver.restore()
    saver.save()
    Staging(tmp_path, "another job", 0).open()
    with pytest.raises(OSError, match="another job has taken over"):
        until(saver.step, "step() to raise")
    assert names(tmp_path) == ["step-0"]


def test_shards_that_show_late_are_still_committed(tmp_path, monkeypatch):
    looks, real = set(), staging._has_all_shards

    def only_at_the_second_look(names, header):
        is_first = header.id not in looks
        looks.add(header.id)
        return not is_first and real(names, header)

    monkeypatch.setattr(staging, "_has_all_shards", only_at_the_second_look)
    saver = Checkpointer({"counts": {}}, tmp_path, save_every_s=0)
    saver.restore()
    saver.step()
    assert saver.save().name == "step-1-v1"  # so step-1, the background save, was committed before it


def test_without_rename_checkpoints_are_written_replaced_and_restored(tmp_path, cannot_rename):
    weights = torch.zeros(2)
    saver = Checkpointer({"weights": weights}, tmp_path, keep=2)
    for _ in range(saver.restore(), 3):
        saver.step()
        saver.save()
    weights += 7
    saver.save()
    weights.zero_()
    assert names(tmp_path) == ["step-2", "step-3-v1"]
    assert (Checkpointer({"weights": weights}, tmp_path).restore(), weights.tolist()) == (3, [7, 7])


def test_without_rename_half_a_save_is_no_checkpoint_and_its_writers_are_fenced(tmp_path, cannot_rename):
    old, new = Staging(tmp_path, "job", 0), Staging(tmp_path, "job", 1)
    assert old.open()
    assert write(old, header(1, 0, 2)) is None
    assert is_unfinished(tmp_path / "step-1") and not own_checkpoints(tmp_path)
    new.fence()
    with pytest.raises(OSError, match="a later generation"):
        write(old, header(1, 1, 2))
    new.open()
    assert names(tmp_path) == []


def test_without_rename_the_writers_of_a_second_try_meet_in_one_folder(tmp_path, cannot_rename):
    stage = Staging(tmp_path, "job", 0)
    stage.open()
    add(stage, header(1, 0, 2))
    again = [header(1, rank, 2, count=2) for rank in range(2)]
    place = stage._place_of(again[1])  # rank 1 has chosen when rank 0 tidies up
    stage.tidy(but=again[0])
    assert stage._place_of(again[0]) == place
    assert [write(stage, each) for each in again] == [None, place]


def test_without_rename_a_checkpoint_that_was_taken_away_does_not_come_back_empty(tmp_path, cannot_rename):
    stage = Staging(tmp_path, "job", 0)
    stage.open()
    shutil.rmtree(write(stage, header(1)))
    assert write(stage, header(1)) is None and names(tmp_path) == []


def test_without_rename_a_job_survives_a_crash_and_the_agent_saves_too(job, bucket):
    script = job.script("""
        import torch.distributed as dist
        from ftrun.worker import Checkpointer
        from ftrun.worker.saving import pace
        pace.steps_between = lambda *_: 1
        dist.init_process_group("gloo")
        checkpointer = Checkpointer({"counts": {}}, keep=1)
        note("restored", step=checkpointer.restore())
        checkpointer.step()
        checkpointer.save()
        checkpointer.step()
        dist.barrier()
        os._exit(0 if GENERATION else 1)
    """)
    job.run("--nproc-per-node=2", "--checkpoint-dir=bucket", script)
    assert [each["step"] for each in job.notes("restored", rank=0)] == [0, 2]
    assert names(bucket) == ["step-1", "step-3", "step-4"] and list(bucket.glob("step-4/.begun-*"))
    assert Checkpointer({"counts": {}}, bucket).restore() == 4


def test_the_doctor_notices_a_mount_without_rename(job, bucket):
    node = job.run("doctor", "--only=folder", "--checkpoint-dir=bucket", module="ftrun.ctl")
    assert "cannot rename a folder" in node.output and not list(bucket.iterdir())


@pytest.mark.skipif(not (shutil.which("bindfs") and os.path.exists("/dev/fuse")), reason="needs bindfs and FUSE")
def test_a_real_fuse_mount_that_renames_nothing(job):
    need_namespaces()
    (job.home / "disk").mkdir()
    (job.home / "mount").mkdir()
    isolated = "unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"
    mounted = *isolated, "sh", "-c", 'bindfs --rename-deny disk mount && "$@"', "sh"
    doctor = job.run("doctor", "--only=folder", "--checkpoint-dir=mount", module="ftrun.ctl", wrapper=mounted)
    assert "cannot rename a folder" in doctor.output and not list((job.home / "disk").iterdir())
    script = job.script("""
        from ftrun.worker import Checkpointer
        checkpointer = Checkpointer({"counts": {}}, keep=1)
        for _ in range(checkpointer.restore(), 2):
            checkpointer.step()
            checkpointer.save()
    """)
    job.run("--checkpoint-dir=mount", script, wrapper=mounted)
    assert names(job.home / "disk") == ["step-2"] and Checkpointer({"counts": {}}, job.home / "disk").restore() == 2
