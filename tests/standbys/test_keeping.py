"""Standbys are parked, woken, refilled and ended, and doing without one is never a failure."""

import os
import signal
from pathlib import Path

import pytest
from support.jobs import alive, until
from support.slurm import need_namespaces

from ftrun.node.processes.tree import status_of


def test_every_rank_has_one_and_they_are_refilled_after_each_restart(job, parking):
    node = parking.start("import lib", "--nproc-per-node=2")
    for generation in range(2):
        pids = parking.parked(2, generation)
        assert len(job.notes()) == 2 * (generation + 1), "a standby has run the script"
        parking.restart(generation)
        ranks = [parking.ready(generation + 1, rank) for rank in range(2)]
        assert {each["pid"] for each in ranks} == set(pids)
        assert [each["warm"] for each in ranks] == [["lib"], ["lib"]]
    parking.parked(2, 2)
    job.touch("finish")
    assert node.exit_code() == 0
    assert node.processes() == []
    assert "cold" not in node.output


def test_no_standby_turns_them_off(job, parking):
    script = parking.script()
    without = job.start("--no-standby", script)
    parking.ready(0)
    job.start(script)
    (standby,) = parking.parked()  # of the job that began later
    assert standby not in without.processes()
    assert len(without.processes()) == 3, "the guard, the agent and the rank"


def test_a_script_that_shows_no_steps_gets_them_once_its_imports_are_over(job, parking):
    job.start(job.script("import lib\nwait_for('finish')"))
    assert alive(*parking.parked())


@pytest.mark.parametrize("victims", ["agent", "guard", "both"])
def test_none_outlives_a_killed_ftrun(parking, victims):
    node = parking.start()
    (standby,) = parking.parked()
    pids = {"agent": [node.agent_pid], "guard": [node.process.pid], "both": [node.agent_pid, node.process.pid]}[victims]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    until(lambda: not alive(standby) and not node.processes(), "every process to end")


def test_one_that_is_killed_is_replaced(job, parking):
    parking.start()
    os.kill(*parking.parked(), signal.SIGKILL)
    replacement = parking.parked(2)[1]
    assert job.generations() == 1
    assert parking.restart()["pid"] == replacement


def test_one_that_is_dead_or_frozen_at_the_restart_means_a_cold_start(job, parking):
    node = parking.start("import lib", "--nproc-per-node=2", "--max-restarts=1")
    dead, frozen = parking.parked(2)
    os.kill(frozen, signal.SIGSTOP)
    os.kill(dead, signal.SIGKILL)
    parking.restart()
    assert not {parking.ready(1, rank)["pid"] for rank in range(2)} & {dead, frozen}
    node.says("a rank starts cold: its standby was not ready")
    job.touch("finish")
    assert node.exit_code() == 0
    assert not alive(frozen)


def test_one_that_is_still_importing_is_not_waited_for(job, parking):
    parking.install("lib", "if os.path.exists('hold'): os.rename('hold', 'held'); time.sleep(600)")
    node = parking.start("import lib\nif GENERATION == 0: touch('hold')")
    job.until((job.home / "held").exists)
    assert parking.restart()["warm"] == []
    node.says("a rank starts cold: its standby was not ready")


@pytest.mark.parametrize(("end", "words"), [("os.abort()", "a standby is lost"), ("1 / 0", "ZeroDivisionError")])
def test_one_that_fails_while_importing_harms_nobody(job, parking, end, words):
    parking.install("lib", f"if os.path.exists('fail'): os.remove('fail'); {end}")
    node = parking.start("import lib\nif GENERATION == 0: touch('fail')")
    node.says(words)
    assert job.generations() == 1
    assert parking.restart()["warm"] == []
    parking.parked(generation=1)


def test_a_schedulers_warnings_neither_kill_one_nor_reach_the_rank_that_it_becomes(parking):
    parking.start("import lib\nseen = [*signal.sigpending(), *signal.pthread_sigmask(signal.SIG_BLOCK, [])]")
    (standby,) = parking.parked()
    for name in ("USR1", "USR2", "HUP", "INT", "ALRM", "XCPU", "URG", "CONT"):
        os.kill(standby, signal.Signals[f"SIG{name}"])
    rank = parking.restart()
    assert (rank["pid"], rank["warm"], rank["seen"]) == (standby, ["lib"], [])


def test_as_an_ordinary_user_the_kernel_kills_it_first_and_the_rank_inherits_no_handicap(job, parking):
    # It keeps the right to reach this interpreter and folder, and loses the right to raise a priority.
    rights = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    wrapper = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *rights) if os.geteuid() == 0 else ()
    job.home.chmod(0o777)
    body = """
        import lib
        seen = [os.geteuid(), os.nice(0), os.sched_getscheduler(0), open("/proc/self/oom_score_adj").read()]
    """
    parking.start(body, wrapper=wrapper)
    (standby,) = parking.parked()
    assert Path(f"/proc/{standby}/oom_score_adj").read_text() == "1000\n"
    rank = parking.restart()
    assert (rank["pid"], rank["seen"]) == (standby, parking.ready(0)["seen"])
    assert rank["seen"][0] != 0


