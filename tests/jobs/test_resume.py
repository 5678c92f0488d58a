"""One checkpoint for all."""

import asyncio
import shutil
from unittest.mock import Mock

import pytest
from support.checkpoints import cut, save
from support.jobs import STEADY

from ftrun.agent.checkpoints.saves import Saves
from ftrun.rendezvous.protocol.records import Settlement


def test_ranks_get_the_newest_by_number_and_only_then_the_resume_argument(job):
    script = job.script("""
        note("argv", argv=sys.argv[1:])
        if GENERATION == 0:
            save("my c/epoch-999.pt"), save("my c/epoch-1000.pt"), sys.exit(1)
    """)
    job.run("--checkpoint-dir=my c", "--resume-arg=--resume {}", script, "-v")
    newest = str(job.home / "my c/epoch-1000.pt")
    assert [note["resume"] for note in job.notes()] == ["", newest]
    assert [note["argv"] for note in job.notes("argv")] == [["-v"], ["-v", "--resume", newest]]


def test_a_torn_checkpoint_is_out_of_the_scripts_sight_and_kept(job):
    folder = job.home / "c"
    save(folder, "epoch-1.pt", "epoch-2.pt")
    cut(folder / "epoch-2.pt")
    torn = (folder / "epoch-2.pt").read_bytes()
    (folder / "notes-3.txt").write_text("mine")
    node = job.run("--checkpoint-dir=c", job.script("import glob; note('sees', names=sorted(glob.glob('c/*')))"))
    assert job.notes("sees")[0]["names"] == ["c/epoch-1.pt", "c/notes-3.txt"]
    assert "epoch-2.pt" in node.output
    assert any(path.is_file() and path.read_bytes() == torn for path in folder.rglob("*"))


def test_the_job_stops_when_its_only_checkpoint_is_destroyed(job):
    save(job.home / "c", "epoch-4.pt")
    script = "os.truncate('c/epoch-4.pt', 50); sys.exit(1)"
    node = job.run("--checkpoint-dir=c", job.script(script), code=1)
    assert job.generations() == 1 and "no whole checkpoint is left" in node.output


def test_a_death_in_the_very_first_save_starts_from_zero(job):
    script = job.script("GENERATION or (save('c/epoch-1.pt'), os.truncate('c/epoch-1.pt', 50), sys.exit(1))")
    job.run("--checkpoint-dir=c", script)
    assert [note["resume"] for note in job.notes()] == ["", ""]


def test_unrecognised_files_leave_the_variable_unset(job):
    (job.home / "c").mkdir()
    (job.home / "c/state_100.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(5000))
    node = job.run("--checkpoint-dir=c", job.script(""))
    assert job.notes()[0]["resume"] is None and "--checkpoint-pattern" in node.output


def test_overwriting_earns_only_so_many_restarts(job):
    script = job.script("""
        GENERATION and open("c/snapshot.pt", "rb").read()
        save("c/snapshot.pt")
        sys.exit(1)
    """)
    node = job.run("--checkpoint-dir=c", "--restart-delay=0", script, code=1)
    assert job.generations() == 6 + 3 and "restarts an hour" in node.output


def test_a_checkpoint_that_cannot_be_decoded_twice_yields_to_the_one_before(job):
    import zipfile

    save(job.home / "c", "epoch-1.pt", "epoch-2.pt")
    with zipfile.ZipFile(job.home / "c/epoch-2.pt") as whole, zipfile.ZipFile(job.home / "bad.pt", "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, whole.read(name)[: 20 if name.endswith("data.pkl") else None])
    shutil.move(job.home / "bad.pt", job.home / "c/epoch-2.pt")
    node = job.run("--checkpoint-dir=c", job.script("import torch; torch.load(os.environ['FTRUN_RESUME_FROM'])"))
    assert [note["resume"][-10:] for note in job.notes()] == ["epoch-2.pt", "epoch-2.pt", "epoch-1.pt"]
    assert "WARNING: epoch-2.pt" in node.output


@pytest.fixture
def two_mounts(job, etcd):
    """Two nodes whose folders stand for two views of one file system."""

    def start(first, second, **how):
        for name, names in (("a", first), ("b", second)):
            (job.home / name).mkdir()
            save(job.home / name, *names)
            job.start(*job.on(etcd, 2), f"--checkpoint-dir={name}", job.script(STEADY), name=name, **how)

    return start


def test_a_lagging_file_system_is_waited_for(job, two_mounts):
    two_mounts(["e-1.pt", "e-2.pt"], ["e-1.pt"])
    job.node("a").says("to see e-2.pt")
    shutil.copy(job.home / "a/e-2.pt", job.home / "late")
    (job.home / "late").rename(job.home / "b/e-2.pt")
    assert [note["resume"][-6:] for note in job.started(0, size=2)] == ["e-2.pt"] * 2


def test_all_get_the_one_before_if_a_node_never_sees_the_newest(job, two_mounts):
    two_mounts(["e-1.pt", "e-2.pt"], ["e-1.pt"], short_deadlines=True)
    assert [note["resume"][-6:] for note in job.started(0, size=2)] == ["e-1.pt"] * 2
    assert sorted(path.name for path in (job.home / "a").glob("*.pt")) == ["e-1.pt", "e-2.pt"]  # not this job's


def test_a_missing_mount_moves_nothing_and_starts_nobody(job, two_mounts):
    two_mounts(["e-1.pt", "e-2.pt"], [], short_deadlines=True)
    assert [node.exit_code() for node in job.nodes] == [75, 75]
    assert not job.notes() and sorted(path.name for path in (job.home / "a").iterdir()) == ["e-1.pt", "e-2.pt"]
    assert "it sees no checkpoint, where other nodes see e-2.pt" in job.node("a").output


def test_a_node_that_sees_more_than_an_order_knew_of_moves_nothing(tmp_path):
    save(tmp_path, "e-1.pt", "e-5.pt")
    settings = Mock(
        checkpoint_dir=tmp_path, checkpoint_pattern=None, resume_from="", command=Mock(target="a.py", args=())
    )
    saves = Saves(settings, Mock())
    for number, order in enumerate([{"keep": None}, {"keep": "e-1.pt", "newest": "e-2.pt"}], 1):
        asyncio.run(saves.settle(Settlement(number=number, **order)))
        listing = asyncio.run(saves.look(Mock(job="job", ledger=None)))
        assert ([found.name for found in listing.whole], listing.settled) == (["e-5.pt", "e-1.pt"], number)


def test_a_second_stage_that_counts_from_zero_is_progress(job):
    script = job.script("""
        save(f"c/stage2_step{GENERATION}.pt" if GENERATION else "c/stage1_step1000.pt")
        sys.exit(GENERATION < 5)
    """)
    job.run("--checkpoint-dir=c", script)
    assert job.notes(generation=5)[0]["resume"].endswith("stage2_step4.pt")


def test_an_import_that_fails_after_a_checkpoint_is_retried(job):
    job.run("--checkpoint-dir=c", job.script("if not GENERATION: save('c/step-1.pt'); import on_a_stale_mount"))
    assert job.generations() == 2
