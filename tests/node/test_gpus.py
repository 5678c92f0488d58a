"""The library is found through the environment at start-up, so the code under test runs in a child."""

import ast
import ctypes.util
import os
import subprocess
import sys

import pytest
from support.fake_gpus import DRIVER, FakeGpus

ELSEWHERE = 5_000_000  # above any pid_max: a pid of another namespace
EVALUATE = """
import ctypes, os, sys
from ftrun.node.accelerators.detect import detect_accelerators
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Agent:
    def __init__(self, child):
        self.child = child

    def __call__(self, expression):
        print(expression, file=self.child.stdin, flush=True)
        return ast.literal_eval(self.child.stdout.readline())

    def watch(self, nproc=2, **environ):
        self(f"(gpus := detect_accelerators({{**os.environ, **{environ}}}).watch({nproc})).visible")
        return self

    def held(self):
        return self("[str(held) for held in gpus.held()]")

    def fault(self):
        return self("gpus.fault()")

    def labels(self):
        return self("[label for rank in range(8) if (label := gpus.label(rank))]")


@pytest.fixture
def spawn():
    children = []

    def start(code="input()", env=None):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen([sys.executable, "-c", code], env=inherited | (env or {}), **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def agent(spawn, fake_gpus):
    return Agent(spawn(EVALUATE, fake_gpus.env))


def dead_rank(agent, spawn):
    rank = spawn()
    agent(f"gpus.note_users([{rank.pid}])")
    rank.kill()
    rank.wait()
    return rank.pid


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_without_a_driver_nothing_is_watched_or_imported(spawn):
    agent = Agent(spawn(EVALUATE)).watch()
    assert agent("detect_accelerators({}).count(), gpus.visible, gpus.note_users([1])") == (0, 0, None)
    assert (agent.held(), agent.fault(), agent.labels()) == ([], None, [])
    assert not agent("'pynvml' in sys.modules")


def test_a_library_without_its_driver_counts_as_none(agent, fake_gpus):
    fake_gpus.set(DRIVER, error=9)
    assert agent.watch()("detect_accelerators({}).count(), gpus.visible, gpus.fault()") == (0, 0, None)


def test_counting_leaves_nvml_shut_down(agent):
    assert agent("detect_accelerators({}).count(), ctypes.CDLL('libnvidia-ml.so.1').fake_sessions()") == (2, 0)


def test_every_form_of_cuda_visible_devices(agent, fake_gpus):
    fake_gpus.set(DRIVER, count=4)
    fake_gpus.set(3, instances=2)
    uuid = fake_gpus.uuid
    for setting, labels in {
        "": [],
        "-1": [],
        "NoDevFiles": [],
        "2,0": ["2", "0"],
        " 1, 2,": ["1", "2"],
        "0,2,-1,1": ["0", "2"],
        "1,9,0": ["1"],
        "1,1": [],
        f"{uuid(2)},{uuid(0)[:12]}": ["2", "0"],
        "GPU-ab": [],
        f"{uuid(1)},GPU-ff,{uuid(0)}": ["1"],
        "3": ["3 (MIG 0)"],
        uuid(fake_gpus.instance(3, 1)): ["3 (MIG 1)"],
        f"MIG-{uuid(3)}/2/0": ["3 (MIG 1)"],
        f"MIG-{uuid(3)}/5/0": [],
    }.items():
        assert agent.watch(8, CUDA_VISIBLE_DEVICES=setting).labels() == labels, setting
        assert agent(f"detect_accelerators({{'CUDA_VISIBLE_DEVICES': {setting!r}}}).count()") == len(labels), setting


def test_a_forbidden_gpu_is_not_counted(agent, fake_gpus):
    fake_gpus.set(0, error=4)
    assert agent.watch(CUDA_VISIBLE_DEVICES="0").labels() == ["1"]
    assert agent.fault() is None


def test_unlike_gpus_follow_cudas_order(agent, fake_gpus):
    fake_gpus.set(1, model=1)
    fake_gpus.order_for_cuda(1, 0)
    assert agent.watch(CUDA_VISIBLE_DEVICES="0").labels() == ["1"]
    assert agent.watch(CUDA_DEVICE_ORDER="PCI_BUS_ID").labels() == ["0", "1"]


@pytest.mark.parametrize("old_driver", [False, True])
def test_a_dead_rank_holds_its_gpu_until_the_memory_is_back(spawn, tmp_path, old_driver):
    fake_gpus = FakeGpus(tmp_path, old_driver=old_driver)
    fake_gpus.use(1, 1000)
    agent = Agent(spawn(EVALUATE, fake_gpus.env)).watch()
    pid = dead_rank(agent, spawn)
    fake_gpus.use(1, 74318, {pid: 73318})
    assert agent.held() == [f"GPU 1: 71.6 GiB still held by pid {pid} (exited)"]
    fake_gpus.use(1, 1257)
    assert agent.held() == ["GPU 1: 257 MiB still held by a process that the driver does not list"]
    fake_gpus.use(1, 1256)
    assert (agent.held(), agent.fault()) == ([], None)


def test_a_rank_that_lives_on_is_no_stranger_nor_is_its_zombie(agent, fake_gpus, spawn):
    rank = spawn()
    agent.watch()(f"gpus.note_users([{rank.pid}])")
    fake_gpus.use(0, 2048, {rank.pid: 2048})
    assert agent.held() == [f"GPU 0: 2.0 GiB still held by pid {rank.pid} (still running)"]
    rank.kill()
    os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
    assert agent.held() == [f"GPU 0: 2.0 GiB still held by pid {rank.pid} (exited)"]


def test_only_gpus_that_ranks_are_given_or_seen_on_are_watched(agent, fake_gpus, spawn):
    agent.watch(1)
    fake_gpus.use(1, 2048)
    fake_gpus.xid(1, 79)
    assert (agent.held(), agent.fault()) == ([], None)
    rank = spawn()
    fake_gpus.use(1, 2048, {rank.pid: 2048})
    agent(f"gpus.note_users([{rank.pid}])")
    fake_gpus.use(1, 2048)
    assert agent("[held.gpu for held in gpus.held()]") == ["1"]


@pytest.mark.parametrize("size_mib", [9000, None])
def test_a_live_stranger_is_never_waited_for(agent, fake_gpus, size_mib):
    agent.watch()
    fake_gpus.use(0, 9000, {os.getpid(): size_mib})
    assert agent.held() == []


@pytest.mark.parametrize("stranger", [os.getpid(), ELSEWHERE], ids=["here", "elsewhere"])
def test_a_stranger_from_before_may_grow_or_go(agent, fake_gpus, stranger):
    fake_gpus.use(0, 9000, {stranger: 9000})
    agent.watch()
    fake_gpus.use(0, 30000, {stranger: 30000})
    assert agent.held() == []
    for used_mib, listed in ((32048, {stranger: 30000}), (2048, {})):
        fake_gpus.use(0, used_mib, listed)
        assert agent.held() == ["GPU 0: 2.0 GiB still held by a process that the driver does not list"]


def test_an_unlisted_stranger_that_left_does_not_hide_a_dead_rank(agent, fake_gpus, spawn):
    fake_gpus.use(0, 9000)
    pid = dead_rank(agent.watch(), spawn)
    fake_gpus.use(0, 2048, {pid: 2048})
    assert agent.held() == [f"GPU 0: 2.0 GiB still held by pid {pid} (exited)"]


def test_a_pid_of_another_namespace_is_waited_for_unless_it_shows_life(agent, fake_gpus):
    agent.watch()
    fake_gpus.use(0, 4096, {ELSEWHERE: 2048, ELSEWHERE + 1: 2048})
    assert agent.held()[0].startswith(f"GPU 0: 4.0 GiB still held by pid {ELSEWHERE} (exited")
    fake_gpus.use(0, 8048, {ELSEWHERE: 2048, ELSEWHERE + 1: 3000, ELSEWHERE + 2: 3000})
    assert agent.held()[0].startswith(f"GPU 0: 2.0 GiB still held by pid {ELSEWHERE} (exited")
    fake_gpus.use(0, 6000, {ELSEWHERE + 1: 3000, ELSEWHERE + 2: 3000})
    assert agent.held() == []
    fake_gpus.use(0, 2048, {ELSEWHERE + 3: 2048})  # the next generation's rank, which died unnoted
    assert len(agent.held()) == 1


def test_a_gpu_that_cannot_be_read_is_not_taken_for_free(agent, fake_gpus):
    agent.watch()
    fake_gpus.set(0, error=999)
    assert (agent.held(), agent.fault()) == (["GPU 0: its memory cannot be read (Unknown Error)"], None)


def test_mig_instances_are_told_apart(agent, fake_gpus):
    fake_gpus.set(0, instances=2)
    neighbour, mine = fake_gpus.instance(0, 0), fake_gpus.instance(0, 1)
    agent.watch(CUDA_VISIBLE_DEVICES=fake_gpus.uuid(mine))
    fake_gpus.use(neighbour, 4096)
    fake_gpus.xid(0, 95, slot=0)
    assert (agent.held(), agent.fault()) == ([], None)
    fake_gpus.use(mine, 4096)
    fake_gpus.xid(0, 79)
    assert agent("[held.gpu for held in gpus.held()]") == ["0 (MIG 1)"]
    assert agent.fault() == "GPU 0 (MIG 1) reported Xid 79 (fallen off the bus)"


@pytest.mark.parametrize("error", [15, 16])
def test_a_lost_gpu_is_a_fault_and_not_waited_for(agent, fake_gpus, error):
    agent.watch()
    fake_gpus.set(1, error=error)
    assert agent.held() == []
    assert agent.fault().startswith("GPU 1 is lost")
    assert agent.watch().fault().startswith("GPU 1 is lost")
    assert agent.watch(1).fault() is None


def test_only_hardware_xids_are_faults_and_they_stay(agent, fake_gpus):
    agent.watch()
    for xid in (13, 31, 43, 45, 68, 94):
        fake_gpus.xid(0, xid)
    assert agent.fault() is None
    for xid in (48, 62, 64, 74, 79, 95, 119, 120, 140):
        agent.watch()
        fake_gpus.xid(1, xid)
        assert agent.fault().startswith(f"GPU 1 reported Xid {xid} (")
        assert agent.fault() is not None


def test_new_uncorrectable_errors_and_failed_remapping_are_faults(agent, fake_gpus):
    fake_gpus.set(0, uncorrectable=3)
    assert agent.watch().fault() is None
    fake_gpus.set(0, uncorrectable=5)
    assert agent.fault() == "GPU 0 has uncorrectable memory errors (2 since the job started)"
    agent.watch()
    fake_gpus.set(1, remap_failed=1)
    assert agent.fault() == "GPU 1 has uncorrectable memory errors in rows that it could not remap"
    assert agent.watch().fault() is None, "the flag of an earlier job bars no node"


def test_a_gpu_is_not_free_while_its_driver_asks_for_a_drain(agent, fake_gpus):
    agent.watch()
    fake_gpus.set(1, recovery_action=3, remap_failed=1)
    assert (agent.fault(), agent.held()) == (None, ["GPU 1: it needs a reset, as its driver still asks for a drain"])
    fake_gpus.set(1, recovery_action=0)
    assert (agent.fault(), agent.held()) == (None, [])


@pytest.mark.parametrize("binding", ["raise ModuleNotFoundError('pynvml')", "class NVMLError(Exception): pass"])
def test_a_missing_or_old_binding_costs_the_watch_and_not_the_job(job, fake_gpus, binding):
    job.script(binding, name="pynvml.py", prelude="")
    node = job.run(job.script(""), env=fake_gpus.env | {"PYTHONPATH": str(job.home)})
    assert len(job.notes()) == 1 and "runs without a watch on this node's GPUs" in node.output


@pytest.mark.parametrize("xid", [46, 109, 110, 136, 143, 144, 150, 156, 158])
def test_the_newer_hardware_xids_are_faults_where_the_driver_gives_no_verdict(agent, fake_gpus, xid):
    agent.watch()
    fake_gpus.xid(1, xid)
    assert agent.fault().startswith(f"GPU 1 reported Xid {xid} (")


def test_the_drivers_verdict_outranks_the_list_of_xids(agent, fake_gpus):
    fake_gpus.set(0, recovery_action=0)
    agent.watch()
    fake_gpus.xid(0, 145)
    for harmless in (0, 3, 4):
        fake_gpus.set(0, recovery_action=harmless, uncorrectable=harmless)
        assert agent.fault() is None
    fake_gpus.set(0, recovery_action=1)
    assert agent.fault() == "GPU 0 reported Xid 145 (NVLink error) and needs a reset, its driver says"


def test_a_contained_error_keeps_the_node_and_a_later_one_that_is_not_does_not(agent, fake_gpus):
    agent.watch()
    fake_gpus.set(0, uncorrectable=1)
    fake_gpus.xid(0, 48)
    fake_gpus.xid(0, 94)
    assert (agent.fault(), agent.fault()) == (None, None)
    fake_gpus.set(0, uncorrectable=2)
    assert "uncorrectable memory errors (1 " in agent.fault()


def test_pages_that_the_os_keeps_on_a_numa_gpu_are_not_held(agent, fake_gpus, spawn):
    fake_gpus.set(0, numa_node=2)
    agent.watch()
    rank = spawn()
    fake_gpus.use(0, 9000, {rank.pid: 4096})
    agent(f"gpus.note_users([{rank.pid}])")
    assert agent.held() == [f"GPU 0: 4.0 GiB still held by pid {rank.pid} (still running)"]
    fake_gpus.use(0, 9000)
    assert agent.held() == []
