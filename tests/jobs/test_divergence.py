"""Training that goes wrong without crashing."""

import json
import re
from unittest.mock import MagicMock
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from support.etcd import free_ports
from support.ftctl import ftctl, report, status
from support.mounts import nearly_full
from support.plain_scripts import set_aside
from support.torch_versions import needs_gloos_recorder

from ftrun.agent.generation.progress import Progress
from ftrun.node.processes.channel import Pulse
from ftrun.worker.hook import payload

# Saves every fifth step, keeps two numbered saves and last.pt, and resumes from the newest by itself.
TRAINING = """
    import glob, shutil, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    saves, start = sorted(glob.glob("out/checkpoint-*")), 0
    if saves:
        state = torch.load(f"{saves[-1]}/state.pt")
        net.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
    note("resumed", step=start)
    for step in range(start + 1, 41):
        optimizer.zero_grad()
        is_struck = step == 13 and RANK == dist.get_world_size() - 1 and eval(os.environ["STRUCK"])
        (model(torch.ones(4)).square().sum() * (float("nan") if is_struck else 1)).backward()
        optimizer.step()
        time.sleep(0.012)
        if step % 5 == 0 and RANK == 0:
            state = {"step": step, "model": net.state_dict(), "optimizer": optimizer.state_dict()}
            os.makedirs(f"out/checkpoint-{step:02}")
            torch.save(state, f"out/checkpoint-{step:02}/state.pt"), torch.save(state, "out/last.pt")
            for old in sorted(glob.glob("out/checkpoint-*"))[:-2]:
                shutil.rmtree(old)
        if step == 32 and not GENERATION:
            exec(os.environ.get("LATER", ""))
"""


def finite_steps(paths):
    return sorted(state["step"] for state in map(torch.load, paths) if state["model"]["weight"].isfinite().all())


def starts(job):
    return [note["step"] for note in job.notes("resumed", rank=0)]


def test_nan_is_told_the_last_finite_save_is_kept_and_the_next_job_goes_on_from_it(job):
    script = job.script(TRAINING)
    options = "--nproc-per-node=2", "--no-standby", "--on-event=cat >> events"
    output = job.run(*options, script, env={"STRUCK": "True"}).output
    assert re.search(r"it began with the loss of rank 1 \(.*\) in step 13", output)
    assert "kept checkpoint-10 from before the weights turned to NaN, in" in output
    assert finite_steps(path for _, path in set_aside(job.home / "out")) == [10, 10]
    assert sorted(path.name for path in job.home.glob("out/[!.]*")) == ["checkpoint-35", "checkpoint-40", "last.pt"]
    assert "step 13" in status(job)["divergence"] and "step 13" in report(job).read_text()
    assert "nan" in [json.loads(row)["event"] for row in (job.home / "events").read_text().splitlines()]
    job.run(*options, script, env={"STRUCK": "False"})
    assert starts(job) == [0, 10] and finite_steps([job.home / "out/last.pt"]) == [40]


def test_a_crash_after_nan_does_not_resume_from_it_and_a_dump_stays_where_it_is(job):
    later = "torch.save(net.state_dict(), 'out/dump.pt'); os.kill(os.getpid(), 9)"
    job.run(job.script(TRAINING), env={"STRUCK": "not GENERATION", "LATER": later})
    assert starts(job) == [0, 10] and finite_steps([job.home / "out/last.pt"]) == [40]
    assert (job.home / "out/dump.pt").exists()


@pytest.mark.parametrize(("struck", "code", "last"), [("not GENERATION", 0, 40), ("True", 1, 10)])
def test_restart_on_nan_goes_back_once(job, struck, code, last):
    output = job.run("--restart-on-nan", job.script(TRAINING), env={"STRUCK": struck}, code=code).output
    assert starts(job) == [0, 10] and finite_steps([job.home / "out/last.pt"]) == [last]
    assert max(job.home.glob("out/checkpoint-*")).name == f"checkpoint-{last}"
    assert ("NaN came back at the same step (step 13)" in output) == bool(code)


