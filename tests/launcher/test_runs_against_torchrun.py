"""The same command lines under the real torchrun and under ftrun."""

import json
import re
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from support.etcd import free_ports
from support.jobs import PATIENCE_S
from support.slurm import Namespace, need_namespaces
from support.torch_versions import needs_torch

LAUNCHERS = ("torch.distributed.run", "ftrun")

VIEW = """
import json, os, sys
view = dict(env=dict(os.environ), argv=sys.argv, name=__name__, path=sys.path[0], cwd=os.getcwd())
with open(f"view-{os.environ['RANK']}.json", "w") as file:
    json.dump(view, file)
"""
ALL_REDUCE = """
import os, sys, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=size)
total = torch.tensor(rank + 1)
dist.all_reduce(total)
print(f"total {total.item()}, launched {dist.is_torchelastic_launched()}, port {os.environ['MASTER_PORT']}")
dist.barrier()
dist.destroy_process_group()
"""
# Chosen afresh by each run, or different on purpose (docs/torchrun.md).
UNLIKE = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"}
ADDED = {"FTRUN_GENERATION", "_FTRUN_SNAPSHOTS"}


class Run:
    """One launcher's agents, in a folder of their own."""

    def __init__(self, job, launcher, script, *command_lines, env=None):
        self.home = job.home / launcher
        self.home.mkdir()
        (self.home / "job.py").write_text(script)
        env = {**job.env, "TMPDIR": str(job.home), **(env or {})}
        env.pop("OMP_NUM_THREADS", None)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        agents = [
            subprocess.Popen([sys.executable, "-m", launcher, *words], cwd=self.home, env=env, **pipes)
            for words in command_lines
        ]
        try:
            self.out, self.err = map(
                "".join, zip(*(each.communicate(timeout=PATIENCE_S) for each in agents), strict=True)
            )
        finally:
            for agent in agents:
                agent.kill()
        self.codes = [agent.returncode for agent in agents]
        print(self.out, self.err)

    def views(self):
        texts = [path.read_text().replace(str(self.home), "HOME") for path in sorted(self.home.glob("view-*.json"))]
        views = [json.loads(text) for text in texts]
        for view in views:
            assert view["env"].keys() >= UNLIKE
            view["env"] = {name: value for name, value in view["env"].items() if name not in UNLIKE | ADDED}
        return views

    def logs(self):
        """Every file and folder, without the random part of its name."""
        [folder] = (self.home / "logs").glob("id_*")
        paths = [path for path in folder.rglob("*") if path.name not in ("journal.jsonl", "state.json")]
        return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in paths}


def both(job, script, command_lines, code=0, env=None):
    runs = [Run(job, launcher, script, *command_lines(*free_ports(1)), env=env) for launcher in LAUNCHERS]
    assert {each for run in runs for each in run.codes} == {code}
    return runs


def one_node(*words):
    return lambda port: [[f"--master-port={port}", "--rdzv-id=id", "--max-restarts=0", *words]]


ARGUMENTS = "--gpu=${local_rank}", "$local_rank.$$.$other", "", "--nnodes", "two words", "-h"


@pytest.mark.parametrize(
    "how",
    [
        ("--virtual-local-rank", "--role=trainer", "job.py"),
        ("--signals-to-handle=SIGTERM,SIGUSR1", "-m", "job"),
        ("--no-python", sys.executable, "job.py"),
        ("--run-path", "job.py"),
    ],
    ids=["script", "module", "program", "run-path"],
)
@needs_torch((2, 10), "an older torchrun lacks some of these options and variables")
def test_a_rank_sees_the_same(job, how):
    env = {"PET_NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "5, GPU-ab,1", "RANK": "9"}
    torchs, ours = (run.views() for run in both(job, VIEW, one_node(*how, *ARGUMENTS), env=env))
    if "--run-path" in how:  # there a rank is a child of torchrun's interpreter, and inherits what importing torch set
        for view, own in zip(torchs, ours, strict=True):
            view["env"] = {name: value for name, value in view["env"].items() if name in own["env"]}
    assert ours == torchs
    assert ours[1]["argv"][1:3] == ["--gpu=1", "1.$.$other"]


@pytest.mark.parametrize("backend", ["static", "c10d"])
@needs_torch((2, 10), "an older torchrun lacks some of these options and variables")
def test_nodes_of_different_sizes_and_roles_count_the_same(job, backend):
    def command_lines(port):
        common = "--nnodes=3", f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=id"
        # torchrun's c10d orders nodes by address, and ftrun by --node-rank.
        return [
            [*common, f"--node-rank={n}", f"--local-addr=127.0.0.{n + 1}", "--max-restarts=2", *own.split(), "job.py"]
            for n, own in enumerate(["--role=a --nproc-per-node=2", "--role=b", "--role=a"])
        ]

    torchs, ours = (run.views() for run in both(job, VIEW, command_lines))
    assert ours == torchs
    assert [view["env"]["ROLE_RANK"] for view in ours] == ["0", "1", "0", "2"]


TALKS = """
import os, sys, time
for stream in (sys.stdout, sys.stderr):
    for word in ("loss, fine", "noise"):
        stream.write(f"{word} {stream.name} of {os.environ['RANK']}\\n")
"""


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (("--redirect=0:1,1:3", "--tee=1:2,2:3"), {}),
        (
            (
                "-t3",
                "--local-ranks-filter=1",
                "--duplicate-stdout-filters=loss,, f",
                "--duplicate_stderr_filters=x,noi",
            ),
            {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name} ${rank}> "},
        ),
        (("--local-ranks-filter=0,2", "-r1", "--logs_specs=default"), {}),
    ],
    ids=["by rank", "filters", "hidden ranks"],
)
@needs_torch((2, 10), "an older torchrun lacks some of these options and variables")
def test_output_goes_to_the_same_places(job, options, env):
    torchs, ours = both(job, TALKS, one_node("--nproc-per-node=3", "--log-dir=logs", *options, "job.py"), env=env)

    def console(run):
        return [sorted(line for line in text.splitlines() if " <std" in line) for text in (run.out, run.err)]

    assert console(ours) == console(torchs) != [[], []]
    # torchrun also makes the files that stay empty.
    assert {k: v for k, v in ours.logs().items() if v != ""} == {k: v for k, v in torchs.logs().items() if v != ""}
    assert any(ours.logs().values())


