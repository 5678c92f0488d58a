"""Made-up jobs: how each saves and loads, what it finds in its folder, where it runs, and where it dies."""

import json
import os
import random

from support.plain_scripts import files, state_bytes, write

SAVES = 5
LARGE_BYTES = 400_000  # of a file on a disk that is nearly full

# The entries of a save, each with its files if it is a folder. Rank 1 writes what has "rank1" in its name.
LAYOUTS = [
    {"ckpt-{}.pt": []},
    {"epoch={}.ckpt": []},
    {"model_step{:06}.pth": []},
    {"checkpoint_{}.pth.tar": []},
    {"model-{}.pt": [], "optimizer-{}.pt": []},
    {"ckpt-{}-rank0.pt": [], "ckpt-{}-rank1.pt": []},
    {"checkpoint-{}": ["model.pt", "optimizer.pt", "progress.json"]},
    {"step_{}": ["state.pt"]},
    {"global_step{}": ["model_rank0.pt", "model_rank1.pt"]},
    {"iter_{:07}": ["shard/model.pt", "shard/optimizer.pt"]},
    {"checkpoint-{}": ["model.safetensors", "optimizer.pt"]},
    {"zebra_{}_rank0.pt": [], "zebra_{}_rank1.pt": []},
    {"state_rank0.pt": [], "state_rank1.pt": []},
    {"current": ["model_rank0.safetensors", "optim_rank0.pt", "model_rank1.safetensors", "optim_rank1.pt"]},
    {"ckpt.pt": []},
    {"last.ckpt": []},
    {"model.pt": [], "optimizer.pt": []},
]
# Each is whole, or else no checkpoint. They hold weights of step 0, so that resuming from one shows.
NEIGHBOURS = [
    {"best.pt": "state"},
    {"model_best.pth.tar": "state"},
    {"final/model.pt": "state", "final/config.json": "text"},
    {"pretrained.pt": "state"},
    {"eval-3/predictions.pt": "state", "eval-900/predictions.pt": "cut"},
    {"features_1.pt": "state", "features_999.pt": "cut"},
    {"data/shard-00001.tar": "text", "data/shard-00002.tar": "empty"},
    {"samples-999.png": "text", "train.log": "text", "events.out.tfevents.1700000000.host": "empty"},
    {"2024-05-01/ckpt-900.pt": "state", "2024-05-01/train.log": "text", "2024-05-02/config.yaml": "text"},
    {"old/ckpt-900.pt": "state", "old/ckpt-901.pt": "cut", "old/latest": "empty"},
    {"version_0/hparams.yaml": "text", "version_1/hparams.yaml": "empty"},
    {"download.pt.partial": "cut", ".hidden": "text", "notes with spaces \u00e9.txt": "text"},
]

