"""The cluster's programs. Debian's are unpacked and not installed, so no service starts."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
TOOLS = REPO / ".tools/kubernetes"
CONDA, DEBIAN = TOOLS / "conda", TOOLS / "debian"
BUSYBOX, CNI = DEBIAN / "bin/busybox", DEBIAN / "usr/lib/cni"
PATH = f"{CONDA}/bin:{DEBIAN}/usr/bin:{DEBIAN}/usr/sbin:/usr/bin:/usr/sbin"
NEEDED = {"etcd": "etcd-server", "ip": "iproute2", "openssl": "openssl", "qemu-system-x86_64": "qemu-system-x86"}


def install():
    if missing := [package for program, package in NEEDED.items() if not shutil.which(program, path=PATH)]:
        sys.exit(f"first run: apt-get install --no-install-recommends {' '.join(missing)}")
    if (TOOLS / "complete").exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("this needs micromamba on PATH, to get Kubernetes from conda-forge")
    print(f"unpacking Kubernetes into {TOOLS} ...", flush=True)
    shutil.rmtree(TOOLS, ignore_errors=True)
    TOOLS.mkdir(parents=True)
    create = "micromamba", "create", "--yes", "--quiet", f"--prefix={CONDA}", "--override-channels", "-c", "conda-forge"
    parts = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
    subprocess.run([*create, *parts, "coredns"], check=True)
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    kernel = re.search(r"linux-image-\d\S+", depends)[0]
    with tempfile.TemporaryDirectory() as folder:
        packages = "containerd", "runc", "containernetworking-plugins", "busybox-static", kernel
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, DEBIAN], check=True)
    subprocess.run([BUSYBOX, "depmod", "-b", DEBIAN, kernel.removeprefix("linux-image-")], check=True)
    (TOOLS / "complete").touch()
