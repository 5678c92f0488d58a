"""Jobs that die at random points of their saves, in folders full of other things.

CRASH_SEEDS=200 runs the first 200 seeds, and CRASH_SEEDS=17:18 runs one.
"""

import os

import pytest
from support.mounts import lagging, nearly_full
from support.plain_scripts import files, names_set_aside, plain, resumed, step_in
from support.stories import SCRIPT, Scenario

SEEDS = range(*map(int, os.environ.get("CRASH_SEEDS", "24").split(":")))


def launch(job, story, request):
    """Returns the last exit code, and all that ftrun said."""
    options = [f"--nproc-per-node={story.ranks // story.nodes}", *["--checkpoint-dir=out"] * story.is_named]
    options += job.on(request.getfixturevalue("etcd"), 2) if story.nodes == 2 else ()
    script, lives, wrapper = plain(job, SCRIPT), 0, ()
    if story.disk == "lagging":
        wrapper = lagging(request.getfixturevalue("lag"), "-o attr_timeout=1,entry_timeout=1", open_ms=5, disk="out")
    elif story.disk == "full":
        wrapper = nearly_full(story.room_bytes)
    if story.is_relaunched:
        job.start(*options, "--max-restarts=0", script, env={"LAUNCH": "0"}, wrapper=wrapper).exit_code()
        lives = 1
    nodes = [job.start(*options, script, env={"LAUNCH": str(lives)}, wrapper=wrapper) for _ in range(story.nodes)]
    return max(node.exit_code() for node in nodes), "".join(node.output for node in job.nodes)


@pytest.mark.parametrize("seed", SEEDS)
def test_only_what_died_in_a_save_moves_and_no_work_is_lost_in_silence(job, request, seed):
    story, out = Scenario(seed), job.home / "out"
    unrelated = story.furnish(job.home)
    before = files(out)
    code, said = launch(job, story, request)
    after, complete, deaths = files(out), job.notes("complete"), job.notes("died")
    print({name: value for name, value in vars(story).items() if name != "random"}, sorted(unrelated))
    print(*deaths, *job.notes("unloadable"), sep="\n")

    assert {name: after.get(name) for name in unrelated} == unrelated
    deleted = {each["path"] for each in job.notes("deleted")}
    for step in story.found if story.is_numbered else ():
        if deleted.isdisjoint(story.entries(step)):
            names = [path.removeprefix("out/") for path in story.files(step)]
            assert [after.get(name) for name in names] == [before.get(name) for name in names]

    if story.loads == "never":
        if any(save["life"] <= death["life"] for save in complete for death in deaths):
            assert "--resume-arg" in said
            best = max(save["step"] for save in complete)
            kept = [path for path in out.rglob("*") if path.is_file() and path.read_bytes().endswith(b"\0\0")]
            assert any(step_in(path) >= best for path in kept if not str(path).endswith(tuple(unrelated)))
        return

    unfinished = [it["step"] for it in deaths if not job.notes("complete", step=it["step"], life=it["life"])]
    may_move = {path for step in unfinished for path in story.entries(step) + story.files(step)}
    may_move |= {"out/latest", "out/tmp-current"} if unfinished else set()
    assert {f"out/{name}" for name in names_set_aside(out)} <= may_move

    # What was only found, in a folder that the user never named, is not ftrun's to look after.
    found = story.found if story.is_named else []
    for start in job.notes("resumed"):
        reached = max([0, *found, *(save["step"] for save in complete if save["life"] < start["life"])])
        assert start["step"] >= reached, f"life {start['life']} began at {start['step']} after a save of {reached}"
    assert code == 0
    assert "WARNING" not in said or job.notes("unloadable")
    last = story.steps[-1]
    for step in {last, *(save["step"] for save in complete if story.is_numbered)}:
        if deleted.isdisjoint(story.entries(step)):
            assert {step_in(job.home / path) for path in story.files(step) if not path.endswith(".json")} == {step}


@pytest.mark.parametrize("death", ["", 'touch("out/checkpoint-3/progress.json")'], ids=["missing", "empty"])
def test_a_save_that_died_at_its_last_small_file_is_torn(job, death):
    script = f"""
        resume(RESUME and f"{{RESUME}}/model.pt")
        for step in (1, 2, 3) if GENERATION == 0 else ():
            write(f"out/checkpoint-{{step}}/model.pt", step)
            write(f"out/checkpoint-{{step}}/optimizer.pt", step)
            if step == 3:
                {death}
                die()
            pathlib.Path(f"out/checkpoint-{{step}}/progress.json").write_text(str(step))
            train_until(lambda: times_seen(f"checkpoint-{{step}}"))
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [0, 2] and names_set_aside(job.home / "out") == ["checkpoint-3"]


def test_a_first_save_whose_only_file_is_empty_is_set_aside(job):
    script = """
        if GENERATION == 0:
            os.makedirs("out/step_1")
            open("out/step_1/state.pt", "wb").close()
            die()
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert names_set_aside(job.home / "out") == ["step_1"]


def test_the_next_job_gets_back_the_save_that_was_deleted_for_a_draft(job):
    script = """
        save_and_move_on("out/ckpt-1.pt", 1)
        os.remove("out/ckpt-1.pt")
        write("out/ckpt-2.pt.tmp", 2, torn=True)
        die()
    """
    job.run("--checkpoint-dir=out", "--max-restarts=0", plain(job, script), code=1)
    job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert resumed(job) == [1]
