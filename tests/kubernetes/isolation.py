"""Namespaces, cgroups and private sysctls for a kubelet, which takes the machine for its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
# The kubelet sets these as it starts, and no namespace covers them.
SYSCTLS = [
    Path("/proc/sys", name)
    for name in (
        "vm/overcommit_memory",
        "vm/panic_on_oom",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/keys/root_maxkeys",
        "kernel/keys/root_maxbytes",
    )
]


def hierarchies():
    """For each of cgroup v1's: its mount options, where it is mounted, and this process's place in it."""
    for row in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = row.split(":", 2)
        if controllers:
            yield controllers, CGROUPS / controllers.removeprefix("name="), place.lstrip("/")


def run(command, name):
    """Whether the command succeeded, and left the machine's settings as they were."""
    if (CGROUPS / "cgroup.controllers").exists():
        sys.exit("this needs cgroup v1: under v2 it would have to change the cgroup that it was started in")
    before = {path: path.read_text() for path in SYSCTLS}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cgroups are removed then too
    with ExitStack() as cleanup:
        groups = [mount / place / name for _, mount, place in hierarchies()]
        for group in groups:
            group.mkdir()
            cleanup.callback(_remove, group)
            for setting in "cpuset.cpus", "cpuset.mems":  # a new cpuset is empty
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())

        def enter():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        namespaces = "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc", "--kill-child"
        init = "sh", "-c", '"$@"; exit $?', "init"  # reaps orphans, and takes every process with it when it ends
        process = subprocess.Popen(["unshare", *namespaces, *init, *command], preexec_fn=enter)
        cleanup.callback(process.kill)
        process.wait()
    changed = [str(path) for path in SYSCTLS if path.read_text() != before[path]]
    print(f"FAILED: changed {', '.join(changed)}" if changed else "the machine's sysctls are as they were")
    return process.returncode == 0 and not changed


def _remove(group):
    deadline = time.monotonic() + 30  # its processes may still be dying
    while group.exists():
        try:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def furnish(home):
    """Inside the namespaces: put private things wherever the kubelet and containerd write."""
    if os.getppid() != 1 or Path("/proc/1/cmdline").read_text().split("\0")[3:4] != ["init"]:
        sys.exit("not in the check's own namespaces")
    for path in SYSCTLS:
        private = home / path.name
        private.write_text(path.read_text())
        _mount("--bind", private, path)
    for name in "lib", "log":
        (home / name).mkdir()
        _mount("--bind", home / name, f"/var/{name}")
    _mount("-t", "tmpfs", "tmpfs", "/run")

    # Mounted anew, each hierarchy has the check's own cgroup as its root.
    subprocess.run(["umount", "--recursive", CGROUPS], check=True)
    _mount("-t", "sysfs", "sysfs", "/sys")
    _mount("-t", "tmpfs", "tmpfs", CGROUPS)
    for controllers, mount, _ in hierarchies():
        mount.mkdir()
        _mount("-t", "cgroup", "-o", f"none,{controllers}" if "=" in controllers else controllers, "cgroup", mount)
    socket.sethostname("node")


def _mount(*words):
    subprocess.run(["mount", *words], check=True)
