"""Who may write in the folder, where restore() starts, and what the agent learns of both."""

import asyncio
import os
import shutil
import types

import pytest
from support.jobs import until

from ftrun.agent.checkpoints.snapshots import Snapshots
from ftrun.errors import UsageError
from ftrun.rendezvous.protocol.records import JobConfig, Plan
from ftrun.settings import Command, Rendezvous, Settings
from ftrun.snapshots.staging import own_checkpoints
from ftrun.worker import Checkpointer
from ftrun.worker.saving.checkpointer import choice

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def fill(folder, steps):
    """As an earlier process would have. Each checkpoint holds the name of its folder, and its step."""
    counts = {}
    saver = Checkpointer({"counts": counts}, folder, keep=9)
    for step in range(saver.restore(), steps):
        counts["from"] = f"{folder.name} {step + 1}"
        saver.step()
        saver.save()
    choice._saved_in.clear()


def restored(folder):
    counts = {}
    return Checkpointer({"counts": counts}, folder).restore(), counts.get("from")


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*")) if path.name != "owner.json"}


def test_making_one_and_restoring_change_nothing(tmp_path):
    fill(tmp_path / "run", 1)
    (tmp_path / "run/.ftrun/owner.json").unlink()
    before = contents(tmp_path)
    assert (restored(tmp_path / "run"), restored(tmp_path / "new/run")) == ((1, "run 1"), (0, None))
    assert contents(tmp_path) == before and not (tmp_path / "run/.ftrun/owner.json").exists()


@pytest.mark.parametrize("launcher", ["ftrun", "python"])
def test_a_reader_keeps_nobody_out_and_a_second_writer_is_told_who_owns_the_folder(job, launcher):
    script = job.script("""
        from ftrun.errors import UsageError
        from ftrun.worker import Checkpointer
        checkpointer = Checkpointer({"counts": {}}, "run")
        note("restored", step=checkpointer.restore())
        for turn in range(2):
            wait_for(f"go-{NODE}-{turn}")
            try:
                checkpointer.step()
                note("tried", turn=turn, result=checkpointer.save().name)
            except UsageError as error:
                note("tried", turn=turn, result=str(error))
    """)

    def start(name):
        if launcher == "ftrun":
            return job.start(script, name=name)
        env = {"RANK": "0", "WORLD_SIZE": "1", "FTRUN_GENERATION": "0"}  # for the prelude
        return job.start(name=name, module="job", env=env)

    def attempt(name, turn):
        job.touch(f"go-{name}-{turn}")
        return until(lambda: job.notes("tried", node=name, turn=turn), "the save")[0]["result"]

    reader, writer = start("reader"), start("writer")
    until(lambda: len(job.notes("restored")) == 2, "both to restore")
    assert not (job.home / "run").exists()
    assert attempt("writer", 0) == "step-1"
    pid, refusal = writer.agent_pid if launcher == "ftrun" else writer.process.pid, attempt("reader", 0)
    assert "run belongs to the job" in refusal and f"(pid {pid})" in refusal
    assert (attempt("writer", 1), writer.exit_code()) == ("step-2", 0)
    assert (attempt("reader", 1), reader.exit_code()) == ("step-1-v1", 0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, (3, "run 3")), ("run/step-1", (1, "run 1")), ("best", (2, "other 2")), ("", (0, None))],
)
def test_restore_obeys_the_variable_until_it_has_saved(tmp_path, monkeypatch, value, expected):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "run", 3)
    fill(tmp_path / "other", 2)
    (tmp_path / "other/step-2").rename("best")
    if value is not None:
        monkeypatch.setenv("FTRUN_RESUME_FROM", value)
    assert restored("run") == expected
    saver = Checkpointer({"counts": {}}, "run")
    for _ in range(saver.restore(), 4):
        saver.step()
    saver.save()
    assert restored("run")[0] == 4


@pytest.mark.parametrize(("value", "message"), [("run/step-9", "does not exist"), ("run", "was not written by")])
def test_a_wrong_variable_is_an_error_and_not_another_start(tmp_path, monkeypatch, value, message):
    fill(tmp_path / "run", 1)
    monkeypatch.setenv("FTRUN_RESUME_FROM", str(tmp_path / value))
    with pytest.raises(UsageError, match=message):
        restored(tmp_path / "run")


