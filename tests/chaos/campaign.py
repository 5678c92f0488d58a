"""One job, a seeded series of faults, and what must be true at the end."""

import os
import re
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from support.jobs import Job

from chaos import train
from chaos.lab import BRIDGE_ADDRESS

RECOVERS_WITHIN_S = 400  # longer than the start-up allowance of --hang-timeout
SCRIPTS = {  # the file, --nnodes, and other options
    "torch.save": ("train.py", "3:4", "--checkpoint-dir=checkpoints/run"),
    "Checkpointer": ("train_with_checkpointer.py", "3:4", "--checkpoint-dir=checkpoints/run"),
    "autosave": ("train_with_trainer.py", "3", "--autosave"),
}


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


class Campaign:
    def __init__(self, home, hosts, etcd, chance, script):
        self.job, self.hosts, self.etcd, self.chance = Job(home), hosts, etcd, chance
        self.agents, self.script = {}, script

    def start_missing_agents(self):
        file, nnodes, *options = SCRIPTS[self.script]
        options += "--log-dir=logs", "--tee=1", "--hang-timeout=8", "--max-restarts=9999"
        for host in self.hosts:
            if host not in self.agents or self.agents[host].process.poll() is not None:
                command = *self.job.on(self.etcd, nnodes), *options, Path(__file__).with_name(file)
                self.agents[host] = self.job.start(*command, wrapper=host.enter, env={"GLOO_SOCKET_IFNAME": "eth0"})

    def await_progress(self):
        since = time.time()
        self.start_missing_agents()
        self.job.until(lambda: self._last_progress_began() > since, "progress", RECOVERS_WITHIN_S)

    def _last_progress_began(self):
        time.sleep(0.3)  # the notes grow long
        return max((note["began"] for note in self._progress()), default=0)

    def _progress(self):
        notes = self.job.notes("saved" if self.script == "torch.save" else "trained")
        return sorted(notes, key=lambda note: note["began"])

    def _rank_on(self, host):
        pids = set(self.agents[host].processes())
        return next((note["pid"] for note in reversed(self.job.notes("resumed")[-4:]) if note["pid"] in pids), None)

    # Each fault lasts for as long as its context.

    @contextmanager
    def kill_rank(self, host):
        if pid := self._rank_on(host):
            send(pid, signal.SIGKILL)
        yield

    @contextmanager
    def freeze_rank(self, host):
        if pid := self._rank_on(host):
            send(pid, signal.SIGSTOP)
        yield
        if pid and pid == self._rank_on(host):
            send(pid, signal.SIGCONT)

    @contextmanager
    def kill_agent(self, host):
        node = self.agents[host]
        if node.process.poll() is None:
            send(self.chance.choice([node.agent_pid, node.process.pid]), signal.SIGKILL)
        yield
        node.exit_code()

    @contextmanager
    def freeze_agent(self, host):
        node = self.agents[host]
        pid = node.agent_pid if node.process.poll() is None else None
        if pid:
            send(pid, signal.SIGSTOP)
        yield
        if pid in node.processes():
            send(pid, signal.SIGCONT)

    @contextmanager
    def kill_node(self, host):
        self.agents[host].signal_all(signal.SIGKILL)
        yield
        self.agents[host].kill()

    @contextmanager
    def freeze_node(self, host):
        self.agents[host].signal_all(signal.SIGSTOP)
        yield
        self.agents[host].signal_all(signal.SIGCONT)

    @contextmanager
    def kill_etcd_member(self, _):
        member = self.chance.choice(self.etcd.members)
        member.kill()
        yield
        member.restart()

    @contextmanager
    def freeze_etcd_member(self, _):
        member = self.chance.choice(self.etcd.members)
        member.freeze()
        yield
        member.thaw()

    def partition(self, host):
        return host.dropping(input="iif eth0", output="oif eth0")

    def partition_inbound(self, host):
        return host.dropping(input="iif eth0")

    def partition_outbound(self, host):
        return host.dropping(output="oif eth0")

    def partition_from_etcd(self, host):
        return host.dropping(output=f"ip daddr {BRIDGE_ADDRESS}")

    def fill_log_disk(self, _):
        return _filled(self.job.home / "logs")

    def fill_checkpoint_disk(self, _):
        return _filled(self.job.home / "disk")

    def stall_mount(self, host):
        return host.mount_stalled()

    FAULTS = (
        *("kill_rank", "freeze_rank", "kill_agent", "freeze_agent", "kill_node", "freeze_node"),
        *("kill_etcd_member", "freeze_etcd_member", "fill_log_disk", "fill_checkpoint_disk", "stall_mount"),
        *("partition", "partition_inbound", "partition_outbound", "partition_from_etcd"),
    )

    def strike(self, faults):
        self.await_progress()
        for number in range(faults):
            name, host = self.chance.choice(self.FAULTS), self.chance.choice(self.hosts)
            for_s = 0.2 if name in ("kill_rank", "kill_agent", "kill_node") else self.chance.choice([0.5, 1, 3, 13])
            print(f"{time.strftime('%T')} fault {number + 1}: {name} on {host.name} for {for_s} s", flush=True)
            with getattr(self, name)(host):
                time.sleep(for_s)
            self.start_missing_agents()
            if self.chance.random() < 0.6:  # otherwise the next one strikes during the recovery
                self.await_progress()
        self.await_progress()

    def finish(self):
        """If everything holds, returns how many generations there were, and how many called for a peer's copy."""
        job = self.job
        self.await_agents()
        job.touch("finish")
        codes = [node.exit_code(RECOVERS_WITHIN_S) for node in self.agents.values()]
        assert codes == [0] * 4, f"the agents exited with {codes}"
        result, expected = torch.load(job.home / "result.pt"), train.fresh_state()
        while expected["step"] < result["step"]:
            train.advance(expected)
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=0)

        saves, generations = job.notes("saved"), [note["generation"] for note in self._progress()]
        assert generations == sorted(generations), "two worlds trained at once"
        on_disk = " ".join(str(path) for path in (job.home / "disk").rglob("*"))
        assert all(f"step-{note['step']}.pt" in on_disk for note in saves), "a checkpoint is gone"
        for resumed in job.notes("resumed", rank=0):
            before = [
                n["step"] for n in saves if n["generation"] < resumed["generation"] and n["at"] < resumed["at"] - 30
            ]
            assert resumed["step"] >= max(before, default=0), f"generation {resumed['generation']} went too far back"

        assert not [pid for node in job.nodes for pid in node.processes()], "processes are left"
        # LLVM's OpenMP, which conda's torch uses, leaves a note of its own for each process that is killed.
        shared = [name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_REGISTERED_LIB_")]
        assert not shared, f"shared memory is left: {shared}"
        keys = self.etcd.call("kv/range", {"key": "AA==", "range_end": "AA=="}).get("kvs", [])
        assert all("lease" in key for key in keys), "keys are left that will not expire"
        assert not any("internal error" in node.output for node in job.nodes), "an agent had an internal error"
        journals = "".join(path.read_text() for path in job.home.glob("logs/*/journal.jsonl"))
        return max(generations) + 1, len(set(re.findall(r'"generation":(\d+).*"absent":\["', journals)))

    def await_agents(self):
        """An agent that comes only after the verdict would start a new job."""
        for node in self.agents.values():
            self.job.until(lambda: "generation" in node.output or "spare" in node.output)  # noqa: B023


@contextmanager
def _filled(folder):
    with open(folder / "filler", "wb", buffering=0) as filler, suppress(OSError):
        while filler.write(bytes(1 << 16)):
            pass
    yield
    (folder / "filler").unlink()