SCRIPT = """
    story = json.loads(pathlib.Path("story.json").read_text())
    life = int(os.environ["LAUNCH"]) + GENERATION
    saves, pointer = {int(step): save for step, save in story["saves"].items()}, story["pointer"]

    def own_search():
        there = [step for step, save in saves.items() if os.path.exists(save["entries"][0])]
        if pointer and os.path.lexists(pointer):
            named = os.readlink(pointer) if os.path.islink(pointer) else pathlib.Path(pointer).read_text()
            return [step for step in there if saves[step]["entries"][0] == f"out/{named}"] or [None]
        return sorted(there, reverse=True)

    def as_told():
        told = RESUME and os.path.relpath(RESUME)
        steps = (step for step, save in saves.items() if told in save["entries"] + save["files"])
        return [next(steps, told)] if told else []

    def load(step):
        (found,) = {json.load(open(it))[0] if it.endswith(".json") else step_in(it) for it in saves[step]["files"]}
        return found

    def first_step():
        for step in {"search": own_search, "told": as_told, "never": list}[story["loads"]]():
            try:
                return load(step)
            except Exception as error:
                # Until the job has completed a save, there is nothing to compare an unfinished one with.
                note("unloadable", step=step, error=repr(error), life=life)
                if os.path.exists("has-saved"):
                    raise
        return 0

    def act(step, action, path, detail=None):
        global half
        if action == "open":
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "wb").close()
            half = (detail or str([step])).encode()
            half = half if detail or path.endswith(".json") else state_bytes(step, story["size"], path)
        elif action in ("begin", "finish"):
            with open(path, "ab") as file:
                file.write(half[: len(half) // 2] if action == "begin" else half[len(half) // 2 :])
        elif action == "rename":
            if os.path.isdir(detail) and not os.path.islink(detail):
                shutil.rmtree(detail)
            os.replace(path, detail)
        elif action == "link":
            pathlib.Path(path).unlink(missing_ok=True)
            os.symlink(detail, path)
        elif action == "delete" and os.path.exists(path):
            note("deleted", path=path)
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
        elif action == "commit":
            touch("has-saved")
            note("complete", step=step, life=life)

    start = first_step()
    note("resumed", step=start, life=life)
    touch(f"loaded-{life}-{RANK}")
    wait_for(*(f"loaded-{life}-{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))
    turn = 0

    def save_it(count, step):
        global turn
        for place, (rank, *action) in enumerate(saves[step]["actions"]):
            turn += 1
            if rank == RANK:
                wait_for(f"turn-{life}-{turn - 1}") if turn > 1 else None
                if story["crashes"][life : life + 1] == [[count, place]]:
                    note("died", step=step, life=life, before=action)
                    die()
                act(step, *action)
                touch(f"turn-{life}-{turn}")

    from concurrent.futures import ThreadPoolExecutor
    writer = ThreadPoolExecutor(1)
    for count, step in enumerate(step for step in sorted(saves) if step > start):
        for _ in range(story["beats"] + story["skew"] * RANK):
            heartbeat()
            time.sleep(story["step_s"])
        if story["in_background"]:
            saving = writer.submit(save_it, count, step)
            heartbeat()
            saving.result()
        else:
            save_it(count, step)
    wait_for(f"turn-{life}-{turn}") if turn else None
"""


