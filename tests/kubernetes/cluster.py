"""A real control plane and DNS, and one node. Its processes end with the pid namespace."""

import json
import secrets
import ssl
import subprocess
import time
import urllib.request
from contextlib import suppress

from . import node
from .node import CONTROL_PLANE, TAP
from .programs import PATH

SERVER = f"https://{CONTROL_PLANE}:6443"


def until(what, condition, limit_s=600):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {limit_s} s for {what}"
        time.sleep(0.5)
    return result


class Cluster:
    def __init__(self, home):
        self.home, self._token = home, secrets.token_hex()
        self._env = {"PATH": PATH, "HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}
        began = time.monotonic()
        for words in "link set lo up", f"tuntap add {TAP} mode tap", f"addr add {CONTROL_PLANE}/24 dev {TAP}":
            self._run("ip", *words.split())
        self._run("ip", "link", "set", TAP, "up")
        self._start_control_plane()
        self._start(*node.prepare(home))
        until("a ready node", lambda: [it for it in self.get("/api/v1/nodes")["items"] if not it["spec"].get("taints")])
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
        self._start("etcd", "--data-dir=etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={CONTROL_PLANE}",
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
        self._start("kube-controller-manager", *alone, f"--flex-volume-plugin-dir={self.home}/volume-plugins")
        self._start("kube-scheduler", *alone)
        (self.home / "Corefile").write_text("cluster.local {\n kubernetes {\n kubeconfig kubeconfig it\n }\n}\n")
        self._start("coredns")

    def _answers(self):
        with suppress(OSError):
            return self.get("/api/v1/namespaces/default/services/kubernetes")
        return None

    def _run(self, *command, stdin=None):
        options = {"cwd": self.home, "env": self._env, "capture_output": True, "text": True, "timeout": 180}
        done = subprocess.run(command, input=stdin, **options)
        assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"
        return done.stdout

    def _start(self, *command):
        with open(self.home / f"{command[0]}.log", "w") as log:
            subprocess.Popen(command, cwd=self.home, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
