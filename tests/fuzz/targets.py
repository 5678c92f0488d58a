"""Each target takes bytes and must give a result or a refusal. They write in the current folder."""

import functools
import io
import json
import operator
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ftrun.agent.startup import member_of
from ftrun.ctl import history, report, status
from ftrun.errors import UsageError
from ftrun.launcher.options import cli, config_file
from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import BadRecord, Member, Plan, Seat, decode, encode
from ftrun.saves.verify.formats import Reader
from ftrun.schedulers.slurm.step import MAX_HOSTS, expand_hosts

SAMPLES = Path(__file__).parents[1] / "formats/1"
ODD_VALUES = (
    *(None, True, -1, 0, 1, 2, 2**30, 2**63, 1e11, 1e300, -1e300, [], [0, 0], {}),
    *(
        "",
        "x" * 128,
        "x" * 255,
        "x" * 1000,
        "../..",
        "\0",
        "\x1b[2J<b>{0}%s",
        "gathering",
        "running",
        "stopping",
        "failed",
    ),
    *("new", "working", "finished", "clearing", "ready", "hang", "timeout", "signal", "drain", "grow", "left"),
)


def options(data):
    words = data.decode(errors="surrogateescape").replace("\0", "").split("\n")
    if any(word.startswith("--c") and "dev" in data.decode(errors="ignore") for word in words):
        return  # --config=/dev/stdin would wait for input
    try:
        settings = cli.parse(words, {})
        lines = settings.notices
        decode(encode(replace(member_of(settings, "m"), address=settings.rendezvous.local_addr or "")), Member)
    except UsageError as error:
        lines = [str(error)]
    except SystemExit:  # --help
        lines = []
    assert all(len(line) < 2000 for line in lines)


def config(data):
    Path("job.toml").write_bytes(data)
    with suppress(UsageError):
        config_file.from_config(Path("job.toml"))


def node_lists(data):
    with suppress(UsageError):
        assert len(expand_hosts(data.decode(errors="surrogateescape"))) <= MAX_HOSTS


def records(data):
    for kind in (Plan, Member, Seat):
        with suppress(BadRecord):
            record = decode(data, kind)
            assert decode(encode(record), kind) == record


def decisions(data):
    """Records that fit the schema and make no sense. Whatever the leader writes, the others must be able to read."""
    own, peer, plan, seat = _edited(_store_contents(), data)
    with suppress(BadRecord):
        me, other = (decode(_record(each), Member) for each in (own, peer))
        plan, seat = decode(_record(plan), Plan), decode(_record(seat), Seat)
        roster, timers = {me.id: seat, other.id: other.seat or seat}, {}
        for now in (0, 5, 100, 10_000):
            view = View(7, plan, plan, seat, True, {me.id: me, other.id: other}, {}, roster)
            decision = decide(view, me, Observations(), Timing(), now, timers)
            timers = decision.timers
            if isinstance(decision.for_plan, WritePlan):
                plan = _read_back(decision.for_plan.plan)


def _read_back(plan):
    try:
        return decode(encode(plan), Plan)
    except BadRecord as error:
        raise AssertionError(error) from None


def journal_bytes(data):
    Path("journal.jsonl").write_bytes(data)
    story = history.tell([Path()])
    assert "\x1b" not in status.render(story, colour=False)
    assert "<b>{0}" not in report.render(story)
    msgspec.json.encode(story)


def journal_values(data):
    events = [json.loads(row) for row in (SAMPLES / "journal.jsonl").read_text().splitlines()]
    journal_bytes("".join(json.dumps(each) + "\n" for each in _edited(events, data)).encode())


def checkpoints(data):
    names = "model.pt", "model.safetensors", "model.index.json", ".metadata", "__0_0.distcp"
    name = names[data[0] % len(names)] if data else names[0]
    Path(name).write_bytes(data[1:])
    assert Reader().read(name).size_bytes == len(data[1:])


def _record(fields):
    return json.dumps({"format": 1, "record": fields}).encode()