def test_overflows_and_masks_raise_no_alarm_and_a_search_runs_on_past_a_loss_that_stays_nan(job):
    script = """
        import torch
        for trial in range(3):
            net, mask = torch.nn.Linear(4, 1), torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
            optimizer, scaler = torch.optim.SGD([*net.parameters(), mask], 0.01), torch.amp.GradScaler("cpu", 2.0**127)
            for step in range(60):
                optimizer.zero_grad()
                loss = (net(torch.ones(4)) + 9).square().sum() + mask.softmax(0)[0]
                scaler.scale(loss * (torch.nan if trial == 2 and step > 20 else 1)).backward()
                scaler.step(optimizer), scaler.update()
            torch.save(net.state_dict(), f"trial-{trial}.pt")
            note("trial")
            trial == 1 and wait_for("seen")
    """
    node = job.start(job.script(script))
    job.until(lambda: len(job.notes("trial")) == 2)
    assert not status(job)["divergence"]
    job.touch("seen")
    assert node.exit_code() == 0 and node.output.count("NaN") == 1 and "its GradScaler skips each step" in node.output
    assert len(list(job.home.glob("trial-*.pt"))) == 3


def test_the_checkpointer_keeps_its_last_finite_state_as_the_newest(job):
    script = """
        import torch
        from ftrun.worker import Checkpointer
        from ftrun.worker.saving import pace
        pace.steps_between = lambda *_: 1
        net = torch.nn.Linear(1, 1)
        checkpointer = Checkpointer({"model": net}, "out")
        note("resumed", step=(start := checkpointer.restore()))
        for step in range(start + 1, 10):
            net.weight.data /= step < 6 or bool(start)
            checkpointer.step()
        note("saved", path=str(checkpointer.save()))
    """
    assert "keeps step 5 as the newest checkpoint" in job.run(job.script(script)).output
    assert "set-aside" in job.notes("saved")[0]["path"] and [it.name for it in job.home.glob("out/s*")] == ["step-5"]
    job.run(job.script(script))
    assert starts(job) == [0, 5]


OWN_LOOP = """
    import glob, torch
    from ftrun.worker.saving import pace
    pace.steps_between = lambda *_: 1
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, 41):
        optimizer.zero_grad()
        (net(torch.ones(4)).sum() * (torch.nan if os.path.exists(f"nan-at-{step}") else 1)).backward()
        optimizer.step()
        note("step", step=step)
        if step % 5 == 0:
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, f"ckpt-{step:02}.pt")
            for old in sorted(glob.glob("ckpt-*"))[:-2]:
                os.remove(old)
        if step == 12 + 20 * GENERATION and GENERATION < int(os.environ.get("ALARMS", 0)):
            raise RuntimeError("the loss has diverged")
"""


def test_autosave_leaves_its_last_finite_snapshot_on_disk_though_the_job_succeeds(job):
    job.touch("nan-at-18")
    output = job.run("--autosave", job.script(OWN_LOOP)).output
    (job.home / "nan-at-18").unlink()
    assert "writes its snapshot of step 17" in output
    assert "resuming from" in job.run("--autosave", job.script(OWN_LOOP)).output
    assert job.notes("step")[40]["step"] == 18


@pytest.mark.parametrize(("alarms", "left"), [(1, [35, 40]), (2, [5, 10, 25, 30])])
def test_a_script_that_raises_twice_has_decided_to_stop_and_gets_its_earlier_saves_back(job, alarms, left):
    output = job.run("--autosave", job.script(OWN_LOOP), env={"ALARMS": str(alarms)}, code=alarms - 1).output
    assert ("has twice decided to stop, at line" in output) == (alarms == 2)
    assert sorted(int(path.stem[-2:]) for path in job.home.glob("ckpt-*")) == left and not set_aside(job.home)


def test_nan_is_noticed_under_a_compiled_optimizer(job):
    script = """
        import torch
        net = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(net.parameters())
        update = torch.compile(optimizer.step, backend="aot_eager")
        for step in range(1, 21):
            (net(torch.ones(4)).sum() * (torch.nan if step == 13 else 1)).backward()
            update(), optimizer.zero_grad()
            step % 5 or torch.save({"step": step, "model": net.state_dict()}, "last.pt")
    """
    assert re.search(r"turned to NaN.* in step 13", job.run("--no-standby", job.script(script)).output)
    assert finite_steps(path for _, path in set_aside(job.home)) == [10]


