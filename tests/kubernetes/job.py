"""The shipped manifest, applied in a namespace of its own."""

import json
import sys

import yaml

from .cluster import until
from .node import IMAGE
from .programs import PATH, REPO

MANIFEST = REPO / "examples/kubernetes/indexed-job.yaml"
TRAIN, COUNT = str(REPO / "tests/chaos/train.py"), str(REPO / "tests/kubernetes/count.py")
BORROWED = sorted({"/usr", sys.base_prefix, sys.prefix, str(REPO)})  # in place of an image that holds them


class Job:
    def __init__(self, cluster, name, *args):
        """`args` follow the manifest's options for ftrun."""
        self._cluster, self._name = cluster, name
        self.home = cluster.home / "volumes" / name
        (self.home / "checkpoints/run").mkdir(parents=True)
        self.kubectl("create", "namespace", name)
        accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
        until("the namespace's account", lambda: cluster.get(accounts)["items"])
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(_volume(name, self.home)))
        self._manifest = yaml.safe_dump_all(_adapted(list(args)))
        self.kubectl("apply", "--filename=-", stdin=self._manifest)

    def kubectl(self, *words, stdin=None):
        return self._cluster.kubectl(f"--namespace={self._name}", *words, stdin=stdin)

    def delete_all(self):
        self.kubectl("delete", "--filename=-", "--wait=false", "--ignore-not-found", stdin=self._manifest)

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self._name}/pods/{name}/eviction"
        self.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    def execute(self, pod, *command):
        return self.kubectl("exec", pod["metadata"]["name"], "--", *command)

    def pods(self, selector="batch.kubernetes.io/job-name=train"):
        return self._cluster.get(f"/api/v1/namespaces/{self._name}/pods?labelSelector={selector}")["items"]

    def running(self):
        """By index."""
        return {int(it["spec"]["hostname"][-1]): it for it in self.pods() if it["status"]["phase"] == "Running"}

    def exits(self):
        """How the containers ended, of the pods that are still there."""
        states = [it["state"] for pod in self.pods() for it in pod["status"].get("containerStatuses", [])]
        return [state["terminated"] for state in states if "terminated" in state]

    def status(self):
        return self._cluster.get(f"/apis/batch/v1/namespaces/{self._name}/jobs/train")["status"]

    def verdict(self):
        """Such as `Failed: PodFailurePolicy`, once there is one."""
        ends = [it for it in self.status().get("conditions", []) if it["type"] in ("Complete", "Failed")]
        return ends and f"{ends[0]['type']}: {ends[0]['reason']}"

    def parked(self):
        """How many pods have had a standby ready."""
        return sum('"parked"' in path.read_text() for path in self.home.glob("train/logs/*/journal.jsonl"))

    def notes(self, event, since=0):
        path = self.home / "notes.log"
        notes = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [note for note in notes if note["event"] == event and note["at"] > since]


def _adapted(args):
    documents = list(yaml.safe_load_all(MANIFEST.read_text()))
    pods = {it["kind"]: it["spec"]["template"]["spec"] for it in documents if "template" in it["spec"]}
    for pod in pods.values():
        (container,) = pod["containers"]
        env = {"PATH": f"{sys.prefix}/bin:{PATH}", "PYTHONPATH": str(REPO)}
        container |= {"image": IMAGE, "env": [{"name": name, "value": value} for name, value in env.items()]}
        for number, path in enumerate(BORROWED):
            pod["volumes"].append({"name": f"host-{number}", "hostPath": {"path": path}})
            container["volumeMounts"].append({"name": f"host-{number}", "mountPath": path, "readOnly": True})
    (container,) = pods["Job"]["containers"]
    container |= {
        "workingDir": "/shared",
        # The test's scripts save there. With no GPU, `auto` would import torch to come to the same count as `cpu`.
        "args": ["--checkpoint-dir=checkpoints/run", "--nproc-per-node=cpu", *args],
        "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": "1"}},  # so one rank
    }
    return documents


def _volume(name, folder):
    terms = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    volume = {**terms, "capacity": size, "hostPath": {"path": str(folder)}}
    claim = {**terms, "resources": {"requests": size}, "volumeName": name}
    return [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim},
    ]
