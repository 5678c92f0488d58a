"""ftrun says "resuming" only of a script that has read its checkpoint, and protects the work of one that has not."""

import pytest
from support.plain_scripts import files, names_set_aside, plain, resumed, set_aside, step_in, write

FORGETFUL = """
    if GENERATION == 0:
        save_and_move_on("out/ckpt.pt", 100)
        die()
    train_until_told("save")
    write("out/ckpt.pt", 20)
    note("overwrote")
"""
ANY_FOLDER = pytest.mark.parametrize("flag", [["--checkpoint-dir=out"], []], ids=["named", "learnt"])


@ANY_FOLDER
def test_a_script_that_starts_over_is_warned_of_at_once_and_stopped_before_it_overwrites(job, flag):
    node = job.start(*flag, plain(job, FORGETFUL))
    node.says("WARNING: the script trains without having loaded ckpt.pt")
    assert "--resume-arg='--resume {}'" in node.output
    job.touch("save")
    assert node.exit_code() == 1 and "stopped it before it overwrote or deleted ckpt.pt" in node.output
    assert step_in(job.home / "out/ckpt.pt") == 100 and not job.notes("overwrote")
    assert "resuming from ckpt.pt" not in node.output.replace("instead of resuming", "") and job.generations() == 2


@pytest.mark.parametrize(
    "loss",
    [
        'os.remove("out/ckpt-100.pt")',
        'shutil.rmtree("out")',
        'write("out/draft.tmp", 20); os.replace("out/draft.tmp", "out/ckpt-100.pt")',
    ],
    ids=["removed", "cleared", "renamed-over"],
)
def test_nor_may_it_do_away_with_the_save_in_another_way(job, loss):
    script = f"""
        if GENERATION == 0:
            save_and_move_on("out/ckpt-100.pt", 100)
            die()
        {loss}
    """
    job.run("--checkpoint-dir=out", plain(job, script), code=1)
    assert step_in(job.home / "out/ckpt-100.pt") == 100


@ANY_FOLDER
def test_with_max_restarts_it_goes_on_and_the_earlier_work_is_kept(job, flag):
    job.touch("save")
    node = job.run(*flag, "--max-restarts=3", plain(job, FORGETFUL))
    assert "WARNING: the script trains without having loaded ckpt.pt" in node.output
    assert step_in(job.home / "out/ckpt.pt") == 20
    ((name, kept),) = set_aside(job.home / "out")
    assert (name, step_in(kept)) == ("ckpt.pt", 100) and str(kept.parent) in node.output


def test_a_new_job_may_overwrite_what_it_found(job):
    write(job.home / "out/ckpt.pt", 100)
    node = job.run("--checkpoint-dir=out", plain(job, 'save_and_move_on("out/ckpt.pt", 20)'))
    assert step_in(job.home / "out/ckpt.pt") == 20 and "resuming from" not in node.output


@ANY_FOLDER
def test_resuming_is_said_only_once_the_checkpoint_has_been_read(job, flag):
    script = """
        if GENERATION == 0:
            save_and_move_on("out/ckpt-7.pt", 7)
            die()
        os.stat(sys.argv[2]), os.listdir("out")
        note("looked")
        wait_for("load")
        resume(sys.argv[2])
        train_until_told("finish")
    """
    node = job.start(*flag, "--resume-arg=--resume {}", plain(job, script))
    job.until(lambda: job.notes("looked"), "the second generation")
    node.says("newest checkpoint ckpt-7.pt")
    assert "resuming from" not in node.output
    job.touch("load")
    node.says("resuming from ckpt-7.pt")
    job.touch("finish")
    assert node.exit_code() == 0 and resumed(job) == [7]
    assert node.output.count("resuming from") == 1 and "WARNING" not in node.output


