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