def test_they_yield_to_short_memory_and_come_back_when_there_is_room(job, parking):
    need_namespaces()

    def leave(megabytes):
        with open(job.home / "meminfo", "r+") as table:
            table.write(f"MemAvailable: {megabytes * 1024:12} kB\n")

    job.touch("meminfo")
    leave(130)
    mount = 'mount --bind meminfo /proc/meminfo && exec "$@"'
    node = parking.start(wrapper=("unshare", "--mount", "sh", "-c", mount, "sh"))
    node.says("memory is too short for standbys")
    assert not job.journal("standby", state="parked")
    leave(4000)
    (standby,) = parking.parked()
    leave(100)
    node.says("memory has run short")
    until(lambda: not alive(standby))
    assert parking.restart()["warm"] == []


def test_a_warm_rank_is_bound_to_the_cpus_near_its_gpu(job, parking, fake_gpus):
    need_namespaces()
    cpu = max(os.sched_getaffinity(0))
    fake_gpus.set(0, pci_bus=0x1A)
    for path, text in {"pci/0000:1a:00.0/numa_node": 0, "nodes/node0/cpulist": cpu}.items():
        (job.home / path).parent.mkdir(parents=True)
        (job.home / path).write_text(f"{text}\n")
    mounts = 'mount --bind pci /sys/bus/pci/devices && mount --bind nodes /sys/devices/system/node && exec "$@"'
    parking.install("lib", "CPUS = sorted(os.sched_getaffinity(0))")
    parking.start(
        "import lib\nseen = [lib.CPUS, sorted(os.sched_getaffinity(0))]",
        "--numa-binding=node",
        wrapper=("unshare", "--mount", "sh", "-c", mounts, "sh"),
        env={**fake_gpus.env, "CUDA_VISIBLE_DEVICES": "0"},
    )
    parking.parked()
    rank = parking.restart()
    assert (rank["warm"], rank["seen"]) == (["lib"], [[cpu], [cpu]])


def test_a_newcomer_warms_its_own_while_the_job_waits_for_nodes(job, parking, etcd):
    command = *job.on(etcd, 3), parking.script()
    for _ in range(3):
        job.start(*command)
    leaving = [job.node(note["node"]) for note in job.started(0, 3)[1:]]
    parking.parked(3)
    for node in leaving:
        node.process.kill()
    assert [node.exit_code() for node in leaving] == [-9, -9]
    job.until(lambda: len(job.journal("ended", generation=0)) == 3)
    job.start(*command)
    assert len(parking.parked(4)) == 4 and job.generations() == 1


@pytest.mark.parametrize("reads", [False, True], ids=["plain", "reads its rank"])
def test_a_spare_has_one_too(job, parking, etcd, reads):
    parking.install("lib", "PLACE = os.environ['RANK']" if reads else "PLACE = None")
    script = parking.script("import lib\nseen = lib.PLACE")
    for _ in range(2):
        job.start(*job.on(etcd, 2), script)
    leaving = job.node(job.started(0, 2)[1]["node"])
    spare = job.start(*job.on(etcd, 2), script)
    parking.parked(3)
    leaving.kill()
    rank = parking.ready(1, rank=1)
    assert (rank["node"], rank["warm"], rank["seen"]) == (
        (spare.name, [], "1") if reads else (spare.name, ["lib"], None)
    )
    assert ("importing lib read RANK, which has changed" in spare.output) == reads


def test_an_import_that_read_the_worlds_size_is_not_reused_in_a_smaller_world(job, parking, etcd):
    parking.install("lib", "SIZE = os.getenv('WORLD_SIZE')")
    script = parking.script("import lib\nseen = lib.SIZE")
    for _ in range(2):
        job.start(*job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=60", script)
    stays, leaves = (job.node(each["node"]) for each in job.started(0, 2))
    parking.parked(2)
    leaves.process.terminate()
    rank = parking.ready(1)
    assert (rank["warm"], rank["seen"]) == ([], "1")
    stays.says("importing lib read WORLD_SIZE, which has changed")


def test_a_rank_that_raised_still_gets_its_exit_handlers_run_and_its_files_flushed(job):
    script = job.script("""
        import atexit
        atexit.register(lambda: (time.sleep(0.05), touch("handled")))
        log = open("log", "w")
        log.write("last words")
        raise ValueError
    """)
    job.run("--max-restarts=0", script, code=1)
    assert (job.home / "handled").exists()
    assert (job.home / "log").read_text() == "last words"


def test_one_that_gets_ready_during_the_recovery_is_used(job, parking):
    parking.install(
        "lib",
        """
        if os.path.exists('hold'):
            os.rename('hold', 'held')
            while not os.path.exists('torn-down'): time.sleep(0.02)
    """,
    )
    check = "[ ! -e held ] || { touch torn-down; until [ -e go ]; do sleep 0.05; done; }"
    node = parking.start("import lib\nif GENERATION == 0: touch('hold')", f"--health-check={check}")
    job.until((job.home / "held").exists)
    (standby,) = (pid for pid in node.processes() if b"standby" in Path(f"/proc/{pid}/cmdline").read_bytes()[:20])
    job.touch("crash-0")
    job.until((job.home / "torn-down").exists)
    # Its second thread ends with the imports, and its next sleep is the wait to be woken.
    job.until(lambda: {"Threads": "1", "State": "S (sleeping)"}.items() <= status_of(standby).items())
    job.touch("go")
    assert parking.ready(1)["pid"] == standby
