"""The cluster's one node: a machine that QEMU emulates, because a kubelet changes its kernel's settings.

It sees this machine's files and cannot change them, except for the check's own folder.
"""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile

from .programs import BUSYBOX, CNI, DEBIAN, PATH

CONTROL_PLANE, NODE = "10.88.0.1", "10.88.0.2"
TAP = "node"
IMAGE = "localhost/bare:1"
SOCKET = "/run/containerd/containerd.sock"
MODULES = "virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay", "bridge", "veth"
INIT = """#!/bin/busybox sh
set -e
export PATH=/bin
/bin/busybox --install -s /bin
modprobe -a {modules}
mkdir /host /changes /new
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t 9p -o trans=virtio,msize=512000 home /new{home}
for place in run var/lib; do mount -t tmpfs tmpfs /new/$place; done
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
hostname node
ip link add pods type bridge
ip link set pods address 02:00:00:00:00:01  # or it changes as pods come and go
ip link set eth0 master pods
ip addr add {node}/24 dev pods
for link in lo eth0 pods; do ip link set $link up; done
exec switch_root /new /bin/sh {home}/node.sh
"""
START = """
export PATH={path}
cd {home}
containerd --config=containerd.toml >containerd.log 2>&1 &
until ctr --namespace=k8s.io images import image.tar; do sleep 1; done
kubelet --config=kubelet.json --kubeconfig=kubeconfig --node-ip={node} >kubelet.log 2>&1 &
mkdir -p /var/log/kept pod-logs
while sleep 5; do # the kubelet removes a log with its pod
  for log in /var/log/pods/*/*/*.log; do
    pod=${{log#/var/log/pods/}}
    [ -e "/var/log/kept/${{pod%%/*}}" ] || ln "$log" "/var/log/kept/${{pod%%/*}}"
  done
  cp -u /var/log/kept/* pod-logs
done 2>/dev/null
"""
CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "rangeStart": "10.88.0.10"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [CONTROL_PLANE],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,  # the one image cannot be pulled again
}


def prepare(home):
    """Returns the command that boots it."""
    (home / "cni").mkdir()
    files = {
        "cni/pods.conf": json.dumps(NETWORK),
        "containerd.toml": CONTAINERD + f'cni = {{ bin_dir = "{CNI}", conf_dir = "{home}/cni" }}\n',
        "kubelet.json": json.dumps(KUBELET),
        "node.sh": START.format(path=PATH, home=home, node=NODE),
    }
    for name, text in files.items():
        (home / name).write_text(text)
    (home / "image.tar").write_bytes(_image())
    (home / "initrd").write_bytes(_initrd(home))
    (kernel,) = DEBIAN.glob("boot/vmlinuz-*")
    return [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"),
        *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "6G"),
        *("-serial", "stdio", "-kernel", kernel, "-initrd", "initrd"),
        *("-append", "console=ttyS0 quiet mitigations=off tsc=reliable"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", f"local,path={home},mount_tag=home,security_model=none"),
        *("-nic", f"tap,ifname={TAP},script=no,downscript=no,model=virtio-net-pci"),
    ]


def _initrd(home):
    root = home / "initrd.d"
    (listing,) = DEBIAN.glob("lib/modules/*/modules.dep")
    rows = [row.replace(":", "").split() for row in listing.read_text().splitlines()]
    wanted = [row for row in rows if row[0].rpartition("/")[2].removesuffix(".ko") in MODULES]
    for path in {BUSYBOX, listing, *(listing.parent / name for row in wanted for name in row)}:
        copy = root / path.relative_to(DEBIAN)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (root / "init").write_text(INIT.format(modules=" ".join(MODULES), home=home, node=NODE))
    (root / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    return subprocess.check_output([BUSYBOX, "cpio", "-o", "-H", "newc"], input=names.encode(), cwd=root)


def _image():
    """Busybox, which also serves as the pods' sandbox, and links to where the machine's /usr will be mounted."""
    files = {"busybox": BUSYBOX.read_bytes(), "etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "tmp/.keep": b""}
    layer = _tar(files, links={name: f"usr/{name}" for name in ("bin", "lib", "lib64")})
    config = {
        "os": "linux",
        "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
        "config": {"Entrypoint": ["/busybox", "sleep", "inf"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    return _tar({"layer.tar": layer, **described}, links={})


def _tar(files, links):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return packed.getvalue()
