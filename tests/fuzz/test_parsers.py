import pickle
import random

import pytest

from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.records import BadRecord, JobConfig, Member, Plan, decode, encode
from ftrun.rendezvous.protocol.seating import choose, seats_of
from ftrun.saves.verify.formats import Reader
from ftrun.schedulers.slurm.step import expand_hosts
from fuzz import targets


def damaged(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        piece = chance.choice([chance.randbytes(1), chance.randbytes(3), b"", b"99999999999", data[at:][:9] * 2])
        data[at : at + chance.choice([0, 1, 1, 4])] = piece
    return bytes(data)


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_damaged_input_is_read_or_refused(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(0)
    for _ in range(30 if target.__name__.startswith("journal") else 300):
        target(damaged(chance.choice(targets.SEEDS[target]), chance))


@pytest.mark.parametrize(
    "hostlist", ["n[1-99999999999]", "r[1-999]n[1-999]", "n[2-1]", "n" * 300, f"n[{'1' * 5000}]"], ids=range(5)
)
def test_an_endless_or_empty_node_list_is_refused(hostlist):
    with pytest.raises(UsageError, match="SLURM_STEP_NODELIST"):
        expand_hosts(hostlist)


def test_a_plan_that_stops_for_no_cause_is_refused():
    with pytest.raises(BadRecord, match="without a cause"):
        decode(b'{"format": 1, "record": {"job": "j", "shape": {}, "phase": "stopping"}}', Plan)


def test_a_member_whose_id_leaves_no_room_for_a_rosters_name_is_refused():
    with pytest.raises(BadRecord, match="length <= 128"):
        decode(encode(Member(id="x" * 255, node="n", address="", config=JobConfig())), Member)


def test_two_members_that_claim_one_place_both_get_one():
    members = [Member(id=name, node=name, address="", config=JobConfig()) for name in "ab"]
    seat = seats_of(members)[0]
    assert choose(members, 2, {"a": seat, "b": seat}) == members


def test_a_legacy_checkpoint_with_an_absurd_length_is_torn(tmp_path):
    (tmp_path / "a.pt").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + b"\x80\x04\x8e" + b"\x7f" * 8)
    assert Reader().read(str(tmp_path / "a.pt")).content.defect == "is cut short"
