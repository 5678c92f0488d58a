"""What ftrun knows of a save because the ranks told it, and could not have read from its name."""

import pytest
from support.mounts import nearly_full
from support.plain_scripts import files, plain, resumed, set_aside, step_in, write

TORCH = """
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def state(step):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "lr_config": {"step": 30}, "at": step}
"""


def test_the_step_is_the_optimizers_whatever_the_name_and_the_pickle_say(job):
    script = """
    start = int(sys.argv[-1]) if sys.argv[1:] else 0
    note("resumed", step=start)
    RESUME and model.load_state_dict(torch.load(RESUME)["model"])
    os.makedirs("kv-cache", exist_ok=True)
    for step in range(start + 1, 30):
        optimizer.step()
        step % 5 or torch.save(state(step), "kv-cache/zebra.pt")
        if step == start + 7:
            die()
    """
    job.run("--resume-arg=--step {step}", plain(job, TORCH + script))
    assert resumed(job) == [0, 5, 10, 15, 20, 25]


def test_saves_through_a_buffer_count_as_progress(job):
    script = """
    bucket = pathlib.Path("bucket.log")
    start = len(bucket.read_text()) if bucket.exists() else 0
    for step in range(start + 1, 13):
        optimizer.step()
        if step == start + 3:
            die()
        torch.save(state(step), io.BytesIO())
        bucket.write_text("x" * step)
    """
    job.run(plain(job, TORCH + script))
    assert job.generations() == 6  # three restarts are all that a job without progress gets


def test_a_step_that_is_not_known_is_not_made_up(job):
    write(job.home / "out/epoch-3.pt", 3)
    node = job.run("--checkpoint-dir=out", "--resume-arg=--step={step}", plain(job, ""), code=1)
    assert "the step of epoch-3.pt is unknown" in node.output and not job.notes()


def test_an_unknown_placeholder_is_an_error_at_the_start(job):
    node = job.run("--resume-arg=--from={epoch}", plain(job, ""), code=2)
    assert "{step}" in node.output and not job.notes()


def test_a_job_that_gives_up_leaves_its_last_save_in_place(job):
    script = 'save_and_move_on("out/ckpt.pt", 1); write("out/ckpt.pt", 2, torn=True); die()'
    job.run("--max-restarts=0", plain(job, script), code=1)
    assert step_in(job.home / "out/ckpt.pt") == 1


def test_the_best_weights_survive_a_script_that_starts_over(job):
    script = """
        heartbeat()
        write("out/best.pt", 1 if GENERATION else 8)
        train_until(lambda: GENERATION or times_seen("best.pt"))
        GENERATION or die()
    """
    job.start(plain(job, script)).exit_code()
    out = job.home / "out"
    assert 8 in {step_in(path) for path in (out / "best.pt", *(path for _, path in set_aside(out)))}


def test_the_backup_gives_way_to_a_save_that_has_grown(job):
    script = """
    for size in (100_000, 200_000):  # of four bytes each, on a disk of a million
        optimizer.step()
        torch.save(state(size) | {"extra": torch.zeros(size)}, "out/ckpt.pt")
    """
    (job.home / "out").mkdir()
    node = job.run(plain(job, TORCH + script), wrapper=nearly_full(1_000_000))
    assert job.generations() == 1 and "no room to keep the last save" in node.output
    assert len(files(job.home / "out")["ckpt.pt"]) > 800_000


def test_a_home_that_cannot_be_written_costs_no_checkpoint(job):
    script = """
        resume()
        if GENERATION == 0:
            write("out/ckpt.pt", 1)
            heartbeat()
            write("out/ckpt.pt", 2, torn=True)
            die()
    """
    job.touch("file")
    job.run("--log-dir=logs", plain(job, script), env={"XDG_STATE_HOME": str(job.home / "file")})
    assert resumed(job) == [0, 1]


@pytest.mark.parametrize("names", [("a_ckpt-1.pt", "b_ckpt-1.pt"), ("ckpt-1/model.pt", "ckpt-2/optimizer.pt")])
def test_names_without_one_clear_answer_launch_nothing_and_move_nothing(job, names):
    for name in names:
        write(job.home / "out" / name, 1)
    before = files(job.home / "out")
    node = job.run("--checkpoint-dir=out", plain(job, ""), code=2)
    assert "--checkpoint-pattern" in node.output and files(job.home / "out") == before and not job.notes()


