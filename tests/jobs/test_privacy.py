"""What other users of the machine can reach."""

import os
import stat

import psutil
import pytest
from support.jobs import STEADY


def test_on_one_node_ftrun_listens_on_loopback_only(job):
    script = job.script(f"    import torch.distributed as d; d.init_process_group('gloo'); note('met')\n{STEADY}")
    node = job.start("--nproc-per-node=2", "--checkpoint-dir=saves", script)
    job.until(lambda: len(job.notes("met")) == 2)
    sockets = [each for pid in node.processes() for each in psutil.Process(pid).net_connections("inet")]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")
def test_another_user_is_given_no_snapshot_memory(job):
    script = job.script("""
        import contextlib, socket
        for uid in (65534, 0):
            link, fds = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), []
            os.seteuid(uid)
            link.connect("\\0" + os.environ["_FTRUN_SNAPSHOTS"])
            os.seteuid(0)
            with contextlib.suppress(ConnectionError):
                link.send(b'{"generation": 0, "rank": 0}')
                fds = socket.recv_fds(link, 4096, 8)[1]
            note("asked", uid=uid, given=bool(fds))
    """)
    job.run("--checkpoint-dir=saves", script)
    assert [(each["uid"], each["given"]) for each in job.notes("asked")] == [(65534, False), (0, True)]


def test_its_files_are_closed_to_others_even_in_a_shared_folder_and_with_no_umask(job):
    shared = job.home / "tmp"
    shared.mkdir()
    shared.chmod(0o1777)
    env = {"XDG_STATE_HOME": "/proc/no-home", "TMPDIR": str(shared)}
    job.run("--tee=3", job.script("print('private')"), env=env, umask=0)
    job.run("--tee=3", f"--log-dir={shared}", job.script("print('private')"), umask=0)
    made = list(shared.iterdir())
    assert [stat.S_IMODE(each.stat().st_mode) for each in made] == [0o700, 0o700]
    assert all("private" in (each / "attempt_0/0/stdout.log").read_text() for each in made)
