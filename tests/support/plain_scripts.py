"""Scripts that save and load by themselves, in torch's format but without importing it."""

import inspect
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

from support.jobs import PRELUDE


def state_bytes(step, size=2000, path=""):
    if ".safetensors" in str(path):
        weight = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
        header = json.dumps({"__metadata__": {"step": str(step)}, "weight": weight}).encode()
        return len(header).to_bytes(8, "little") + header + os.urandom(size)
    state = {"step": step, "model": {"weight": 0}, "optimizer": {"state": {}, "param_groups": []}}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(state, 2))
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data/0", os.urandom(size))
    return buffer.getvalue()


def write(path, step, size=2000, torn=False):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    data = state_bytes(step, size, path)
    with open(path, "wb") as file:
        file.write(data[: len(data) // 2] if torn else data)


def step_in(path):
    if ".safetensors" in str(path):
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            assert len(file.read()) == header["weight"]["shape"][0]
        return int(header["__metadata__"]["step"])
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return pickle.loads(archive.read("archive/data.pkl"))["step"]


_IN_RANKS = '''
import glob, io, pickle, shutil, zipfile
from ftrun.worker import heartbeat
RESUME = os.environ.get("FTRUN_RESUME_FROM")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def train_until(condition):
    heartbeat()
    while not condition():
        time.sleep(0.02)
        heartbeat()

def train_until_told(name):
    train_until(lambda: os.path.exists(name))

def times_seen(name):
    texts = [pathlib.Path(path).read_text() for path in glob.glob("state/ftrun/*/journal.jsonl")]
    records = [json.loads(line) for text in texts for line in text.split("\\n")[:-1] if '"checkpoint"' in line]
    return len({each["saved_at"] for each in records if each["event"] == "checkpoint" and each["name"] == name})

def save_and_move_on(path, step, size=2000):
    """Returns once ftrun has taken note of the save."""
    before = times_seen(os.path.basename(path))
    write(path, step, size)
    train_until(lambda: times_seen(os.path.basename(path)) > before)

def resume(path=RESUME):
    step = step_in(path) if path else 0
    note("resumed", step=step)
    return step
'''


def plain(job, body, name="job.py"):
    shared = "".join(map(inspect.getsource, (state_bytes, write, step_in)))
    return job.script(body, name, PRELUDE + _IN_RANKS + shared)


def resumed(job, rank=0):
    """The step at which each generation began."""
    return [each["step"] for each in job.notes("resumed", rank=rank)]


def files(root):
    """The user's, with their bytes; for a link, its target."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".ftrun")]
        for path in (Path(folder, name) for name in (*names, *folders)):
            if path.is_symlink() or path.is_file():
                found[str(path.relative_to(root))] = os.readlink(path) if path.is_symlink() else path.read_bytes()
    return found


def set_aside(root):
    """Pairs of the name that an entry had, and where it is now."""
    batches = sorted(Path(root).glob(".ftrun*/set-aside-*"))
    return [
        (str(path.relative_to(batch).with_name(path.name.rstrip("~")[1 : -len(".kept")])), path)
        for batch in batches
        for path in sorted(batch.rglob("_*.kept*"))
    ]


def names_set_aside(root):
    return sorted(name for name, _ in set_aside(root))