class Scenario:
    """How one job saves and loads, what it finds, and where it dies."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.layout = pick.choice(LAYOUTS)
        self.is_numbered = "{" in next(iter(self.layout))
        self.ranks = 2 if "rank1" in str(self.layout) else 1
        self.is_named = pick.random() < 0.55
        self.renames = pick.random() < 0.35
        self.keep = pick.choice([None, None, 1, 2]) if self.is_numbered else None
        self.deletes_first = bool(self.keep) and pick.random() < 0.3
        has_one_name = self.is_numbered and len(self.layout) == 1 and not self.deletes_first
        self.pointer = pick.choice([None, None, "text", "link"]) if has_one_name else None
        self.loads = pick.choice(["search"] * 4 + ["told"] * 4 + ["never"])
        self.beats, self.step_s = pick.choice([(0, 0), (4, 0), (4, 0.03)])
        stride = pick.choice([1, 5, 100])
        may_find = self.loads == "search" or (self.is_named and self.loads == "told" and "current" not in self.layout)
        self.found = [stride * (n + 1) for n in range(pick.choice([0, 0, 1, 3]) * may_find)]
        self.found = self.found[: self.keep] if self.deletes_first else self.found
        self.steps = [stride * (n + 1) for n in range(len(self.found) + SAVES)]
        places = len(self.actions(self.steps[-1]))
        self.crashes = [[pick.randrange(3), pick.randrange(places)] for _ in range(pick.choice([1, 2]))]
        self.is_relaunched = self.is_named and self.loads != "never" and pick.random() < 0.25
        if self.deletes_first and self.keep == 1:
            # Until a life has saved once, a deletion with nothing after it may mean that the script is done with it.
            self.crashes = [[count or int(place == len(self.layout)), place] for count, place in self.crashes]
        self.in_background = bool(self.beats) and pick.random() < 0.3
        self.skew = int(bool(self.beats) and self.is_numbered and pick.random() < 0.3)  # rank 1 counts more steps
        self.nodes = self.ranks if pick.random() < 0.5 and not self.is_relaunched else 1
        self.disk = pick.choice(["plain"] * 4 + ["lagging", "full" if self.nodes == 1 else "lagging"])
        self.size = LARGE_BYTES if self.disk == "full" else 2000
        if self.disk == "full":
            self.found, self.loads = [], "told"
            if self.deletes_first or not self.is_numbered:  # without room for the last save, none survives a torn one
                self.crashes = [[count, places - 1] for count, _ in self.crashes]

    @property
    def room_bytes(self):
        """Half a file more than the script needs by itself."""
        saves = len(self.steps) if self.keep is None else self.keep + (not self.deletes_first)
        saves = saves if self.is_numbered else 1 + self.renames
        return round(self.size * (saves * sum(not it.endswith(".json") for it in self.files(0)) + 0.5))

    def entries(self, step):
        return [f"out/{entry.format(step)}" for entry in self.layout]

    def files(self, step):
        pairs = zip(self.entries(step), self.layout.values(), strict=True)
        return [path for entry, inner in pairs for path in [f"{entry}/{name}" for name in inner] or [entry]]

    def actions(self, step):
        def written(path, *text):
            return [[int("rank1" in path), action, path, *text] for action in ("open", "begin", "finish")]

        actions = []
        for entry, inner in zip(self.entries(step), self.layout.values(), strict=True):
            draft = entry if not self.renames else f"out/tmp-{entry[4:]}" if inner else f"{entry}.tmp"
            actions += [it for path in [f"{draft}/{name}" for name in inner] or [draft] for it in written(path)]
            actions += [[int("rank1" in entry), "rename", draft, entry]] * self.renames
        name = os.path.basename(self.entries(step)[0])
        if self.pointer == "text":
            actions += written("out/latest", name)
        elif self.pointer == "link":
            actions += [[0, "link", "out/link.tmp", name], [0, "rename", "out/link.tmp", "out/latest"]]
        place = self.steps.index(step) - (self.keep or len(self.steps))
        deletions = [[0, "delete", entry] for entry in self.entries(self.steps[place])] if place >= 0 else []
        before, after = (deletions, []) if self.deletes_first else ([], deletions)
        return [*before, *actions, [0, "commit", ""], *after, [0, "nothing", ""]]

    def furnish(self, home):
        """Returns the files that are none of the job's."""
        out = home / "out"
        out.mkdir()
        for group in self.random.sample(NEIGHBOURS, self.random.randrange(6)):
            for name, kind in group.items():
                (out / name).parent.mkdir(exist_ok=True)
                data = state_bytes(0)
                (out / name).write_bytes({"state": data, "cut": data[:900], "text": b"words\n", "empty": b""}[kind])
        unrelated = files(out)
        for step in self.found:
            for path in self.files(step):
                (home / path).write_text(str([step])) if path.endswith(".json") else write(home / path, step)
        if self.is_numbered and len(self.found) > 1 and len(self.files(0)) > 1:  # pruned to the weights, to save room
            (home / self.files(self.found[0])[1]).unlink()
        if self.found and self.pointer:
            name = os.path.basename(self.entries(self.found[-1])[0])
            (out / "latest").write_text(name) if self.pointer == "text" else (out / "latest").symlink_to(name)
        for name in files(out):  # as after a copy from elsewhere
            os.utime(out / name, (self.random.uniform(1e9, 2e9),) * 2, follow_symlinks=False)
        saves = {
            step: {"entries": self.entries(step), "files": self.files(step), "actions": self.actions(step)}
            for step in self.steps
        }
        told = {
            name: getattr(self, name)
            for name in ("loads", "beats", "step_s", "crashes", "size", "skew", "in_background")
        }
        (home / "story.json").write_text(json.dumps({**told, "saves": saves, "pointer": self.pointer and "out/latest"}))
        return unrelated