@pytest.mark.parametrize("how", ["record", "run-path"])
def test_error_files_say_the_same(job, how):
    script = "def main():\n    raise KeyError('lost')\n"
    if how == "record":
        script += "from torch.distributed.elastic.multiprocessing.errors import record\nmain = record(main)\n"
    words = one_node("--log-dir=logs", *(["--run-path"] if how == "run-path" else []), "job.py")
    for run in both(job, script + "main()\n", words, code=1, env={"TORCHELASTIC_ERROR_FILE": "agent.json"}):
        ranks = json.loads(run.logs()["attempt_0/0/error.json"])["message"]
        agents = json.loads((run.home / "agent.json").read_text())["message"]
        assert agents.pop("errorCode") == 1
        for message in (ranks, agents):
            assert message.keys() == {"message", "extraInfo"}
            assert message["message"] == "KeyError: 'lost'"
            assert message["extraInfo"]["timestamp"].isdecimal()
            assert re.search(r'job.py", line 2, in main', message["extraInfo"]["py_callstack"])


def test_tcp_init_finds_the_given_master_port(job):
    [port] = free_ports(1)
    words = "--run-path", "--nproc-per-node=2", "--master-addr=localhost", f"--master-port={port}"
    node = job.run(*words, job.script(ALL_REDUCE, prelude=""), f"tcp://localhost:{port}")
    assert node.output.count(f"total 3, launched True, port {port}") == 2


def test_two_nodes_train_over_ipv6(job):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    [port] = free_ports(1)
    words = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=[::1]:{port}", job.script(ALL_REDUCE, prelude="")
    for node in [job.start(*words, "env://") for _ in range(2)]:
        assert node.exit_code() == 0
        assert "total 3" in node.output


def test_node_0_may_call_itself_localhost_while_the_other_machine_uses_its_address(job):
    need_namespaces()
    with closing(Namespace()) as first, closing(Namespace()) as second:
        first.ip(f"link add name wire type veth peer name wire netns {second.pid}")
        for number, machine in enumerate((first, second), start=1):
            machine.ip(f"address add 10.0.0.{number}/24 dev wire")
            machine.ip("link set wire up")
        script = job.script(ALL_REDUCE, prelude="")
        nodes = [
            job.start(
                *("--nnodes=2", f"--node-rank={rank}", f"--master-addr={address}", script, "env://"),
                wrapper=machine.enter,
                env={"GLOO_SOCKET_IFNAME": "wire"},
            )
            for rank, (machine, address) in enumerate([(first, "localhost"), (second, "10.0.0.1")])
        ]
        for node in nodes:
            assert node.exit_code() == 0
            assert "total 3" in node.output


def test_the_error_file_is_written_though_the_rank_exits_while_its_probe_reports(job):
    script = job.script("""
        import threading
        reporting = threading.Event()

        class Slow(Exception):
            def __str__(self):
                reporting.set()
                time.sleep(0.2)
                return "to tell"

        sys.excepthook = lambda *_: reporting.wait()
        raise Slow
    """)
    job.run("--run-path", "--max-restarts=0", "--log-dir=logs", script, code=1)
    [file] = job.home.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(file.read_text())["message"]["message"] == "Slow: to tell"
