"""One node with a real control plane, kubelet, containerd and DNS. Its processes end with the pid namespace."""

import hashlib
import io
import json
import os
import secrets
import ssl
import subprocess
import tarfile
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from .programs import BUSYBOX, CNI, PATH

NODE, PODS = "10.88.0.1", "10.88.0.0/24"
SERVER = f"https://{NODE}:6443"
IMAGE = "localhost/bare:1"
SOCKET = "/run/containerd/containerd.sock"
CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{CNI}", conf_dir = "/run/cni.d" }}
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": PODS, "gateway": NODE},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [NODE],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "oomScoreAdj": 0,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "volumePluginDir": "/run/volume-plugins",
    # The disk is shared, and the one image cannot be pulled again.
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
}


def until(what, condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {limit_s} s for {what}"
        time.sleep(0.25)
    return result


class Cluster:
    def __init__(self, home):
        self.home, self._token = home, secrets.token_hex()
        self._env = {"PATH": PATH, "HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}
        began = time.monotonic()
        for words in "link set lo up", "link add pods type bridge", f"addr add {NODE}/24 dev pods", "link set pods up":
            self._run("ip", *words.split())
        # Else the bridge's address changes as pods come and go, and the others cannot reach the node for a while.
        self._run("ip", "link", "set", "pods", "address", "02:00:00:00:00:01")
        self._start_control_plane()
        self._start_node()
        until("a ready node", lambda: [it for it in self.get("/api/v1/nodes")["items"] if not it["spec"].get("taints")])
        threading.Thread(target=_keep_pod_logs, daemon=True).start()
        print(f"Kubernetes {self.get('/version')['gitVersion']} is up after {time.monotonic() - began:.0f} s")

    def kubectl(self, *words, stdin=None):
        return self._run("kubectl", *words, stdin=stdin)

    def get(self, path):
        """Polling with kubectl would take a core."""
        request = urllib.request.Request(SERVER + path, headers={"Authorization": f"Bearer {self._token}"})
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.home / "apiserver.crt"))
        with urllib.request.build_opener(tls, urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
            return json.load(answer)

    def _start_control_plane(self):
        certificate = str(self.home / "apiserver.crt")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "it", "cluster": {"server": SERVER, "certificate-authority": certificate}}],
            "users": [{"name": "it", "user": {"token": self._token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (self.home / "kubeconfig").write_text(json.dumps(config))
        (self.home / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._run("openssl", "genrsa", "-out", "accounts.key", "2048")
        self._start("etcd", "--data-dir=/run/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={NODE}",
            f"--cert-dir={self.home}",
            "--token-auth-file=tokens",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=check",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--kubelet-preferred-address-types=InternalIP",
        )
        until("the API server", self._answers)
        alone = "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"
        self._start("kube-controller-manager", *alone, "--flex-volume-plugin-dir=/run/volume-plugins")
        self._start("kube-scheduler", *alone)
        (self.home / "Corefile").write_text("cluster.local {\n kubernetes {\n kubeconfig kubeconfig it\n }\n}\n")
        self._start("coredns")

    def _answers(self):
        with suppress(OSError):
            return self.get("/api/v1/namespaces/default/services/kubernetes")
        return None

    def _start_node(self):
        Path("/run/cni.d").mkdir()
        Path("/run/cni.d/pods.conf").write_text(json.dumps(NETWORK))
        (self.home / "containerd.toml").write_text(CONTAINERD)
        self._start("containerd", "--config=containerd.toml")
        until("containerd", Path(SOCKET).exists)
        (self.home / "image.tar").write_bytes(_image())
        self._run("ctr", "--namespace=k8s.io", "images", "import", "image.tar")
        (self.home / "kubelet.json").write_text(json.dumps(KUBELET))
        self._start("kubelet", "--config=kubelet.json", "--kubeconfig=kubeconfig", f"--node-ip={NODE}")

    def _run(self, *command, stdin=None):
        options = {"cwd": self.home, "env": self._env, "capture_output": True, "text": True, "timeout": 180}
        done = subprocess.run(command, input=stdin, **options)
        assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"
        return done.stdout

    def _start(self, *command):
        with open(self.home / f"{command[0]}.log", "w") as log:
            subprocess.Popen(command, cwd=self.home, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _keep_pod_logs():
    """The kubelet removes a log with its pod."""
    (kept := Path("/var/log/kept")).mkdir()
    while True:
        with suppress(OSError):
            for log in Path("/var/log/pods").glob("*/*/*.log"):
                name = log.parents[1].name.rpartition("_")[0]
                if not (kept / name).exists():
                    os.link(log, kept / name)
        time.sleep(0.5)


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