def test_a_death_among_the_last_of_many_shards_is_seen(job):
    script = """
        shards = [f"out/last/layer-{number}.pkl" for number in range(40)]
        if GENERATION:
            note("loaded", steps=sorted(set(map(step_in, shards))))
        for step in () if GENERATION else (1, 2, 3):
            heartbeat()
            for shard in shards[: 36 if step == 3 else None]:
                write(shard, step)
        GENERATION or die()
    """
    for number in range(40):
        write(job.home / f"out/last/layer-{number}.pkl", 0)
    job.run(plain(job, script))
    assert job.notes("loaded")[0]["steps"] == [2]


def test_an_epoch_is_trained_again_if_its_best_weights_were_not_yet_saved(job):
    script = """
    start = torch.load(RESUME)["at"] if RESUME else 0
    note("resumed", step=start)
    for step, best in list(enumerate((1.0, 2.0, 2.0, 3.0, 3.0), 1))[start:]:
        optimizer.step()
        torch.save(state(step) | {"best_score": best}, "checkpoint.pt")
        if (GENERATION, step) in ((0, 4), (1, 5)):
            die()
        if step in (1, 2, 4):
            shutil.copyfile("checkpoint.pt", "model_best.pt")
    note("best", step=torch.load("model_best.pt")["at"])
    """
    job.run(plain(job, TORCH + script))
    assert resumed(job) == [0, 3, 5] and job.notes("best")[0]["step"] == 4


@pytest.mark.parametrize(
    ("draft", "making_way"), [("ckpt.tmp", 'shutil.rmtree("out/ckpt")'), ("next", 'os.rename("out/ckpt", "out/old")')]
)
def test_a_folder_that_is_swapped_in_is_one_save(job, draft, making_way):
    script = f"""
        sys.addaudithook(lambda _, it: it[:2] == ("out/{draft}", "out/ckpt") and is_fatal and die())
        for step in range(resume(RESUME and f"{{RESUME}}/model.pt") + 1, 4):
            heartbeat()
            write("out/{draft}/model.pt", step)
            write("out/{draft}/optimizer.pt", step)
            step == 1 or {making_way}
            is_fatal = (GENERATION, step) == (0, 3)
            os.rename("out/{draft}", "out/ckpt")
            shutil.rmtree("out/old", ignore_errors=True)
    """
    job.run(plain(job, script))
    assert resumed(job) == [0, 2]


@pytest.mark.parametrize("call", ["dcp.save({})", "dcp.async_save({}).result()"], ids=["sync", "async"])
def test_a_death_at_the_commit_of_an_overwritten_dcp_folder(job, call):
    script = f"""
    import torch, torch.distributed.checkpoint as dcp
    state = {{"weight": torch.zeros(2)}}
    RESUME and dcp.load(state, checkpoint_id=RESUME)
    note("resumed", step=int(state["weight"][0]))
    def die_at_the_commit(event, paths):
        if event == "os.rename" and str(paths[0]).endswith(".metadata.tmp") and (GENERATION, step) == (0, 3):
            die()
    sys.addaudithook(die_at_the_commit)
    for step in range(int(state["weight"][0]) + 1, 4):
        heartbeat()
        state["weight"] += 1
        {call.format('state, checkpoint_id="out/ckpt"')}
    """
    job.run(plain(job, script))
    assert resumed(job) == [0, 2]


def test_a_first_save_needs_every_ranks_own_file(job):
    script = """
        heartbeat()
        if GENERATION == 0:
            write("out/step_10/random_states_1.pkl" if RANK else "out/step_10/model.pt", 10)
            meet()
            die()
    """
    job.run("--nproc-per-node=2", plain(job, script))
    assert not job.notes()[-1]["resume"] and [name for name, _ in set_aside(job.home / "out")] == ["step_10"]


@pytest.mark.parametrize("listing", ['pathlib.Path("out").glob("*")', 'os.scandir("out")'])
def test_a_script_that_lists_its_folder_meets_only_its_own_files(job, listing):
    script = f"""
        save_and_move_on("out/ckpt-1.pt", 1)
        note("sees", names=[entry.name for entry in {listing}])
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert job.notes("sees")[0]["names"] == ["ckpt-1.pt"]


def test_weights_that_are_written_at_each_start_are_no_sign_of_starting_over(job):
    script = """
        for name in ("converted.safetensors", "reference.safetensors"):
            write(f"base/{name}", 0)
        if not resume():
            heartbeat()
            save_and_move_on("out/ckpt-1.pt", 1)
            die()
    """
    node = job.run(plain(job, script))
    assert resumed(job) == [0, 1] and "WARNING" not in node.output and not set_aside(job.home / "base")
