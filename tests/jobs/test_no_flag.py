"""What plain scripts get without asking: their folder is learnt, has one owner, and keeps its last whole save."""

import json
import os

import pytest
from support.ftctl import ftctl
from support.plain_scripts import files, names_set_aside, plain, resumed, set_aside, step_in, write
from support.slurm import need_namespaces

ANY_FOLDER = pytest.mark.parametrize("flag", [["--checkpoint-dir=out"], []], ids=["named", "learnt"])
DIES_IN_ITS_SECOND_SAVE = """
    resume()
    if GENERATION == 0:
        save_and_move_on("out/ckpt-1.pt", 1)
        write("out/ckpt-2.pt", 2, torn=True)
        die()
"""
SAVES_AND_STAYS = """
    save_and_move_on("out/ckpt-1.pt", 1)
    write("out/ckpt-2.pt", 2, torn=True)
    note("saving")
    wait_for("finish")
    write("out/ckpt-2.pt", 2)
"""


def test_the_folder_is_learnt_and_a_torn_save_in_it_is_set_aside(job):
    node = job.run(plain(job, DIES_IN_ITS_SECOND_SAVE))
    assert [each["resume"] for each in job.notes()] == [None, str(job.home / "out/ckpt-1.pt")]
    assert resumed(job) == [0, 1] and "resuming from ckpt-1.pt" in node.output
    assert names_set_aside(job.home / "out") == ["ckpt-2.pt"]


def test_saves_in_a_learnt_folder_count_as_progress(job):
    script = """
        step = resume() + 1
        if step <= 3:
            save_and_move_on(f"out/ckpt-{step}.pt", step)
            die()
    """
    job.run("--max-restarts-without-progress=1", plain(job, script))
    assert resumed(job) == [0, 1, 2, 3]


def test_what_it_finds_in_a_learnt_folder_is_neither_chosen_nor_moved(job):
    write(job.home / "out/ckpt-50.pt", 50)
    write(job.home / "out/ckpt-60.pt", 60, torn=True)
    found = files(job.home / "out")
    job.run(plain(job, DIES_IN_ITS_SECOND_SAVE))
    assert resumed(job) == [0, 1] and found.items() <= files(job.home / "out").items()
    assert names_set_aside(job.home / "out") == ["ckpt-2.pt"]


def test_outputs_and_caches_are_not_adopted(job):
    script = """
        if GENERATION == 0:
            write(".cache/hub/checkpoint-5/model.pt", 1)
            for path in ("out/predictions-1.pt", "features/embeddings_3.pt", "out/predictions-2.pt"):
                save(path)
            os.truncate("out/predictions-2.pt", 100)
            die()
    """
    job.run(plain(job, script))
    assert [each["resume"] for each in job.notes()] == [None, None] and not list(job.home.rglob(".ftrun*"))
    assert sorted(files(job.home / "out")) == ["predictions-1.pt", "predictions-2.pt"]


def test_nodes_that_see_a_learnt_folder_differently_lose_no_file_and_no_seat(job, etcd):
    script = """
        if GENERATION == 0 and RANK == 0:
            save_and_move_on("out/ckpt-1.pt", 1)
            die()
        if GENERATION == 0:
            train_until_told("never")
        meet()
    """
    need_namespaces()
    for name in ("out", "disk-a", "disk-b"):
        (job.home / name).mkdir()
    own_disk = "unshare", "--mount", "sh", "-c", 'mount --bind "disk-$TEST_NODE" out && exec "$@"', "sh"
    nodes = [job.start(*job.on(etcd, 2), plain(job, script), name=name, wrapper=own_disk) for name in "ab"]
    assert [node.exit_code() for node in nodes] == [0, 0] and job.generations() == 2
    saver = job.notes(generation=0, rank=0)[0]["node"]
    assert step_in(job.home / f"disk-{saver}/ckpt-1.pt") == 1 and not list(job.home.rglob("set-aside-*"))