@pytest.mark.parametrize(
    "load",
    [
        'subprocess.run(["cp", "out/ckpt.pt", "scratch"], check=True); resume("scratch")',
        'resume("bucket/ckpt.pt")',
    ],
    ids=["copied-by-another-program", "from-a-mirror"],
)
def test_a_script_that_loads_a_copy_is_not_stopped(job, load):
    script = f"""
        if GENERATION == 0:
            save_and_move_on("out/ckpt.pt", 100)
            subprocess.run(["cp", "-r", "out", "bucket"], check=True)
            die()
        {load}
        save_and_move_on("out/ckpt.pt", 200)
    """
    node = job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [100] and step_in(job.home / "out/ckpt.pt") == 200
    assert "trains without having loaded" not in node.output


def test_one_rank_may_load_for_all_while_a_rank_on_another_node_saves(job, etcd):
    script = """
        if GENERATION == 0 and RANK == 1:
            save_and_move_on("out/ckpt.pt", 100)
            die()
        if GENERATION == 1 and RANK == 0:
            resume()
            touch("broadcast")
        if GENERATION == 1 and RANK == 1:
            wait_for("broadcast")
            write("out/ckpt.pt", 200)
            touch("finish")
        train_until_told("finish")
    """
    nodes = [job.start(*job.on(etcd, 2), "--checkpoint-dir=out", plain(job, script)) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert resumed(job) == [100] and step_in(job.home / "out/ckpt.pt") == 200
    said = "".join(node.output for node in nodes)
    assert "resuming from ckpt.pt" in said and "WARNING" not in said and names_set_aside(job.home / "out") == []


def test_two_nodes_on_which_no_rank_loads_are_both_stopped(job, etcd):
    script = plain(job, '\n    if RANK == 1:\n        train_until_told("finish")' + FORGETFUL)
    job.touch("save")
    nodes = [job.start(*job.on(etcd, 2), "--checkpoint-dir=out", script) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [1, 1]
    assert step_in(job.home / "out/ckpt.pt") == 100


def test_a_load_in_the_native_code_of_safetensors_counts(job):
    pytest.importorskip("safetensors")
    script = """
        import numpy
        from safetensors.numpy import load_file, save_file
        step = int(load_file(RESUME)["step"][0]) if RESUME else 0
        note("resumed", step=step)
        os.makedirs("out", exist_ok=True)
        save_file({"step": numpy.array([step + 100])}, "out/checkpoint.safetensors")
        train_until(lambda: times_seen("checkpoint.safetensors") > GENERATION)
        if GENERATION == 0:
            die()
    """
    node = job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [0, 100] and list(files(job.home / "out")) == ["checkpoint.safetensors"]
    assert "resuming from checkpoint.safetensors" in node.output and "WARNING" not in node.output


def test_without_the_hook_it_cannot_tell_and_stops_nothing(job):
    job.touch("save")
    node = job.run("--checkpoint-dir=out", "--no-hook", plain(job, FORGETFUL))
    assert job.notes("overwrote") and "resuming from" not in node.output


def test_the_last_generations_saves_are_no_sign_of_training_while_the_mount_keeps_the_agent_waiting(job):
    slow_agent = """
        import os, time
        from ftrun.agent.checkpoints.folders import Folders
        from ftrun.launcher.main import main
        begin = Folders.begin
        def begin_late(folders, plan, *rest):
            while plan.generation and not os.path.exists("finish"):
                time.sleep(0.01)
            begin(folders, plan, *rest)
        Folders.begin = begin_late
        raise SystemExit(main())
    """
    script = """
        if GENERATION == 0:
            save_and_move_on("out/ckpt.pt", 100)
            die()
        heartbeat()
        await_pulses(3)  # a long set-up
        resume()
        train_until_told("finish")
    """
    job.script(slow_agent, "slow_agent.py", prelude="")
    node = job.start("--checkpoint-dir=out", plain(job, script), module="slow_agent")
    node.says("resuming from ckpt.pt")
    job.touch("finish")
    assert node.exit_code() == 0 and "WARNING" not in node.output
