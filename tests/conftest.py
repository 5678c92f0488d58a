import os

import pytest

os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # the suite may itself run in a pod

pytest_plugins = [
    "support.etcd",
    "support.fake_gpus",
    "support.jobs",
    "support.scheduling",
    "support.slurm",
    "support.mounts",
    "support.standbys",
]

# What `scripts/test --quick` leaves out, besides single tests that are marked `slow` where they stand.
SERVER_FIXTURES = {"etcd", "etcd_cluster", "shared_etcd", "locked", "slurm_cluster"}
SERVER_STORES = ("etcd", "tcp")  # values of the store contract's `kind`
SLOW_PATHS = (
    # They start torch in other processes, which takes seconds each time.
    "autosave",
    "chaos",
    "checkpointer",
    "frameworks",
    "jobs/test_hangs.py",
    "jobs/test_incidents.py",
    "launcher/test_library.py",
    "launcher/test_runs_against_torchrun.py",
    # They wait: for many jobs, for standbys to park, for leases or for a slow mount.
    "saves/test_random_crashes.py",
    "saves/test_slow_mount.py",
    "ctl",
    "standbys",
    "rendezvous/test_etcd_faults.py",
    "rendezvous/test_etcd_locks.py",
    "rendezvous/test_tcp_faults.py",
)
# A real job takes about a second, and there are hundreds. These files show that one starts, restarts and ends.
QUICK_JOBS = {"test_failures.py", "test_teardown.py"}
# In these files the keeper imports all of torch, as it does for users. See support/light_keeper.py.
WHOLE_KEEPER = {"test_rank_store.py", "test_runs_against_torchrun.py", "test_transparency.py", "test_docs.py"}


def _is_in_slow_path(path, config):
    return any(path.is_relative_to(config.rootpath / "tests" / slow) for slow in SLOW_PATHS)


def pytest_addoption(parser):
    parser.addoption("--with-nccl", action="store_true", help="also run tests/nccl, which needs scripts/setup-nccl")


def pytest_ignore_collect(collection_path, config):
    """Spares the quick loop the slow tests' imports."""
    # These need a CUDA build of torch. Naming the folder, as `scripts/test --nccl` does, overrides this.
    if collection_path == config.rootpath / "tests/nccl" and not config.option.with_nccl:
        return True
    if collection_path == config.rootpath / "tests/gpu":
        return True
    if config.option.markexpr == "not slow" and _is_in_slow_path(collection_path, config):
        return True
    return None


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    needs_server = not SERVER_FIXTURES.isdisjoint(item.fixturenames) or parameters.get("kind") in SERVER_STORES
    runs_job = "job" in item.fixturenames and item.path.name not in QUICK_JOBS
    if needs_server or runs_job or _is_in_slow_path(item.path, item.config):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """Code that runs in the test's own process must not leave notes in the developer's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(autouse=True)
def whole_keeper(request, monkeypatch):
    if request.path.name in WHOLE_KEEPER:
        monkeypatch.delenv("LIGHT_KEEPER", raising=False)
