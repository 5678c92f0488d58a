"""Made-up jobs as events, through the pure code that finds saves. Each job dies at every point of every save."""

import os

import pytest
from support.stories import Scenario

from ftrun.ledger import Change, merged, shortfall
from ftrun.saves.log import SaveLog
from ftrun.saves.names import Naming, lies_in

SEEDS = int(os.environ.get("REPLAY_SEEDS", "400"))


class Replay:
    """Stands in for the hook, the disk and the nodes' looks at it."""

    def __init__(self, story):
        self.story, self.clock, self.ticks = story, 0, [0, 0]
        naming = Naming("/job/out" if story.is_named else "")
        self.logs = [SaveLog("job", 0, story.ranks, naming, []) for _ in range(story.nodes)]
        self.settled = [{} for _ in self.logs]
        self.disk = {}  # by path: its step, whether it is complete, and when it was written
        self.folders = {"/job", "/job/out"}

    def train(self):
        for rank in range(self.story.ranks) if self.story.beats else ():
            self.ticks[rank] += self.story.beats + self.story.skew * rank
            self.tell(rank, action="step")

    def act(self, step, rank, action, path, detail=None):
        path, self.clock = f"/job/{path}", self.clock + 1
        if action in ("open", "link"):
            for folder in sorted({os.path.dirname(os.path.dirname(path)), os.path.dirname(path)} - self.folders):
                self.folders.add(folder)
                self.tell(rank, action="make folder", path=folder)
            self.tell(rank, action="write", path=path)
        if action in ("open", "begin", "finish", "link"):
            self.disk[path] = step, action in ("finish", "link"), self.clock
        elif action == "rename":
            target, is_folder = f"/job/{detail}", path in self.folders
            if is_folder and target in self.folders:
                self.act(step, rank, "delete", detail)
            self.tell(rank, action="rename", path=target, source=path, is_folder=is_folder)
            self.disk |= {target + old[len(path) :]: file for old, file in self.remove(path).items()}
            self.folders.update([target] * is_folder)
        elif action == "delete":
            self.tell(rank, action="delete", path=path, is_folder=path in self.folders)
            self.remove(path)

    def remove(self, place):
        self.folders = {folder for folder in self.folders if not lies_in(folder, place)}
        return {path: self.disk.pop(path) for path in list(self.disk) if lies_in(path, place)}

    def tell(self, rank, **fields):
        node = rank % self.story.nodes
        is_background = self.story.in_background and fields["action"] != "step"
        change = Change(**fields, tick=self.ticks[rank], steps=self.ticks[rank], in_background=is_background)
        for window in (it for it in self.logs[node].windows if not it.is_settled):
            self.examine(node, window)
        self.logs[node].add(change, rank, lambda _: self.settle(node))
        self.settle(node)

    def settle(self, node):
        for window in self.logs[node].ended():
            self.examine(node, window)
            if save := self.logs[node].settle(window):
                self.settled[node][save.key] = save

    def examine(self, node, window):
        for path, file in self.logs[node].on_disk(window).items():
            _, is_complete, written_at = self.disk.get(path, (0, False, 0))
            if not written_at:
                file.note_missing()
                continue
            file.after, file.defect = (1, written_at), "" if is_complete else "is cut short"
            if path.endswith((".pt", ".pth", ".ckpt", ".tar", ".safetensors")):
                file.holds = frozenset({"weights"} if ".safetensors" in path else {"weights", "optimizer"})

    def ledger(self):
        """As the leader would add it up, if the job died now."""
        shares = []
        for node, (log, settled) in enumerate(zip(self.logs, self.settled, strict=True)):
            under_way = [window for window in log.windows if not window.is_settled]
            for window in under_way:
                self.examine(node, window)
            shares += merged((), (settled | {it.key: it for it in map(log.save_of, under_way) if it}).values())
        return merged((), shares)

    def is_whole(self, step):
        return all(self.disk.get(f"/job/{path}", ())[:2] == (step, True) for path in self.story.files(step))


@pytest.mark.parametrize("part", range(4))
def test_a_save_is_taken_for_whole_just_when_it_is(part):
    for seed in range(part, SEEDS, 4):
        story = Scenario(seed)
        replay = Replay(story)
        for count, step in enumerate(story.steps[:4]):
            replay.train()
            began_at, is_committed = replay.clock, False
            for action in story.actions(step):
                replay.act(step, *action)
                is_committed |= action[1] == "commit"
                ledger = replay.ledger()
                taken = [it for it in ledger if it.is_checkpoint and not shortfall(it, ledger)]
                new = [it for it in taken if it.modified_ns > began_at]
                where = f"seed {seed}, step {step}, after {action}: {ledger[-2:]}"
                if count:  # the first has nothing to be compared with, and is judged by its files
                    assert replay.is_whole(step) or not new, where
                if is_committed and (count or story.nodes == 1):
                    (save,) = new or pytest.fail(where)
                    assert f"{save.folder}/{save.name}"[5:] in (story.entries(step)[0], story.files(step)[0]), where
