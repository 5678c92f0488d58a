"""Scripts that work under plain Python, and must not notice that their saves are watched."""

import os
import zipfile

import pytest
from support.plain_scripts import names_set_aside, plain, resumed

ANY_FOLDER = pytest.mark.parametrize("flag", [(), ("--checkpoint-dir=out",)], ids=["learnt", "named"])


@ANY_FOLDER
def test_a_save_that_the_script_is_done_with_does_not_come_back(job, flag):
    script = """
        if GENERATION == 0:
            save_and_move_on("out/checkpoint.pt", 4)
            os.remove("out/checkpoint.pt")
            die()
        note("sees", names=glob.glob("out/*"))
    """
    node = job.run(*flag, plain(job, script))
    assert job.notes("sees")[0]["names"] == []
    assert names_set_aside(job.home / "out") == ["checkpoint.pt"] and "deleted before it died" in node.output


@ANY_FOLDER
def test_the_folder_can_be_zipped(job, flag):
    script = """
        save_and_move_on("out/checkpoint.pt", 1)
        write("out/checkpoint.pt", 2)
        shutil.make_archive("all", "zip", "out")
    """
    job.run(*flag, "--max-restarts=0", plain(job, script))
    assert "checkpoint.pt" in zipfile.ZipFile(job.home / "all.zip").namelist()


@ANY_FOLDER
def test_the_folder_can_be_emptied_before_each_save_and_removed_at_the_end(job, flag):
    script = """
        os.makedirs("out", exist_ok=True)
        resume()
        for step in (1, 2, 3):
            for name in os.listdir("out"):
                os.remove(f"out/{name}")
            save_and_move_on(f"out/epoch_{step}.pt", step)
        os.remove("out/epoch_3.pt")
        os.rmdir("out")
    """
    job.run(*flag, plain(job, script))
    assert resumed(job) == [0] and not (job.home / "out").exists()


def test_an_open_handle_sees_the_new_bytes(job):
    script = """
        save_and_move_on("out/checkpoint.pt", 1)
        with open("out/checkpoint.pt", "rb") as handle:
            write("out/checkpoint.pt", 2)
            resume(handle)
    """
    job.run(plain(job, script))
    assert resumed(job) == [2]


def test_an_overwritten_file_keeps_its_mode_and_attributes(job):
    script = """
        save_and_move_on("out/checkpoint.pt", 1)
        os.chmod("out/checkpoint.pt", 0o640)
        os.setxattr("out/checkpoint.pt", "user.run", b"7")
        before = os.stat("out/checkpoint.pt").st_ino
        write("out/checkpoint.pt", 2)
        note("written", is_another_file=os.stat("out/checkpoint.pt").st_ino != before)
    """
    job.run(plain(job, script))
    path = job.home / "out/checkpoint.pt"
    assert job.notes("written")[0]["is_another_file"]
    assert (path.stat().st_mode & 0o777, os.getxattr(path, "user.run")) == (0o640, b"7")


@pytest.mark.parametrize("name", ["acts/step_{}.pt", "eval_{}/model.pt"])
def test_outputs_that_are_named_like_checkpoints_stop_waiting_for_the_agent(job, name):
    script = f"""
        asked = []
        sys.addaudithook(lambda event, _: event == "socket.sendmsg" and asked.append(1))
        for number in range(300):
            save("{name}".format(number))
        note("asked", times=len(asked))
    """
    job.run(plain(job, script))
    assert 0 < job.notes("asked")[0]["times"] < 100
