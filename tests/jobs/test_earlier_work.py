"""Ways in which a complete save could slip through ftrun's fingers."""

import os

import pytest
from support.plain_scripts import names_set_aside, plain, resumed, set_aside, step_in, write


@pytest.mark.parametrize("spelling", ["out/latest", "out/last", "scratch/ckpt-2.pt"])
def test_resume_from_through_a_link_or_a_pointer(job, spelling):
    for step in (1, 2, 3):
        write(job.home / f"out/ckpt-{step}.pt", step)
    os.symlink("ckpt-2.pt", job.home / "out/latest")
    (job.home / "out/last").write_text("ckpt-2.pt\n")
    os.symlink("out", job.home / "scratch")
    job.run("--checkpoint-dir=out", f"--resume-from={spelling}", plain(job, "resume()"))
    assert (resumed(job), names_set_aside(job.home / "out")) == ([2], ["ckpt-3.pt"])


def test_resume_from_the_folder_itself_moves_nothing(job):
    write(job.home / "out/ckpt-1.pt", 1)
    node = job.run("--checkpoint-dir=out", "--resume-from=out", plain(job, "resume()"), code=2)
    assert "is not a complete checkpoint (it is the folder itself)" in node.output
    assert os.listdir(job.home / "out") == ["ckpt-1.pt"]


def test_resume_from_is_applied_once_though_the_next_pod_has_another_home(job):
    script = plain(job, "os.listdir('out'); resume() or save_and_move_on('out/ckpt-1.pt', 1); os.listdir('out')")
    (job.home / "out").mkdir()
    job.run("--checkpoint-dir=out", "--resume-from=none", script)
    job.run("--checkpoint-dir=out", "--resume-from=none", script, env={"XDG_STATE_HOME": str(job.home / "other")})
    assert resumed(job) == [0, 1]


def test_a_fresh_start_does_not_excuse_a_later_loss(job):
    script = "save_and_move_on('out/ckpt-1.pt', 1); os.truncate('out/ckpt-1.pt', 50); die()"
    node = job.run("--checkpoint-dir=out", "--resume-from=none", plain(job, script), code=1)
    assert job.generations() == 1 and "no whole checkpoint is left" in node.output


def test_a_file_that_is_opened_for_update_survives(job):
    script = """
        if not resume():
            save_and_move_on("out/snapshot.pt", 1)
            with open("out/snapshot.pt", "r+b") as file:
                file.truncate(500)
            die()
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [0, 1]


def test_a_read_by_an_uploader_is_no_resume(job):
    script = """
        if GENERATION == 0:
            save_and_move_on("out/snapshot.pt", 100)
            die()
        subprocess.run(["md5sum", "out/snapshot.pt"], check=True)
        save_and_move_on("out/snapshot.pt", 20)
    """
    node = job.run("--checkpoint-dir=out", plain(job, script))
    assert "resuming from" not in node.output and "WARNING: no rank was seen to read" in node.output
    assert [step_in(path) for _, path in set_aside(job.home / "out")] == [100]


def test_every_save_that_a_script_starts_over_on_is_kept(job):
    script = """
        for step in (1, 2, 3):
            save_and_move_on(f"out/ckpt-{step}.pt", 10 * GENERATION + step)
        GENERATION or die()
    """
    job.run("--checkpoint-dir=out", "--max-restarts=1", plain(job, script))
    assert sorted(step_in(path) for _, path in set_aside(job.home / "out")) == [1, 2, 3]


def test_a_script_may_fetch_its_checkpoint_onto_its_own_name(job):
    script = """
        if GENERATION == 0:
            save_and_move_on("out/snapshot.pt", 5)
            subprocess.run(["cp", "out/snapshot.pt", "object-1"], check=True)
            die()
        shutil.copyfile("object-1", "out/download")
        os.replace("out/download", "out/snapshot.pt")
        resume("out/snapshot.pt")
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [5]
