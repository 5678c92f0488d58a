"""A real Slurm of three nodes on this machine, in a network namespace that holds nothing else."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from support.jobs import PATIENCE_S, until

from ftrun.node.processes import tree

NODES = ("n1", "n2", "n3")
PRELUDE = 'import os; os.environ["TEST_NODE"] = os.environ["SLURMD_NODENAME"]\n'
PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "etcd", "ip", "unshare", "nsenter")


def need_namespaces():
    if os.geteuid() != 0:
        pytest.skip("a network namespace needs root")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("this container may not make a network namespace")


class Namespace:
    """A network of its own, for as long as this object's process lives."""

    def __init__(self):
        script = "ip link set lo up && echo up && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.enter = ("nsenter", f"--net=/proc/{self.pid}/ns/net")

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)

    def close(self):
        self._holder.communicate()


class Slurm:
    def __init__(self, signals_task_alone=False):
        """Otherwise it signals every process of a step."""
        self._signals_task_alone, self._cgroup = signals_task_alone, None
        self._folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the sockets' sake
        self._daemons = []
        self.network = Namespace()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = {"SLURM_CONF": str(self._folder / "slurm.conf"), "PATH": path}

    def start(self):
        here = self._folder
        self.network.ip("address add 127.0.0.9/8 dev lo")  # Slurm's lookups want an address besides 127.0.0.1
        self.proctrack = "linuxproc" if not self._signals_task_alone else "cgroup" if self._make_cgroup() else "pgid"
        Path(self.env["SLURM_CONF"]).write_text("".join(f"{line}\n" for line in self._configuration()))
        (here / "key").touch(0o600)
        (here / "key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={here / name}" for name in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", "--force", f"--socket={here}/munge", *files)
        until((here / "munge").exists, "munge")
        self._daemon("slurmctld", "-D")
        for node in NODES:
            (here / node).mkdir()
            self._daemon("slurmd", "-D", "-N", node)
        self._await_idle()

    def _make_cgroup(self):
        """Slurm is shown a child of our own freezer cgroup as the root. That takes cgroup v1."""
        own = re.search(r"^\d+:freezer:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        with suppress(OSError):
            if own:
                self._cgroup = Path(tempfile.mkdtemp(prefix="ftrun-tests-", dir=Path("/sys/fs/cgroup/freezer", own[1])))
        if self._cgroup:
            (self._folder / "freezer").symlink_to(self._cgroup)
            (self._folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self._folder}\n")
        return self._cgroup

    def _remove_cgroup(self):
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            with suppress(OSError):  # busy until its processes have died
                os.rmdir(folder)
        return not self._cgroup.exists()

    def _configuration(self):
        here = self._folder
        yield from ("ClusterName=tests", f"SlurmctldHost={socket.gethostname().partition('.')[0]}(127.0.0.1)")
        yield from (
            f"AuthInfo=socket={here}/munge,cred_expire=5",
            "SlurmUser=root",
            "MailProg=/bin/true",
            "MpiDefault=none",
        )
        yield from (f"StateSaveLocation={here}", f"SlurmdSpoolDir={here}/%n")
        yield from (f"SlurmctldPidFile={here}/controller.pid", f"SlurmdPidFile={here}/%n.pid")
        yield f"ProctrackType=proctrack/{self.proctrack}"
        yield from ("SelectType=select/cons_tres", "SelectTypeParameters=CR_CPU")
        yield from ("SlurmdParameters=config_overrides", "SchedulerParameters=batch_sched_delay=0,sched_interval=1")
        yield from ("KillWait=30", "ReturnToService=2", "PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE")
        for port, node in enumerate(NODES, start=7001):
            yield f"NodeName={node} NodeHostname={node} NodeAddr=127.0.0.1 Port={port} CPUs=32"
        yield "PartitionName=all Nodes=ALL Default=YES"
        yield "PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=600"

    def _daemon(self, *command):
        self._daemons.append(self.spawn(*command, output=self._folder / "log"))

    def spawn(self, *command, output, env=None, cwd=None):
        with open(output, "ab") as log:
            return subprocess.Popen(
                [*self.network.enter, *map(str, command)],
                env={**(env or os.environ), **self.env},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=tree.die_with_parent,  # even if the suite is killed
            )

    def ask(self, *command, env=None, cwd=None, check=True):
        done = subprocess.run(
            [*self.network.enter, *map(str, command)],
            env={**(env or os.environ), **self.env},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def processes(self, node=None):
        """Of the jobs: all in our namespace but Slurm's own. With a node, only its steps'."""
        network, found = os.readlink(f"/proc/{self.network.pid}/ns/net"), {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                name = (entry / "comm").read_text().strip()
                if os.readlink(entry / "ns/net") == network and not name.startswith(("slurm", "munged", "cat")):
                    found[int(entry.name)] = name
        if node is None:
            return found
        marks = {f"SLURMD_NODENAME={node}".encode(), b"SLURM_STEP_ID=0"}
        tasks = [pid for pid in found if marks <= _environment(pid)]
        return {pid: found[pid] for pid in tree.with_descendants(tasks) if pid in found}

    def kill(self, pids):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def set_down(self, node):
        self.ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def reset(self):
        self.ask("scancel", f"--user={os.getuid()}", check=False)
        until(lambda: self.kill(self.processes()) or not self.processes(), "the jobs' processes to end")
        if down := self.ask("sinfo", "--noheader", "--states=down", "--format=%N"):
            self.ask("scontrol", "update", f"NodeName={down}", "State=RESUME")

    def _await_idle(self):
        idle = "sinfo", "--noheader", "--responding", "--states=idle", "--format=%D"
        until(lambda: self.ask(*idle, check=False) == str(len(NODES)), "Slurm's nodes")

    def close(self):
        network = os.readlink(f"/proc/{self.network.pid}/ns/net")
        for entry in Path("/proc").glob("[0-9]*"):  # step daemons detach, but cannot leave the namespace
            with suppress(OSError):
                if os.readlink(entry / "ns/net") == network:
                    self.kill([int(entry.name)])
        for daemon in self._daemons:
            daemon.wait()
        self.network.close()
        if self._cgroup:
            until(self._remove_cgroup, "the cgroups to empty")
        shutil.rmtree(self._folder, ignore_errors=True)


def _environment(pid):
    with suppress(OSError):
        return set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    return set()


@pytest.fixture(scope="module")
def slurm_cluster(request):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        give_up = pytest.fail if os.environ.get("CI") == "true" and os.geteuid() == 0 else pytest.skip
        give_up(f"{', '.join(missing)} not found; install slurmctld, slurmd, slurm-client, munge, etcd and iproute2")
    need_namespaces()
    cluster = Slurm(signals_task_alone=getattr(request, "param", None) == "task-alone")
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def slurm(slurm_cluster):
    yield slurm_cluster
    slurm_cluster.reset()


class Work:
    """A job's folder, with Slurm's commands run in it."""

    def __init__(self, job, slurm):
        self.job, self.slurm, self._outputs = job, slurm, []
        (job.home / "tmp").mkdir()
        self.env = {**job.env, "TMPDIR": str(job.home / "tmp")}

    def script(self, body, name="job.py"):
        path = self.job.home / self.job.script(body, name)
        path.write_text(PRELUDE + path.read_text())
        return name

    def srun(self, *words, **env):
        self._outputs.append(self.job.home / f"srun-{len(self._outputs)}.out")
        return self.slurm.spawn("srun", *words, output=self._outputs[-1], env=self.env | env, cwd=self.job.home)

    def sbatch(self, *words):
        self._outputs.append(self.job.home / "sbatch.out")
        return self.slurm.ask("sbatch", "--parsable", "-o", "sbatch.out", *words, env=self.env, cwd=self.job.home)

    def field(self, job_id, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.ask("scontrol", "show", "job", job_id))[1]

    def outcome(self, job_id):
        until(lambda: self.field(job_id, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"), "the job's end")
        return self.field(job_id, "JobState"), self.field(job_id, "ExitCode")

    @property
    def job_id(self):
        return self.slurm.ask("squeue", "--noheader", "--states=running", "--format=%A")

    @property
    def output(self):
        return "".join(path.read_text() for path in dict.fromkeys(self._outputs) if path.exists())

    def nodes(self, generation, size):
        """By rank, once all have started."""
        until(lambda: len(self.job.notes(generation=generation)) >= size, f"generation {generation}")
        return [note["node"] for note in self.job.started(generation, size)]

    def exit_codes(self):
        return sorted(event["code"] for event in self.job.journal("exit"))

    def assert_nothing_is_left(self, killed_nodes=0):
        until(lambda: not self.slurm.processes(), "the job's processes to end")
        assert len(list(self.job.home.glob("tmp/ftrun-etcd-*"))) <= killed_nodes
        assert not list(self.job.home.glob("state/ftrun/.slurm/*"))


@pytest.fixture
def work(job, slurm):
    work = Work(job, slurm)
    yield work
    print(work.output[-8000:])