def _store_contents():
    member, plan, seat = (json.loads(_sample(f"{name}.json"))["record"] for name in ("member", "plan", "seat"))
    cause = {"kind": "crash", "summary": "s", "node": "n", "rank": 0, "secondary": False, "followers": 0}
    position = {"group": "0", "size": 2, "entered": 1, "waiting_in": "all_reduce", "sequence": 1}
    rank = {"rank": 1, "condition": "running", "positions": [position], "stack": 0}
    member |= {"stage": "ready", "failure": cause, "waiting_percent": [1], "snapshots": [3], "nproc": 1}
    member["stall"] = {"ranks": [rank], "long": True, "overdue": False, "stacks": ["f"]}
    member["listing"] |= {"torn": "", "error": "", "late": 0, "settled": 0}
    departure = {"member": "peer", "node": "n", "kind": "signal", "reason": "r", "exit_code": 1}
    peer = {**member, "id": "peer", "seat": {**seat, "member": "peer"}, "departure": departure}
    plan |= {
        "phase": "stopping",
        "cause": cause,
        "request": {"kind": "grow"},
        "settlement": {"number": 1, "keep": None},
    }
    plan["shape"] |= {"min_nodes": 1, "max_nodes": 2, "node_multiple": 1, "static": False}
    return json.loads(json.dumps([member, peer, plan, seat]))


def _edited(documents, data):
    """Every three bytes put one odd value in one place."""
    places = [place for index, each in enumerate(documents) for place in _places(each, (index,))]
    for start in range(0, min(len(data) - 2, 60), 3):
        *path, key = places[int.from_bytes(data[start : start + 2], "big") % len(places)]
        value = json.loads(json.dumps(ODD_VALUES[data[start + 2] % len(ODD_VALUES)]))
        with suppress(LookupError, TypeError):  # an earlier edit took the place away
            functools.reduce(operator.getitem, path, documents)[key] = value
    return documents


def _places(value, path):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from _places(child, (*path, key))


@functools.cache
def _sample(name):
    return (SAMPLES / name).read_bytes()


def _checkpoint_seeds():
    state = pickle.dumps({"epoch": 1, "step": 300}, protocol=2)
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in (("data.pkl", state), ("data/0", "1234"), ("version", "3")):
                archive.writestr(zipfile.ZipInfo(f"a/{name}"), content, compression)
        yield b"\0" + buffer.getvalue()
    yield b"\0" + b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}, {"a": [1]}, []))
    header = b'{"w":{"data_offsets":[0,4]}}'
    yield b"\1" + len(header).to_bytes(8, "little") + header + b"1234"
    yield b'\2{"weight_map": {"w": "a.safetensors"}}'
    yield b"\3" + _sample("checkpoints/step-3/.metadata")


_COMMAND_LINES = (
    "--nproc_per_node=4 --nnodes 2:4 --rdzv-backend=etcd --rdzv-endpoint=https://a:1,[::1]:2 --rdzv-id=x -m train",
    "--node-rank=1 --nnodes=2 --master-addr=a --master-port=1 -r3 --tee=0:1,1:3 --local-ranks-filter=0,1 -m t",
    "--checkpoint-dir=c --resume-arg=--from={} --hang-timeout=auto --node-timeout=1.5m --log-dir=~/l -m t",
    "--max-restarts=3 --max-restarts-without-progress=1 --role=r --node-rank=0 --local-addr=h --rdzv-backend=etcd -m t",
    "--rdzv-backend=c10d --rdzv-conf=timeout=9,is_host=1 --signals-to-handle=TERM --metrics-addr=:1 --no-python ls",
)
SEEDS = {
    options: [each.replace(" ", "\n").encode() for each in _COMMAND_LINES],
    config: [b'[tool.ftrun]\nnnodes = 2\nno_standby = true\ntee = {0 = 1}\non-event = ["a", "b"]\n'],
    node_lists: [b"a[01-02,7],b", b"r[1-99]n[1-99]"],
    records: [_sample(f"{name}.json") for name in ("plan", "member", "seat")],
    decisions: [bytes(3), bytes(range(9))],
    journal_bytes: [_sample("journal.jsonl")],
    journal_values: [bytes(3), bytes(range(9))],
    checkpoints: list(_checkpoint_seeds()),
}
