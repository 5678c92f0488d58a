"""--resume-from, --rehearse and `ftctl checkpoints`."""

import json

import pytest
from support.ftctl import ftctl
from support.plain_scripts import files, names_set_aside, plain, resumed, set_aside, step_in, write


@pytest.fixture
def out(job):
    out = job.home / "out"
    for step in (10, 20, 30):
        write(out / f"ckpt-{step}.pt", step)
    (out / "notes.txt").write_text("it diverged at 25\n")
    return out


def account(job, *args):
    return json.loads(ftctl(job, "checkpoints", "out", "--json", *args))


def test_a_rollback_sets_aside_what_lies_beyond_and_restarts_follow_the_new_line(job, out):
    (out / "latest").write_text("ckpt-30.pt")
    before = files(out)
    script = """
        note("pointer", text=pathlib.Path("out/latest").read_text())
        resume()
        if GENERATION == 0:
            write("out/ckpt-15.pt", 15)
            pathlib.Path("out/latest").write_text("ckpt-15.pt")
            train_until(lambda: times_seen("ckpt-15.pt"))
            die()
    """
    job.run("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", plain(job, script))
    assert resumed(job) == [10, 15] and [each["text"] for each in job.notes("pointer")] == ["ckpt-10.pt", "ckpt-15.pt"]
    moved = {name: path.read_bytes() for name, path in set_aside(out)}
    assert moved == {name: before[name] for name in ("ckpt-20.pt", "ckpt-30.pt", "latest")}
    assert sorted(files(out)) == ["ckpt-10.pt", "ckpt-15.pt", "latest", "notes.txt"]


@pytest.mark.parametrize(
    ("wanted", "start", "moved"), [("out/ckpt-20.pt", 20, [30]), ("none", 0, [10, 20, 30])], ids=["path", "none"]
)
def test_a_repeated_command_applies_it_once(job, out, wanted, start, moved):
    script = plain(job, 'step = resume() + 1; save_and_move_on(f"out/ckpt-{step}.pt", step)')
    first, second = (job.run("--checkpoint-dir=out", f"--resume-from={wanted}", script) for _ in range(2))
    assert resumed(job) == [start, start + 1]
    assert "was applied before" in second.output and "was applied before" not in first.output
    assert names_set_aside(out) == [f"ckpt-{step}.pt" for step in moved]


def test_a_crash_before_the_first_save_comes_back_to_the_same_place(job, out):
    job.run("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", plain(job, "resume(); GENERATION or die()"))
    assert resumed(job) == [10, 10]


def test_it_may_name_a_checkpoint_in_another_folder(job, out):
    before = files(out)
    script = """
        resume()
        if GENERATION == 0:
            save_and_move_on("new/ckpt-21.pt", 21)
            die()
    """
    job.run("--checkpoint-dir=new", "--resume-from=out/ckpt-20.pt", plain(job, script))
    assert resumed(job) == [20, 21] and files(out) == before


@pytest.mark.parametrize(
    ("name", "problem"), [("ckpt-25.pt", "does not exist"), ("ckpt-15.pt", "is not a complete checkpoint")]
)
def test_one_that_cannot_be_resumed_from_is_refused_and_nothing_moves(job, out, name, problem):
    write(out / "ckpt-15.pt", 15, torn=True)
    before = files(out)
    node = job.run("--checkpoint-dir=out", f"--resume-from=out/{name}", plain(job, ""), code=2)
    assert problem in node.output and files(out) == before and not job.notes()


def rehearse(job, first_step, *options):
    script = f"""
        step = {first_step} + 1
        save_and_move_on(f"out/ckpt-{{step}}.pt", step)
        if GENERATION == 0:
            train_until_told("never")
    """
    return job.start("--rehearse", *options, plain(job, script))


@pytest.mark.parametrize("flag", [["--checkpoint-dir=out"], []], ids=["named", "learnt"])
def test_a_rehearsal_passes_and_costs_no_restart(job, flag):
    node = rehearse(job, "resume()", "--max-restarts=0", *flag)
    assert node.exit_code() == 0 and resumed(job) == [0, 1]
    assert "rehearsal passed: the script came back at ckpt-1.pt, and went on to ckpt-2.pt" in node.output


def test_a_rehearsal_fails_when_the_script_loads_nothing(job):
    node = rehearse(job, "0", "--checkpoint-dir=out")
    assert node.exit_code() == 1 and "rehearsal failed" in node.output and "--resume-arg" in node.output
    assert "rehearsal passed" not in node.output and step_in(job.home / "out/ckpt-1.pt") == 1