def test_nan_in_the_first_step_of_a_script_without_backward_is_not_taken_for_a_mask(job):
    script = """
        import torch
        weight, mask = torch.ones(2, requires_grad=True), torch.tensor([0.0, -torch.inf], requires_grad=True)
        optimizer = torch.optim.SGD([weight, mask], 0.01)
        for step in range(20):
            loss = weight.sum() * float(os.environ["FACTOR"]) + mask.softmax(0)[0]
            weight.grad, mask.grad = torch.autograd.grad(loss, [weight, mask])
            optimizer.step()
    """
    outputs = [job.run("--no-standby", job.script(script), env={"FACTOR": it}).output for it in ("1", "nan")]
    assert ["turned to NaN" in output for output in outputs] == [False, True]


def test_weights_that_were_frozen_at_first_are_watched_but_no_mask_and_nan_shows_in_the_metrics(job):
    script = """
        import torch
        early, late, mask = torch.ones(2, requires_grad=True), torch.ones(2), torch.tensor([0, -torch.inf])
        optimizers = torch.optim.SGD([early], 0.01), torch.optim.SGD([late, mask], 0.01)
        for step in range(1, 50):
            late.requires_grad_(step > 5), mask.requires_grad_(step > 10)
            ((early if step <= 5 else late).sum() * (torch.nan if step == 25 else 1) + mask.softmax(0)[0]).backward()
            optimizers[step > 5].step()
            step == 15 and torch.save({"model": late}, "last.pt")  # before which all weights are looked at
        wait_for("seen")
    """
    address = f"127.0.0.1:{free_ports(1)[0]}"
    job.start("--no-standby", f"--metrics-addr={address}", job.script(script)).says("began with the loss")
    job.until(
        lambda: b"ftrun_not_finite 1.0" in build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read()
    )


@pytest.mark.parametrize("head_until", [0, 20])
def test_nan_is_noticed_between_saves_after_the_first_weights_have_been_frozen(job, head_until):
    script = f"""
        import torch
        head, body = torch.ones(2), torch.ones(9)
        optimizer = torch.optim.SGD([head, body], 0.01)
        for step in range(1, 99):
            head.requires_grad_(step <= {head_until}), body.requires_grad_(step > 20)
            optimizer.zero_grad()
            loss = head.sum() + body.sum() + torch.ones((), requires_grad=True)
            (loss * (torch.nan if step == 60 else 1)).backward()
            optimizer.step()
        wait_for("seen")
    """
    job.start("--no-standby", job.script(script)).says("began with the loss")


def test_quick_steps_show_nan_beyond_a_padding_row_and_a_deleted_model_is_freed(job):
    script = """
        import gc, torch, weakref
        net = torch.nn.Embedding(50, 64, padding_idx=0)
        optimizer, weight = torch.optim.SGD(net.parameters(), 0.01), weakref.ref(net.weight)
        for step in range(1, 99):
            (net(torch.arange(50)).sum() * (torch.nan if step == 13 else 1)).backward()
            optimizer.step()
        del net, optimizer
        deadline = time.monotonic() + 30
        while weight() is not None and time.monotonic() < deadline:  # the probe's thread may hold a frame for a moment
            gc.collect()
        note("freed", is_freed=weight() is None)
    """
    # The suite's own tuning of the garbage collector would keep all that existed during an import.
    assert "turned to NaN" in job.run("--no-standby", job.script(script), env={"FEWER_COLLECTIONS": None}).output
    assert job.notes("freed")[0]["is_freed"]


def test_the_same_failure_at_the_same_step_is_said_first(job):
    script = """
        from ftrun.worker import heartbeat
        for step in range(1, 99):
            step == 33 and int("batch 33")
            heartbeat(step)
    """
    output = job.run("--restart-delay=0", job.script(script), code=1).output
    assert output.index("the same failure came back at the same place (step 33)") < output.index("giving up")


def test_a_full_disk_is_named_with_its_folder(job):
    (job.home / "out").mkdir()
    script = job.script("import torch; torch.save({'model': torch.ones(1 << 20)}, 'out/last.pt')")
    output = job.run("--max-restarts=0", script, wrapper=nearly_full(1 << 20), code=1).output
    assert f"could not write: the disk is full in {job.home}/out (0 MiB free" in output


