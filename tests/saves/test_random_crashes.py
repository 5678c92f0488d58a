"""Jobs that die at random points of their saves, in folders full of other things.

CRASH_SEEDS=200 runs the first 200 seeds, and CRASH_SEEDS=17:18 runs one.
"""

import json
import os
import random

import pytest
from support.plain_scripts import files, names_set_aside, plain, resumed, state_bytes, step_in, write

SEEDS = range(*map(int, os.environ.get("CRASH_SEEDS", "16").split(":")))
SAVES = 5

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
        return [next((step for step, save in saves.items() if told in save["entries"]), told)] if told else []

    def load(step):
        (found,) = {json.load(open(it)) if it.endswith(".json") else step_in(it) for it in saves[step]["files"]}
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
            half = (detail or str(step)).encode() if detail or path.endswith(".json") else state_bytes(step)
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
    for count, step in enumerate(step for step in sorted(saves) if step > start):
        for _ in range(story["beats"]):
            heartbeat()
            time.sleep(story["step_s"])
        for place, (rank, *action) in enumerate(saves[step]["actions"]):
            turn += 1
            if rank == RANK:
                wait_for(f"turn-{life}-{turn - 1}") if turn > 1 else None
                if story["crashes"][life : life + 1] == [[count, place]]:
                    note("died", step=step, life=life, before=action)
                    die()
                act(step, *action)
                touch(f"turn-{life}-{turn}")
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
        may_find = self.loads == "search" or (self.is_named and self.loads == "told")
        self.found = [stride * (n + 1) for n in range(pick.choice([0, 0, 1, 3]) * may_find)]
        self.found = self.found[: self.keep] if self.deletes_first else self.found
        self.steps = [stride * (n + 1) for n in range(len(self.found) + SAVES)]
        places = len(self.actions(self.steps[-1]))
        self.crashes = [[pick.randrange(3), pick.randrange(places)] for _ in range(pick.choice([1, 2]))]
        self.is_relaunched = self.is_named and self.loads != "never" and pick.random() < 0.25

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
                (home / path).write_text(str(step)) if path.endswith(".json") else write(home / path, step)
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
        told = {name: getattr(self, name) for name in ("loads", "beats", "step_s", "crashes")}
        (home / "story.json").write_text(json.dumps({**told, "saves": saves, "pointer": self.pointer and "out/latest"}))
        return unrelated


def launch(job, story):
    """Returns the last exit code, and all that ftrun said."""
    options = [f"--nproc-per-node={story.ranks}", *["--checkpoint-dir=out"] * story.is_named]
    script, lives = plain(job, SCRIPT), 0
    if story.is_relaunched:
        job.start(*options, "--max-restarts=0", script, env={"LAUNCH": "0"}).exit_code()
        lives = 1
    code = job.start(*options, script, env={"LAUNCH": str(lives)}).exit_code()
    return code, "".join(node.output for node in job.nodes)


@pytest.mark.parametrize("seed", SEEDS)
def test_only_what_died_in_a_save_moves_and_no_work_is_lost_in_silence(job, seed):
    story, out = Scenario(seed), job.home / "out"
    unrelated = story.furnish(job.home)
    before = files(out)
    code, said = launch(job, story)
    after, complete, deaths = files(out), job.notes("complete"), job.notes("died")
    print({name: value for name, value in vars(story).items() if name != "random"}, sorted(unrelated))
    print(*deaths, *job.notes("unloadable"), sep="\n")

    assert {name: after.get(name) for name in unrelated} == unrelated
    deleted = {each["path"] for each in job.notes("deleted")}
    for step in story.found if story.is_numbered else ():
        if deleted.isdisjoint(story.entries(step)):
            names = [path.removeprefix("out/") for path in story.files(step)]
            assert [after.get(name) for name in names] == [before.get(name) for name in names]

    if story.loads == "never":
        if any(save["life"] <= death["life"] for save in complete for death in deaths):
            assert "--resume-arg" in said
            best = max(save["step"] for save in complete)
            kept = [path for path in out.rglob("*") if path.is_file() and path.read_bytes().endswith(b"\0\0")]
            assert any(step_in(path) >= best for path in kept if not str(path).endswith(tuple(unrelated)))
        return

    unfinished = [it["step"] for it in deaths if not job.notes("complete", step=it["step"], life=it["life"])]
    may_move = {path for step in unfinished for path in story.entries(step) + story.files(step)}
    may_move |= {"out/latest"} if unfinished else set()
    assert {f"out/{name}" for name in names_set_aside(out)} <= may_move

    # What was only found, in a folder that the user never named, is not ftrun's to look after.
    found = story.found if story.is_named else []
    for start in job.notes("resumed"):
        reached = max([0, *found, *(save["step"] for save in complete if save["life"] < start["life"])])
        assert start["step"] >= reached, f"life {start['life']} began at {start['step']} after a save of {reached}"
    assert code == 0
    assert "WARNING" not in said or job.notes("unloadable")
    last = story.steps[-1]
    for step in {last, *(save["step"] for save in complete if story.is_numbered)}:
        if deleted.isdisjoint(story.entries(step)):
            assert {step_in(job.home / path) for path in story.files(step) if not path.endswith(".json")} == {step}


@pytest.mark.parametrize("death", ["", 'touch("out/checkpoint-3/progress.json")'], ids=["missing", "empty"])
def test_a_save_that_died_at_its_last_small_file_is_torn(job, death):
    script = f"""
        resume(RESUME and f"{{RESUME}}/model.pt")
        for step in (1, 2, 3) if GENERATION == 0 else ():
            write(f"out/checkpoint-{{step}}/model.pt", step)
            write(f"out/checkpoint-{{step}}/optimizer.pt", step)
            if step == 3:
                {death}
                die()
            pathlib.Path(f"out/checkpoint-{{step}}/progress.json").write_text(str(step))
            train_until(lambda: times_seen(f"checkpoint-{{step}}"))
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert resumed(job) == [0, 2] and names_set_aside(job.home / "out") == ["checkpoint-3"]


def test_a_first_save_whose_only_file_is_empty_is_set_aside(job):
    script = """
        if GENERATION == 0:
            os.makedirs("out/step_1")
            open("out/step_1/state.pt", "wb").close()
            die()
    """
    job.run("--checkpoint-dir=out", plain(job, script))
    assert names_set_aside(job.home / "out") == ["step_1"]


def test_the_next_job_gets_back_the_save_that_was_deleted_for_a_draft(job):
    script = """
        save_and_move_on("out/ckpt-1.pt", 1)
        os.remove("out/ckpt-1.pt")
        write("out/ckpt-2.pt.tmp", 2, torn=True)
        die()
    """
    job.run("--checkpoint-dir=out", "--max-restarts=0", plain(job, script), code=1)
    job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert resumed(job) == [1]
