"""--node-check on four hosts and a spare."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support.ftctl import ftctl

from chaos import train
from chaos.lab import BRIDGE_ADDRESS, run


def _start(job, hosts, etcd, *words):
    options = *job.on(etcd, 4, job_id=f"job{len(job.nodes)}"), "--node-check", *words
    return [job.start(*options, wrapper=host.enter, env={"GLOO_SOCKET_IFNAME": "eth0"}) for host in hosts]


def cut(host):
    return host.dropping(output=f"oif eth0 ip daddr != {BRIDGE_ADDRESS}")


@contextmanager
def slowed(host):
    run(
        *host.enter, "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "40mbit", "burst", "64k", "limit", "4m"
    )
    try:
        yield
    finally:
        run(*host.enter, "tc", "qdisc", "del", "dev", "eth0", "root")


@contextmanager
def delayed(host):
    hosts_but_not_etcd = "10.77.0.0/25"
    command = *host.enter, sys.executable, Path(__file__).with_name("delay.py"), hosts_but_not_etcd, "0.05"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as delay:
        try:
            assert delay.stdout.readline() == b"ready\n"
            yield
        finally:
            delay.kill()


def train_beside(job, hosts, etcd, fault, while_training):
    """Returns what was said of the bad host, and how long it took from the fault until training went on without it."""

    def has_saved_since(moment):
        return any(note["began"] > moment for note in job.notes("saved"))

    bad, words = hosts[1], ("--checkpoint-dir=checkpoints/run", train.__file__)
    nodes = _start(job, hosts, etcd, *words) if while_training else []
    if while_training:
        job.until(lambda: has_saved_since(0), "a save")
        assert job.journal("launched", generation=0) and "5 nodes passed" in "".join(node.output for node in nodes)
    with fault(bad):
        began = time.time()
        nodes = nodes or _start(job, hosts, etcd, *words)
        job.until(lambda: has_saved_since(began + 1), "a save without the bad host", 300)
        took_s = time.time() - began
        job.touch("finish")
        assert [node.exit_code() for node in nodes] == [0] * len(hosts)
    seated = {it["seat"]["node"] for it in job.journal("launched", generation=int(while_training))}
    assert seated == {host.name for host in hosts} - {bad.name}, seated
    assert ftctl(job, "bad-nodes").splitlines()[-1].startswith(bad.name)
    (named,) = re.findall(r"node \S+ is at fault.*", nodes[0].output)
    assert bad.name in named.split()[1]
    return named, took_s


def check_healthy_hosts(job, hosts, etcd, checks):
    """Each generation fails as if it had lost a connection, while twice as many programs spin as there are cores."""
    script = job.script(f"""
    if GENERATION < {checks - 1}:
        meet()
        raise RuntimeError("gloo: Connection closed by peer [10.77.0.9]")""")
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    try:
        nodes = _start(job, hosts, etcd, f"--max-restarts={checks}", script)
        assert [node.exit_code(60 * checks) for node in nodes] == [0] * len(hosts)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    plans = [event["plan"] for event in job.journal("plan")]
    assert not any(plan.get("suspects") for plan in plans), "a healthy host was named"
    passed = {plan["checked"] for plan in plans if plan.get("note") == f"{len(hosts)} nodes passed the node check"}
    assert len(passed) == checks, f"all hosts passed only {len(passed)} checks"
    return len({plan.get("generation") for plan in plans if plan.get("trials", {}).get("number", 0) > 1})
