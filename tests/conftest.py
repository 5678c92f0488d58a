import pytest

pytest_plugins = ["support.etcd", "support.fake_gpus", "support.jobs", "support.slurm", "support.standbys"]


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """Code that runs in the test's own process must not leave notes in the developer's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