def test_it_says_so_when_the_saves_go_elsewhere(job):
    node = job.start("--checkpoint-dir=typo", plain(job, 'write("out/ckpt-1.pt", 1); train_until_told("finish")'))
    node.says(f"the script saves in {job.home / 'out'}, and not in --checkpoint-dir")
    job.touch("finish")
    assert node.exit_code() == 0 and list(files(job.home / "out")) == ["ckpt-1.pt"]


@ANY_FOLDER
def test_a_save_that_an_uploader_has_taken_does_not_stop_the_restart(job, flag):
    script = """
        if GENERATION == 0:
            save_and_move_on("out/ckpt-1.pt", 1)
            note("saved")
            train_until_told("uploaded")
            die()
        resume("bucket/ckpt-1.pt")
        save_and_move_on("out/ckpt-2.pt", 2)
    """
    node = job.start(*flag, plain(job, script))
    job.until(lambda: job.notes("saved"), "the save")
    (job.home / "bucket").mkdir()
    (job.home / "out/ckpt-1.pt").rename(job.home / "bucket/ckpt-1.pt")
    job.touch("uploaded")
    assert node.exit_code() == 0 and resumed(job) == [1]


@pytest.mark.parametrize("runs", [("2024-05-01", "2024-05-02"), ("0", "1"), ("4815162", "4815163")], ids="-".join)
def test_a_folder_of_runs_is_no_series_of_checkpoints(job, runs):
    for run, is_torn in zip(runs, (False, True), strict=True):
        write(job.home / "out" / run / "model.pt", 9, torn=is_torn)
        (job.home / "out" / run / "train.log").write_text("loss 0.1\n")
    found = files(job.home / "out")
    job.run("--checkpoint-dir=out", plain(job, ""))
    assert job.notes()[0]["resume"] is None and files(job.home / "out") == found


@ANY_FOLDER
def test_a_second_job_says_who_owns_the_folder_and_changes_nothing(job, flag):
    owner = job.start(*flag, plain(job, SAVES_AND_STAYS, "owner.py"))
    job.until(lambda: job.notes("saving"), "the owner's second save")
    found = files(job.home / "out")
    second = job.run("--checkpoint-dir=out", plain(job, "resume(); GENERATION or die()"))
    assert "belongs to the job that runs owner.py" in second.output and f"pid {owner.agent_pid}" in second.output
    assert resumed(job) == [1, 1] and files(job.home / "out") == found
    assert "owner.py" in json.loads(ftctl(job, "checkpoints", "out", "--json"))["owner"]
    job.touch("finish")
    assert owner.exit_code() == 0 and step_in(job.home / "out/ckpt-2.pt") == 2


def test_a_job_that_only_reads_keeps_no_saver_out(job):
    write(job.home / "out/ckpt-0.pt", 0)
    reader = job.start("--checkpoint-dir=out", plain(job, 'step_in(RESUME); train_until_told("finish")', "score.py"))
    reader.says("resuming from ckpt-0.pt")
    saver = job.run("--checkpoint-dir=out", plain(job, DIES_IN_ITS_SECOND_SAVE))
    assert "belongs to" not in saver.output
    assert resumed(job) == [0, 1] and names_set_aside(job.home / "out") == ["ckpt-2.pt"]
    job.touch("finish")
    assert reader.exit_code() == 0


def elsewhere():
    """To ftrun, another namespace of process ids is another machine."""
    need_namespaces()
    return "unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"


@pytest.mark.parametrize("is_local", [True, False], ids=["same-machine", "another-machine"])
def test_a_killed_owner_lapses(job, is_local):
    script = plain(job, SAVES_AND_STAYS, "owner.py")
    owner = job.start("--checkpoint-dir=out", script, wrapper=() if is_local else elsewhere())
    job.until(lambda: job.notes("saving"), "the owner's second save")
    owner.kill()
    os.utime(job.home / "out/.ftrun/owner.json", (4e9, 4e9))
    heir = job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert "belongs to" not in heir.output
    assert resumed(job) == [1] and names_set_aside(job.home / "out") == ["ckpt-2.pt"]


def test_a_live_owner_on_another_machine_does_not(job):
    job.start("--checkpoint-dir=out", plain(job, SAVES_AND_STAYS, "owner.py"), wrapper=elsewhere())
    job.until(lambda: job.notes("saving"), "the owner's second save")
    second = job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert "belongs to the job that runs owner.py" in second.output and names_set_aside(job.home / "out") == []


