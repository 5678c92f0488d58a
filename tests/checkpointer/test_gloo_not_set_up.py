"""Two hosts whose names resolve to 127.0.1.1, as on Debian, and whose training needs no gloo."""

import subprocess

from support.slurm import Namespace, need_namespaces

SCRIPT = """
    import torch, torch.distributed as dist
    from ftrun.worker import Checkpointer
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # stands for NCCL, which finds its network by itself
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
    checkpointer = Checkpointer({"weights": torch.ones(4)})
    checkpointer.restore(); checkpointer.step(); checkpointer.save()
    assert "GLOO_SOCKET_IFNAME" not in os.environ
"""


def test_the_checkpointer_finds_a_network_for_its_own_group(job, request):
    need_namespaces()
    hosts = [Namespace(), Namespace()]
    for host in hosts:
        request.addfinalizer(host.close)
    hosts[0].ip(f"link add eth0 type veth peer name eth0 netns {hosts[1].pid}")
    name = subprocess.check_output("hostname", text=True)
    (job.home / "hosts").write_text(f"127.0.0.1 localhost\n10.78.0.1 first\n10.78.0.2 second\n127.0.1.1 {name}")
    with_hosts = "unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "-"
    for number, host in enumerate(hosts):
        host.ip(f"address add 10.78.0.{number + 1}/24 dev eth0")
        host.ip("link set eth0 up")
        options = "--nnodes=2", f"--node-rank={number}", "--master-addr=10.78.0.1", "--max-restarts=0"
        job.start(*options, "--checkpoint-dir=out", job.script(SCRIPT), wrapper=(*host.enter, *with_hosts))
    assert [node.exit_code() for node in job.nodes] == [0, 0]
    assert (job.home / "out/step-1/.metadata").exists()
