"""InfiniBand ports, on a copy of the kernel's files."""

import shutil

import pytest

from ftrun.node.links import RECENT_S, LinkHistory, infiniband_ports


@pytest.fixture
def port(tmp_path):
    def set_up(name, state, drops):
        folder = tmp_path / "sys/class/infiniband" / name / "ports/1"
        (folder / "counters").mkdir(parents=True, exist_ok=True)
        (folder / "state").write_text(f"{state}\n")
        (folder / "counters/link_downed").write_text(f"{drops}\n")
        return infiniband_ports(tmp_path)

    set_up("mlx5_1", "1: DOWN", 0)  # never cabled
    return set_up


def test_a_port_that_goes_down_and_comes_back(port):
    links = LinkHistory(port("mlx5_0", "4: ACTIVE", 7))
    links.note(port("mlx5_0", "4: ACTIVE", 7), 1)
    assert (links.trouble(), links.doubt()) == ("", "")
    links.note(port("mlx5_0", "2: INIT", 8), 2)
    assert links.trouble() == "InfiniBand port mlx5_0:1 was up when the job began, and is down"
    links.note(port("mlx5_0", "4: ACTIVE", 8), 3)
    assert (links.trouble(), links.doubt()) == ("", "InfiniBand port mlx5_0:1 was down for a moment")


def test_flapping_is_recent_drops_and_a_counter_that_is_reset_is_none(port):
    links = LinkHistory(port("mlx5_0", "4: ACTIVE", 7))
    links.note(port("mlx5_0", "4: ACTIVE", 10), 1)
    assert "is flapping: it went down 3 times" in links.trouble()
    links.note(port("mlx5_0", "4: ACTIVE", 0), RECENT_S + 2)
    assert (links.trouble(), links.doubt()) == ("", "")


def test_an_adapter_that_vanishes_is_down_until_training_does_without_it(port, tmp_path):
    links = LinkHistory(port("mlx5_0", "4: ACTIVE", 0))
    shutil.rmtree(tmp_path / "sys/class/infiniband/mlx5_0")
    links.note(infiniband_ports(tmp_path), 1)
    assert "is down" in links.trouble()
    links.forget_those_down()
    links.note(infiniband_ports(tmp_path), 2)
    assert (links.trouble(), links.doubt()) == ("", "")