@ANY_FOLDER
def test_a_large_overwritten_file_survives_without_being_written_twice(job, flag):
    script = """
        resume()
        note("file", inode=RESUME and os.stat(RESUME).st_ino)
        if GENERATION == 0:
            save_and_move_on("out/ckpt.pt", 1)
            save_and_move_on("out/ckpt.pt", 2, size=100 << 20)
            note("saved", inode=os.stat("out/ckpt.pt").st_ino)
            write("out/ckpt.pt", 3, torn=True)
            die()
    """
    node = job.run(*flag, plain(job, script))
    assert resumed(job) == [0, 2] and "put back" in node.output and "WARNING" not in node.output
    assert job.notes("file")[1]["inode"] == job.notes("saved")[0]["inode"]
    assert names_set_aside(job.home / "out") == ["ckpt.pt"] and not (job.home / "out/.ftrun/kept").exists()
    (job.home / "out/ckpt.pt").unlink()


@ANY_FOLDER
@pytest.mark.parametrize("death", ["", 'write("out/optimizer.pt", 3, torn=True)'], ids=["between", "in-the-second"])
def test_half_a_pair_never_replaces_the_last_whole_one(job, flag, death):
    script = f"""
        if GENERATION == 0:
            for step in (1, 2):
                write("out/model.pt", step)
                write("out/optimizer.pt", step)
                train_until(lambda: times_seen("model.pt") >= step)
        else:
            note("pair", steps=[step_in("out/model.pt"), step_in("out/optimizer.pt")])
        if GENERATION < 2:
            write("out/model.pt", 3)
            {death}
            die()
    """
    job.run(*flag, plain(job, script))
    assert [each["steps"] for each in job.notes("pair")] == [[2, 2], [2, 2]]
    assert [step_in(path) for name, path in set_aside(job.home / "out") if name == "model.pt"] == [3, 3]


def test_the_next_job_puts_back_what_a_killed_node_was_overwriting(job):
    script = """
        save_and_move_on("out/ckpt.pt", 1)
        write("out/ckpt.pt", 2, torn=True)
        note("saving")
        wait_for("never")
    """
    first = job.start("--checkpoint-dir=out", plain(job, script))
    job.until(lambda: job.notes("saving"), "the second save")
    first.kill()
    job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert resumed(job) == [1]


def test_a_later_runs_torn_save_is_not_replaced_with_this_jobs_older_one(job):
    script = 'save_and_move_on("out/ckpt.pt", 1); write("out/ckpt.pt", 2, torn=True); die()'
    job.run("--checkpoint-dir=out", "--max-restarts=0", plain(job, script), code=1)
    write(job.home / "out/ckpt.pt", 500)  # by a job under another launcher, which then died in a save
    write(job.home / "out/ckpt.pt", 501, torn=True)
    before = files(job.home / "out")
    node = job.run("--checkpoint-dir=out", plain(job, "resume()"), code=2)
    assert "no whole checkpoint is left" in node.output and files(job.home / "out") == before and not resumed(job)


@ANY_FOLDER
def test_the_only_save_is_put_back_when_it_was_deleted_to_make_way_for_one_that_is_slow_to_begin(job, flag):
    script = """
        resume()
        if GENERATION == 0:
            save_and_move_on("out/ckpt-1.pt", 1)
            for _ in range(5):
                heartbeat()
            os.remove("out/ckpt-1.pt")
            time.sleep(2)  # gathering the state
            write("out/ckpt-2.pt", 2, torn=True)
            die()
    """
    job.run(*flag, plain(job, script))
    assert resumed(job) == [0, 1]


def test_the_draft_of_a_first_save_is_not_adopted(job):
    script = """
        write("out/tmp-iter_5/shard/model.pt", 5)
        if GENERATION == 0:
            die()
        write("out/tmp-iter_5/shard/optimizer.pt", 5)
        os.rename("out/tmp-iter_5", "out/iter_5")
    """
    job.run(plain(job, script))
    assert [each["resume"] for each in job.notes()] == [None, None]