class Agent:
    """The agent's Snapshots in this process, with the test as its rank."""

    def __init__(self, folder, monkeypatch):
        self.claimed, self.heard, self._monkeypatch = [], [], monkeypatch
        settings = Settings(Command("script", "train.py"), Rendezvous("job"), checkpoint_dir=folder)
        self.snapshots = Snapshots(settings, types.SimpleNamespace(say=print), self._claim)

    def restored(self, name):
        self.heard.append(name)

    async def _claim(self, folder, _):
        self.claimed.append(folder)

    def run(self, *ranks):
        """Each is one generation's."""

        async def generations():
            for generation, rank in enumerate(ranks):
                step = max(self.snapshots.steps(), default=None)
                plan = Plan(job="job", config=JobConfig(), generation=generation, snapshot=step)
                env = await self.snapshots.begin(plan, types.SimpleNamespace(first_rank=0, nproc=1), self)
                for name, value in {**env, "FTRUN_GENERATION": str(generation)}.items():
                    self._monkeypatch.setenv(name, value)
                results.append(await asyncio.to_thread(rank))
                await self.snapshots.end()
                choice._saved_in.clear()
            self.snapshots.release()

        results = []
        asyncio.run(generations())
        return results


@pytest.mark.parametrize("is_named", [True, False])
def test_the_agent_learns_the_folder_that_is_written_and_hears_what_was_restored(tmp_path, monkeypatch, is_named):
    run, teacher = tmp_path / "run", tmp_path / "teacher"
    fill(run, 2)
    fill(teacher, 1)
    agent = Agent(run if is_named else None, monkeypatch)

    def rank():
        assert restored(teacher) == (1, "teacher 1")
        if not (is_named or agent.claimed):
            agent.heard.clear()  # it cannot yet know whose that was
        saver = Checkpointer({"counts": {}}, run)
        claims, step = len(agent.claimed), saver.restore()
        assert len(agent.claimed) == claims
        saver.step()
        restored(run)  # an evaluation
        return step

    assert agent.run(rank, rank) == [2, 3]
    assert (agent.heard, agent.claimed, agent.snapshots.folder) == (["step-2", ""], [run, run], run)


@pytest.mark.parametrize("value", ["run/step-1", "other/step-1", ""])
def test_ftruns_variable_is_for_the_checkpointer_of_its_folder(tmp_path, monkeypatch, value):
    for name in ("run", "other", "teacher"):
        fill(tmp_path / name, 2)
    monkeypatch.setenv("FTRUN_RESUME_FROM", value and str(tmp_path / value))
    agent = Agent(tmp_path / "run", monkeypatch)
    (found,) = agent.run(lambda: [restored(tmp_path / name)[1] for name in ("teacher", "run")])
    assert (found, agent.heard) == {
        "run/step-1": (["teacher 2", "run 1"], ["step-1"]),
        "other/step-1": (["teacher 2", "other 1"], [str(tmp_path / value)]),
        "": (["teacher 2", None], []),
    }[value]


def test_an_evaluation_takes_the_newest_if_the_trainer_has_deleted_the_one_that_ftrun_saw(tmp_path, monkeypatch):
    fill(tmp_path / "run", 2)
    shutil.rmtree(tmp_path / "run/step-1")
    monkeypatch.setenv("FTRUN_RESUME_FROM", str(tmp_path / "run/step-1"))
    assert Agent(tmp_path / "run", monkeypatch).run(lambda: restored(tmp_path / "run")) == [(2, "run 2")]


def test_without_the_option_an_agent_out_of_reach_is_done_without(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("_FTRUN_SNAPSHOTS", f"optional-ftrun-test-{os.getpid()}")
    monkeypatch.setenv("FTRUN_GENERATION", "0")
    fill(tmp_path, 2)
    assert [saved.step for saved in own_checkpoints(tmp_path)] == [2, 1] and not capsys.readouterr().err
    monkeypatch.setenv("_FTRUN_SNAPSHOTS", f"ftrun-test-{os.getpid()}")
    with pytest.raises(UsageError, match="cannot reach ftrun's agent"):
        restored(tmp_path)


def test_without_the_option_a_crash_resumes_from_memory(job):
    script = job.script("""
        import torch.distributed as dist
        from ftrun.worker import Checkpointer
        dist.init_process_group("gloo")
        counts = {}
        checkpointer = Checkpointer({"counts": counts}, "run")
        note("restored", step=checkpointer.restore(), counts=dict(counts), on_disk=os.path.exists("run/step-1"))
        counts["rank"] = RANK
        checkpointer.step()
        dist.barrier()
        os._exit(0 if GENERATION else 1)
    """)
    output = job.run("--nproc-per-node=2", script).output
    (second,) = job.notes("restored", generation=1, rank=1)
    assert (second["step"], second["counts"], second["on_disk"]) == (1, {"rank": 1}, False)
    assert [saved.step for saved in own_checkpoints(job.home / "run")] == [2] and "WARNING" not in output
