"""What docs/kubernetes.md promises of the Indexed Job."""

import time
import traceback
from contextlib import contextmanager

from .cluster import until
from .job import COUNT, TRAIN, Job

PROMPTLY_S = 45  # within the manifest's shutdown timeout and grace period


def with_torch(start):
    """The rank that stays is warm, and the new pod's imports take longer than the script's timeout."""
    job = _training(start, TRAIN)
    until("parked standbys", lambda: job.parked() >= 2)
    with _survives(job, "a deleted pod", replaced=[1]) as pods:
        job.kubectl("delete", "pod", pods[1]["metadata"]["name"], "--wait=false")
    assert {note["generation"] for note in job.notes("resumed")} == {0, 1}, "it took more than one restart"
    _finishes(job)
    _has_undisturbed_weights(job)


def faults(start):
    job = _training(start)
    with _survives(job, "a killed rank", replaced=[]) as pods:
        _kill_rank_1(job, pods)
    with _survives(job, "a deleted pod", replaced=[1]) as pods:
        job.kubectl("delete", "pod", pods[1]["metadata"]["name"], "--wait=false")
    with _survives(job, "an evicted pod", replaced=[0]) as pods:
        job.evict(pods[0])
    with _survives(job, "a second eviction of one index", replaced=[0]) as pods:
        job.evict(pods[0])
    _finishes(job)


def etcd(start):
    job = _training(start)
    (old,) = job.pods("app=train-etcd")
    with _survives(job, "a killed rank just after etcd's eviction", replaced=[]) as pods:
        job.evict(old)
        until("etcd to go", lambda: old["metadata"]["uid"] not in _uids(job.pods("app=train-etcd")))
        _kill_rank_1(job, pods)
    _finishes(job)


def all_pods(start):
    job = _training(start)
    with _survives(job, "all pods deleted", replaced=[0, 1]) as pods:
        job.kubectl("delete", "pod", *(pod["metadata"]["name"] for pod in pods.values()), "--wait=false")
    with _survives(job, "ftctl stop", replaced=[0, 1]) as pods:
        job.execute(pods[0], "ftctl", "stop", "--rdzv-endpoint=train-etcd:2379", "--rdzv-id=train")
    with _survives(job, "the Job suspended and resumed", replaced=[0, 1]) as pods:
        job.kubectl("patch", "job", "train", '--patch={"spec": {"suspend": true}}')
        until("the pods to end", lambda: set(_uids(pods.values())).isdisjoint(_uids(job.pods())), PROMPTLY_S)
        job.kubectl("patch", "job", "train", '--patch={"spec": {"suspend": false}}')
    _finishes(job)


def failing_script(start):
    job = start("--no-python", "python", "-c", "raise RuntimeError('the loss is not a number')")
    _fails(job, 1, "the loss is not a number")


def wrong_usage(start):
    _fails(start("--node-timeout=soon", COUNT), 2, "--node-timeout")


def unfit_machines(start):
    job = start("--health-check=test -e /shared/mended", COUNT)
    exits = until("a pod to fail", job.exits)
    assert {it["exitCode"] for it in exits} == {75}, exits
    (job.home / "mended").touch()
    until("training in new pods", lambda: job.notes("saved"))
    assert job.status()["failed"] > 0
    print("  exit code 75: counted and retried")


def deleted_job(start):
    job = _training(start)
    job.kubectl("delete", "job", "train", "--wait=false")
    _ends(job)


def deleted_manifest(start):
    """etcd goes at the same moment."""
    job = _training(start)
    job.delete_all()
    _ends(job)


_SURVIVED = faults, with_torch, etcd, all_pods
_ENDED = failing_script, wrong_usage, unfit_machines, deleted_job, deleted_manifest
ALL = {check.__name__.replace("_", "-"): check for check in (*_SURVIVED, *_ENDED)}


def run(cluster, names):
    return all([_holds(cluster, name) for name in names])  # noqa: C419 (go on after a failure)


def _holds(cluster, name):
    jobs = []

    def start(*args):
        jobs.append(Job(cluster, name, *args))
        return jobs[-1]

    print(name, flush=True)
    try:
        ALL[name](start)
    except AssertionError:
        print(f"  FAILED: {traceback.format_exc()}{cluster.kubectl('get', 'pods,jobs', f'--namespace={name}')}")
        return False
    finally:
        for job in jobs:
            job.delete_all()
    return True


def _training(start, script=COUNT):
    job = start(script)
    until("the first save", lambda: job.notes("saved"))
    assert sorted(note["rank"] for note in job.notes("resumed")) == [0, 1], (
        "expected one rank for each CPU of the limit"
    )
    return job


def _uids(pods):
    return [pod["metadata"]["uid"] for pod in pods]


def _kill_rank_1(job, pods):
    pid = [note["pid"] for note in job.notes("resumed") if note["rank"] == 1][-1]
    job.execute(pods[1], "/busybox", "kill", "-9", str(pid))


@contextmanager
def _survives(job, fault, replaced):
    """Both ranks come back at the last save, and only the pods of the `replaced` indexes are new."""
    before = until("both pods", lambda: len(pods := job.running()) == 2 and pods)
    saved, began = job.notes("saved")[-1]["step"], time.time()
    yield before
    resumed = until(f"both ranks after {fault}", lambda: len(notes := job.notes("resumed", began)) >= 2 and notes)
    back = resumed[-1]["at"]
    assert len(resumed) == 2 and resumed[0]["step"] == resumed[1]["step"] >= saved, (saved, resumed)
    until("a further save", lambda: job.notes("saved", back))
    after = until("both pods", lambda: len(pods := job.running()) == 2 and pods)
    assert [index for index in (0, 1) if _uids([before[index]]) != _uids([after[index]])] == replaced
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in after.values()] == [0, 0]
    print(f"  {fault}: resumed at step {resumed[0]['step']} after {back - began:.1f} s", flush=True)


def _finishes(job):
    (job.home / "finish").touch()
    assert (verdict := until("the Job's end", job.verdict)).startswith("Complete"), verdict
    assert not job.status().get("failed"), "a fault counted against the backoff limit"


def _has_undisturbed_weights(job):
    import torch
    from chaos import train

    result, expected = torch.load(job.home / "result.pt"), train.fresh_state()
    while expected["step"] < result["step"]:
        train.advance(expected)
    torch.testing.assert_close(result, expected, rtol=1e-9, atol=0)
    print(f"  complete at step {result['step']}, with the weights of an undisturbed run")


def _fails(job, code, cause):
    began, seen = time.monotonic(), set()
    verdict = until("the Job's end", lambda: seen.update(_uids(job.pods())) or job.verdict())
    assert verdict == "Failed: PodFailurePolicy", verdict
    assert len(seen) == 2, "a pod was retried"
    messages = [it.get("message", "") for it in job.exits() if it["exitCode"] == code]
    assert messages and all(cause in message for message in messages), job.exits()
    print(f"  failed after {time.monotonic() - began:.1f} s with exit code {code} and {messages[0]!r}")


def _ends(job):
    began = time.monotonic()
    until("the pods to end", lambda: not job.pods(), PROMPTLY_S)
    print(f"  the pods were gone after {time.monotonic() - began:.1f} s")
