"""The cluster's programs. Debian's are unpacked and not installed, so no service starts."""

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


def install():
    for program in "micromamba", "apt-get", "etcd", "ip", "openssl":
        if not shutil.which(program) and not shutil.which(program, path=PATH):
            sys.exit(f"this needs {program}; scripts/setup-tools installs etcd, ip and openssl")
    if (TOOLS / "complete").exists():
        return
    print(f"unpacking Kubernetes into {TOOLS} ...", flush=True)
    shutil.rmtree(TOOLS, ignore_errors=True)
    TOOLS.mkdir(parents=True)
    create = "micromamba", "create", "--yes", "--quiet", f"--prefix={CONDA}", "--override-channels", "-c", "conda-forge"
    parts = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
    subprocess.run([*create, *parts, "coredns"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        packages = "containerd", "runc", "containernetworking-plugins", "busybox-static"
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, DEBIAN], check=True)
    (TOOLS / "complete").touch()
