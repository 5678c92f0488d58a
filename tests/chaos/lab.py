"""Hosts on a bridge, with small disks. The caller must be in private network and mount namespaces."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.etcd import Etcd
from support.jobs import until

BRIDGE_ADDRESS = "10.77.0.254"


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


class Host:
    """It sees `home/disk` at `home/checkpoints` through a mount of its own, which caches as a network one does."""

    def __init__(self, number, home, cleanup):
        def start(*command):
            process = subprocess.Popen(["setpriv", "--pdeathsig=KILL", *map(str, command)])
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return process

        self.name = f"host{number}"
        holder = start("unshare", "--net", "--uts", "--mount", "sleep", "infinity")
        until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self.enter = "nsenter", "--net", "--uts", "--mount", f"--target={holder.pid}", "env", f"--chdir={home}"
        run("ip", "link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
        run("ip", "link", "set", self.name, "master", "bridge0", "up")
        set_up = f"ip link set lo up; ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up"
        run(*self.enter, "sh", "-ec", f"{set_up}; echo {self.name} > /proc/sys/kernel/hostname")
        self._mount = start(*self.enter, "bindfs", "-f", "disk", "checkpoints")
        until(lambda: f"{home}/checkpoints" in Path(f"/proc/{holder.pid}/mounts").read_text(), "bindfs")

    @contextmanager
    def dropping(self, **matches):
        """By nftables hook, as in input="iif eth0"."""
        chains = [f"chain {at} {{ type filter hook {at} priority 0; {match} drop; }};" for at, match in matches.items()]
        run(*self.enter, "nft", "-f", "-", input=f"table inet fault {{ {' '.join(chains)} }}\n".encode())
        try:
            yield
        finally:
            run(*self.enter, "nft", "delete", "table", "inet", "fault")

    @contextmanager
    def mount_stalled(self):
        self._mount.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._mount.send_signal(signal.SIGCONT)


@contextmanager
def lab(home, count=4):
    """Yields the hosts and a three-member etcd."""
    for kind in ("net", "mnt"):
        assert os.readlink(f"/proc/self/ns/{kind}") != os.readlink(f"/proc/{os.getppid()}/ns/{kind}"), "not private"
    numbers = range(1, count + 1)
    with ExitStack() as cleanup:
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "bridge0", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        run("ip", "addr", "add", f"{BRIDGE_ADDRESS}/24", "dev", "bridge0")
        # No name server is in reach, and torch would wait for one at every connection.
        (home / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"10.77.0.{n} host{n}\n" for n in numbers))
        (home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for name in ("hosts", "nsswitch.conf"):
            run("mount", "--bind", home / name, f"/etc/{name}")
        for folder in (Path("/dev/shm"), home / "disk", home / "logs"):
            folder.mkdir(exist_ok=True)
            run("mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder)
            cleanup.callback(run, "umount", "--lazy", folder)
        (home / "checkpoints").mkdir()
        (home / "disk/run").mkdir()
        hosts = [Host(number, home, cleanup) for number in numbers]
        yield hosts, cleanup.enter_context(Etcd(home / "etcd", size=3, host=BRIDGE_ADDRESS))