def test_a_save_that_fails_on_a_disk_with_room_points_to_the_quota(job):
    script = """
        import resource, torch
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # which stands in for a quota
        torch.save({"model": torch.ones(1 << 20)}, "last.pt")
    """
    output = job.run("--max-restarts=0", job.script(script), code=1).output
    assert f"the disk or your quota is full in {job.home} (" in output


@needs_gloos_recorder
def test_status_shows_the_step_time_and_how_much_each_rank_waits(job):
    script = """
        import torch, torch.distributed as dist
        from ftrun.worker import heartbeat
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        dist.init_process_group("gloo")
        while True:
            time.sleep(0.13 * RANK)
            dist.all_reduce(torch.ones(1)), optimizer.step(), heartbeat()  # which are one step, not two
    """
    job.start("--nproc-per-node=2", "--no-standby", job.script(script)).says("steadily slower than the rest")
    story = job.until(lambda: (story := status(job))["step_times"] and story)
    assert story["waiting_percent"]["0"] > 50 > story["waiting_percent"]["1"] and story["step_times"][-1][1] >= 0.1
    assert re.search(r"^step time .*\nwaiting ", ftctl(job, "status"), re.MULTILINE)


def test_a_save_in_the_background_with_nan_in_one_large_weight_does_not_cost_the_finite_one(job):
    script = """
    import threading, torch
    weights = torch.nn.ParameterDict({name: torch.ones(100 if name == "weight" else 1) for name in [*"abcd", "weight"]})
    optimizer = torch.optim.SGD(weights.parameters())
    os.makedirs("out")
    for step in range(1, 11):
        optimizer.step()
        if step == 10:
            weights["weight"].data[0] = float("nan")
        if step % 5 == 0:
            state = {"step": step, "model": weights.state_dict(), "optimizer": optimizer.state_dict()}
            (writer := threading.Thread(target=torch.save, args=(state, "out/last.pt"))).start()
            writer.join()
    """
    job.run(job.script(script))
    assert finite_steps(path for _, path in set_aside(job.home / "out")) == [5]


def test_the_step_time_starts_afresh_with_each_python_of_a_wrapper():
    context, rank = MagicMock(), MagicMock()
    context.settings.deadlines.suspicious_s, rank.spec.local_rank, rank.pulse = 60, 0, None
    progress = Progress(context, MagicMock(world_size=1, checkpoint=None, budget=MagicMock(longest_pause_s=0)))
    progress.follow([rank])
    for now_s, steps in enumerate([30, 60, 20, 30]):
        context.clock.now.return_value = now_s
        progress.excuse()
        progress.hear(rank, Pulse(ticks=steps, under_way=True))
    assert progress.spent.step_s == 0.1


def test_only_what_can_be_looked_into_passes_for_a_finite_copy():
    weights = {"weight": torch.ones(1)}
    assert payload.is_finite({"model": weights, "epoch": 3, "random": [torch.ones(1).numpy()]}, torch)
    for other in torch.tensor(torch.nan), torch.tensor([torch.nan]).numpy(), object():
        assert not payload.is_finite({"model": weights, "other": other}, torch)


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(best, 'out/model.pt')",
        "torch.save(best, 'out/model.tmp'), os.replace('out/model.tmp', 'out/model.pt')",
        "torch.save(best, 'out/best.pt'), torch.save(net.state_dict(), 'out/last.pt')",
        "open('out/config.json', 'w').close(), save_file(best, 'out/model.safetensors')",
    ],
)
def test_a_finite_copy_that_a_script_saves_after_nan_is_what_the_next_job_finds(job, save):
    script = f"""
        import copy, glob, torch
        from safetensors.torch import load_file, save_file
        if found := sorted(glob.glob("out/[blm]*")):
            loaded = (torch.load(it) if it.endswith(".pt") else load_file(it) for it in found)
            note("found", biases=[it["bias"].item() for it in loaded])
            sys.exit()
        os.mkdir("out")
        net = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(net.bias)
        optimizer = torch.optim.SGD(net.parameters(), 1)
        for step in range(1, 21):
            optimizer.zero_grad(), (-net(torch.zeros(1)) * (1 if step < 10 else torch.nan)).backward(), optimizer.step()
            best = copy.deepcopy(net.state_dict()) if step < 10 else best
            if step in (5, 20):
                {save}
    """
    job.run(path := job.script(script))
    job.run(path)
    assert job.notes("found")[0]["biases"] == ([9, 5] if "last" in save else [9])
