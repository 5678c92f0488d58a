"""--metrics-addr and --on-event."""

import json
import socket
import subprocess
import urllib.request

from support.etcd import free_ports
from support.ftctl import status
from support.jobs import STEADY


def test_metrics_pass_promtool_and_tell_the_truth(job):
    (port,) = free_ports(1)
    job.touch("crash-0")
    job.start(f"--metrics-addr=127.0.0.1:{port}", '--rdzv-id=a"b\\{x}', "--nproc-per-node=2", job.script(STEADY))
    job.started(1, size=2)
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with socket.create_connection(("127.0.0.1", port)):  # a client that never asks holds up nobody
        page = fetch(f"http://127.0.0.1:{port}/metrics").read().decode()
    check = subprocess.run(["promtool", "check", "metrics"], input=page, text=True, capture_output=True)
    assert check.returncode == 0, check.stderr
    for row in ("generation 1.0", "ranks 2.0", 'phase{phase="running"} 1.0', "restarts_left 2.0"):
        assert f"\nftrun_{row}\n" in page
    assert 'ftrun_generations_ended_total{cause="crash"} 1.0' in page and 'run_id="a\\"b\\\\{x}"' in page
    assert fetch(f"http://127.0.0.1:{port}/healthz").status == 200


def test_a_new_checkpoint_shows_at_once_in_the_restarts_left(job):
    (port,) = free_ports(1)
    script = job.script(f"    assert GENERATION; wait_for('save'); save('c/step-1.pt')\n{STEADY}")
    job.start(f"--metrics-addr=127.0.0.1:{port}", "--checkpoint-dir=c", script)
    job.until(lambda: job.journal("launched", generation=1))
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    assert status(job)["restarts_left"] == 2
    job.touch("save")
    job.until(lambda: job.journal("checkpoint"))
    assert status(job)["restarts_left"] == 3
    job.until(lambda: b"\nftrun_restarts_left 3.0\n" in fetch(f"http://127.0.0.1:{port}/metrics").read())


def test_a_taken_metrics_port_is_named_before_any_rank_starts(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node = job.run(f"--metrics-addr=127.0.0.1:{taken.getsockname()[1]}", job.script(""), code=2)
    assert "--metrics-addr" in node.output and not job.notes()


def test_the_notifier_hears_each_event_once_for_the_whole_job(job, etcd):
    script = job.script("meet(); assert (GENERATION, RANK) != (0, 1), '$(touch injected)'")
    nodes = [job.start(*job.on(etcd, 2), "--on-event=cat >> events", script) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    events = sorted(map(json.loads, (job.home / "events").read_text().splitlines()), key=lambda each: each["at"])
    assert [(each["event"], each["generation"]) for each in events] == [("failure", 0), ("recovery", 1), ("verdict", 1)]
    assert events[0]["cause"]["rank"] == events[1]["cause"]["rank"] == 1 and events[2]["verdict"] == "succeeded"
    assert not (job.home / "injected").exists()


def test_a_notifier_that_hangs_or_fails_holds_nothing_up(job):
    script = job.script("assert GENERATION")
    hanging = job.run("--on-event=sleep 600", script)
    assert "--on-event is still running" in hanging.output and not hanging.processes()
    assert job.run("--on-event=no-such-program", script).output.count("--on-event exited with code 127") == 1