def test_a_rehearsal_fails_when_the_script_loads_its_weights_but_not_its_step(job):
    script = """
        resume()
        for step in range(5):
            heartbeat(step)
        wait_for("save") if GENERATION else None
        write("out/ckpt-1.pt", 1)
        train_until_told("finish")
    """
    node = job.start("--rehearse", "--checkpoint-dir=out", plain(job, script))
    job.until(lambda: job.journal("first_step", generation=1), "the second generation to train")
    job.touch("save")
    job.until(lambda: "rehearsal failed" in node.output or "rehearsal passed" in node.output, "the verdict")
    assert "rehearsal failed" in node.output and "restore its step" in node.output


def test_ftctl_shows_what_a_launch_then_does_and_changes_nothing(job, out):
    write(out / "ckpt-40.pt", 40, torn=True)
    before = files(out)
    text, told = ftctl(job, "checkpoints", "out"), account(job)
    assert "a launch would resume from ckpt-30.pt" in text and "and first set aside ckpt-40.pt (torn" in text
    assert (told["format"], told["folder"], told["owner"], told["resume_from"]) == (1, str(out), None, "ckpt-30.pt")
    complete = [(each["name"], each["complete"]) for each in told["checkpoints"]]
    assert complete == [(f"ckpt-{step}.pt", step < 40) for step in (40, 30, 20, 10)]
    assert [(each["action"], each["name"]) for each in told["repairs"]] == [("set aside", "ckpt-40.pt")]
    assert files(out) == before and not (out / ".ftrun").exists()

    job.run("--checkpoint-dir=out", plain(job, "resume()"))
    told = account(job)
    assert resumed(job) == [30] and told["repairs"] == []
    assert [(each["name"], each["path"]) for each in told["set_aside"]] == [("ckpt-40.pt", str(set_aside(out)[0][1]))]


def test_ftctl_gives_a_pointer_as_its_reason(job, out):
    (out / "latest").write_text("ckpt-20.pt")
    told = account(job)
    assert (told["reason"], told["repairs"]) == ("resume from ckpt-20.pt, because latest names it", [])


def test_ftctl_finds_the_folder_that_the_last_job_saved_in(job):
    assert "name the folder" in ftctl(job, "checkpoints", code=2)
    job.run(plain(job, 'save_and_move_on("deep/er/ckpt-1.pt", 1)'))
    told = json.loads(ftctl(job, "checkpoints", "--json"))
    assert (told["folder"], told["resume_from"]) == (str(job.home / "deep/er"), "ckpt-1.pt")


def test_restore_undoes_a_rollback(job, out):
    (out / "latest").symlink_to("ckpt-30.pt")
    before, script = files(out), plain(job, "resume()")
    job.run("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", script)
    assert account(job, "--restore")["resume_from"] == "ckpt-30.pt" and files(out) == before
    job.run("--checkpoint-dir=out", script)
    assert resumed(job) == [10, 30] and files(out) == before


def test_restore_takes_one_name_and_keeps_what_has_taken_its_place(job, out):
    job.run("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", plain(job, 'resume(); write("out/ckpt-20.pt", 21)'))
    assert "these have: ckpt-20.pt" in ftctl(job, "checkpoints", "out", "--restore", "ckpt-99.pt", code=2)
    assert "restored ckpt-20.pt; what stood there" in ftctl(job, "checkpoints", "out", "--restore", "ckpt-20.pt")
    assert step_in(out / "ckpt-20.pt") == 20
    assert {name: step_in(path) for name, path in set_aside(out)} == {"ckpt-20.pt": 21, "ckpt-30.pt": 30}


def test_restore_leaves_a_live_jobs_folder_alone(job, out):
    script = 'resume(); save_and_move_on("out/ckpt-11.pt", 11); note("saved"); train_until_told("finish")'
    job.start("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", plain(job, script))
    job.until(lambda: job.notes("saved"), "the save")
    assert "stop that job first" in ftctl(job, "checkpoints", "out", "--restore", code=2)
    assert names_set_aside(out) == ["ckpt-20.pt", "ckpt-30.pt"]


@pytest.mark.parametrize(
    ("moved", "name", "file"),
    [
        (".ftrun/{}/_ckpt-40.pt.kept", "ckpt-40.pt", ""),
        (".ftrun/{}/_checkpoint-40.kept", "checkpoint-40", "model.pt"),
        (".ftrun/{}/checkpoints/_checkpoint_4.kept", "checkpoints/checkpoint_4", "optimizer.bin"),
        (".ftrun-0/{}/_checkpoint_4.kept", "checkpoint_4", "optimizer.bin"),
    ],
    ids=["file", "folder", "inner-folder", "numbered-home"],
)
def test_restore_undoes_a_move_of_the_released_version(job, moved, name, file):
    out = job.home / "out"
    write(out / moved.format("set-aside-20250102-030405-0a1b2c3d") / file, 40)
    assert [each["name"] for each in account(job)["set_aside"]] == [name]
    told = account(job, "--restore")
    assert (told["restored"], told["set_aside"]) == ([f"restored {name}"], [])
    assert step_in(out / name / file) == 40
