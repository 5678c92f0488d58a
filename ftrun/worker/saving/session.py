"""One training under --autosave: a call of train() or fit(), or a script's own loop.

An adapter calls `resume`, has its framework load the path that comes back, and calls `begin`. It then goes back to the
place in the data within `skipping`, and calls `restore`. After each step it calls `after_step`. All ranks make the same
calls, at the same steps.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ftrun.errors import EXIT_TRAINING_FAILED
from ftrun.snapshots.autosaves import Autosaves, Note, Versions, versions_of
from ftrun.snapshots.slot import Facts, Header, Report, Slot, Welcome
from ftrun.words import listed
from ftrun.worker import heartbeat
from ftrun.worker.hook import torch_parts
from ftrun.worker.saving import identity, loaders
from ftrun.worker.saving.check import DATA, LiveState, Saved, Subject
from ftrun.worker.saving.dataset_watch import DatasetWatch
from ftrun.worker.saving.digests import read
from ftrun.worker.saving.peers import Peers, ask_agent
from ftrun.worker.saving.requests import Request, add_time, hook, timed
from ftrun.worker.saving.resuming import MAX_FAILED_CHECKS, Named, Resumer
from ftrun.worker.saving.retrace import STEPS, Witness
from ftrun.worker.saving.saver import Draft, NotFinite, Saver, tell_agent
from ftrun.worker.saving.schedule import Schedule

DISK_EVERY_S = 300.0
_SLOW_SKIP_S = 10.0


def decline(reason: str) -> None:
    hook().is_served = True  # or it would say so a second time
    if os.environ.get("RANK") == "0":
        tell_agent(0, Report(say=f"WARNING: --autosave does nothing here: {reason}"))


class Session:
    """The engine as an adapter sees it. It chooses and checks a resume, and then takes snapshots as they fall due."""

    _calls = _steps_before = 0  # in this process
    is_open = False

    @classmethod
    def open(cls, folder: str, world_size: int, is_own_loop: bool = False) -> Session | None:
        """Claims the folder for a training. Returns None, and says why, where the job must train without --autosave."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        if cls.is_open:
            decline("one training runs inside another")
        elif torch_parts.lacks(torch_parts.SNAPSHOTS):
            decline(f"with torch {torch.__version__}, ftrun cannot {torch_parts.SNAPSHOTS}")
        elif not world_size == size == int(os.environ["WORLD_SIZE"]):
            decline("the job's ranks do not all train together")
        elif "://" in folder:
            decline(f"{folder} is not on a file system")
        else:
            peers, hook().is_served = Peers(), True
            root = peers.from_first(lambda: Path(os.path.realpath(folder)))  # its name may hold the time
            agent, slots = ask_agent(peers.rank, root, claim=True, autosave=Report(is_own_loop=is_own_loop))
            if not peers.on_any_rank(not slots) and agent:
                return cls(peers, root, agent, slots, is_own_loop)
            rival = peers.ask_first(agent and agent.rival, lambda rivals: [max(rivals, key=bool)] * len(rivals))
            decline(
                f"{root} belongs to {rival}" if rival else "the script has a Checkpointer, or ftrun is out of reach"
            )
            for slot in slots:
                slot.close()
        return None

    def __init__(self, peers: Peers, root: Path, agent: Welcome, slots: list[Slot], is_own_loop: bool) -> None:
        self._is_own_loop = is_own_loop
        self.peers, self.autosaves, self._agent, self._slots = peers, Autosaves(root), agent, slots
        self._call, Session._calls = Session._calls, Session._calls + 1
        self._schedule: Schedule | None = None
        self._saver: Saver | None = None
        self._witness: Witness | None = None
        self._verified: list[str] = []  # of a resume, until it has been said
        self._has_said_not_finite = self._wants_disk = False
        self.was_refused = False  # the last snapshot, since the adapter could not save at that point on some rank
        Session.is_open = True
        self.saved: Saved | None = None  # this rank's state beside what the framework loads, until it is restored
        self.may_clear_up = True  # what it resumed from, after the first step
        self.datasets = DatasetWatch(self.give_up, self.tell)
        loaders.watch()
        loaders.on_training_pass = None if is_own_loop else self.datasets.begin_pass

    def resume(
        self,
        settings: Mapping[str, Any],
        models: Sequence[torch.nn.Module],
        named: Named | None,
    ) -> str | None:
        """Chooses where to start. Returns the save to load in place of the one that the script has named, if any."""
        self.run = self.peers.from_first(
            lambda: identity.describe(
                self._agent, self._call, self.autosaves.root, settings, models, named, self._is_own_loop
            )
        )
        self._resumer = Resumer(self.peers, self.run, self._agent, self._slots)
        self._loading_since = time.monotonic()
        path = self._resumer.choose(named, self._is_own_loop)
        self._is_loading = bool(path or named)
        if chosen := self._resumer.chosen:
            with self.rejecting():
                self.saved = chosen.saved(self.peers.rank)
        return path

    def instead_of(self, asked: Any) -> Any:
        """What the script is to get for the checkpoint that it has asked for, where `resume` has chosen none."""
        return self._resumer.instead if self._resumer.is_diverted else asked

    def note_optimizers(self, settings: str) -> None:
        """A framework may make them only after the state has been chosen. With other settings, it is another run."""
        self.run, chosen = replace(self.run, optimizer=self.peers.from_first(lambda: settings)), self._resumer.chosen
        if (
            chosen
            and chosen.run.job != self.run.job
            and settings
            and chosen.run.optimizer not in ("", self.run.optimizer)
        ):
            self._start_again(
                Report(optimizer=self.run.optimizer), f"{chosen.words} is of a run with another optimizer"
            )

    def begin(
        self,
        step: int,
        subject: Subject,
        extra: Callable[[], Any] = lambda: None,
        can_save: Callable[[], bool] = lambda: True,
    ) -> None:
        """Once the framework has loaded all. Trainer begins again when it tries a smaller batch.

        `extra` gives state of the adapter's own, which comes back in `saved`.
        """
        self._stop_saving()
        self._step, self._state, resumer = step, LiveState(subject, lambda: self.datasets.changes), self._resumer
        self._offset = Session._steps_before if resumer.offset is None else resumer.offset
        self._on_disk_at = time.monotonic() - resumer.unsaved_s
        self._saver = Saver(self.peers, self.run, self._agent, self._slots, self._state)
        self._saver.extra, self._saver.can_save, self._began_at = extra, can_save, step
        if self._is_loading:
            add_time("loading_s", time.monotonic() - self._loading_since)
        loaders.expect(self.saved.places if self.saved else [])

    def ids_of_frozen_weights(self) -> set[int]:
        return self._state.ids_of_frozen_weights()

    @contextmanager
    def skipping(self, **how: bool) -> Iterator[None]:
        """A pass over a DataLoader that begins meanwhile is the one that was under way at the snapshot."""
        text = "still skipping the batches of this epoch that were trained on; each has to be loaded again"
        timer = threading.Timer(_SLOW_SKIP_S, self.say, [text])
        timer.daemon = True
        timer.start()
        try:
            with timed("skipping_s"), loaders.skipping(**how):
                yield
        finally:
            timer.cancel()

    def repair(self) -> dict[str, int]:
        """The tensors alone, for an adapter that runs some of the script before it calls `restore`."""
        assert self.saved and self._resumer.chosen
        with self.rejecting(), timed("loading_s"):
            return self._state.repair(self.saved, self._resumer.chosen.finder())

    def restore(self, has_missed_its_place: bool = False) -> None:
        """Restores and checks the state, just before the first step. If any rank's differs, all ranks end."""
        saved, resumer, first_run = self.saved, self._resumer, b""
        if saved and (chosen := resumer.chosen):
            with self.rejecting():
                if saved.objects:
                    self._state.subject.objects.restore(saved.objects)
                sums = self.repair() if saved.tensors else read(self._state.tensors()).sums
                self._state.restore_the_rest(saved)
            if chosen.facts and chosen.facts.digests:
                has_missed = has_missed_its_place or not self.datasets.has_all(saved.dataset_changes)
                self._check(chosen.facts.digests, sums, has_missed or loaders.has_missed())
                loaders.on_other_batches = self._on_other_batches
            first_run = chosen.later_steps
        loaders.settle()
        resumer.loaded()
        self._state.note_start(saved)
        self.saved, compared_steps = None, 0
        if resumer.slot:
            is_other = self.peers.on_any_rank(loaders.is_unrepeatable)
            self._witness = Witness(resumer.slot.keep_later_steps, first_run, self._on_difference, is_other)
            compared_steps = int(self.peers.greatest(self._witness.to_compare)[0])
        has_given_up = self._agent.has_given_up or len(self._agent.rejected) >= MAX_FAILED_CHECKS
        if not self.peers.on_any_rank(has_given_up or resumer.is_for_later_call):
            self._schedule = Schedule(self.peers, self._step, self._snapshot)
            self._schedule.take_requests(self._step)
            self._schedule.own_loop = f"training {self._call}" * self._is_own_loop
            self._schedule.pace.due_step += compared_steps  # no snapshot is taken of state that is still in doubt
        self._say_what_was_verified()

    def _check(self, digests: Mapping[str, int], sums: Mapping[str, int], has_missed_its_place: bool) -> None:
        now, parts = self._state.digests(sums), [*digests, DATA]
        differ = self.peers.greatest(*(now.get(part) != it for part, it in digests.items()), has_missed_its_place)
        if wrong := [part for part, differs in zip(parts, differ, strict=True) if differs]:
            self.reject(f"{listed(wrong)} did not come back as saved")
        self._verified = parts

    def _on_difference(self, number: int, parts: list[str]) -> None:
        self.reject(f"in step {number} after it, {listed(parts)} came out otherwise than the first time")

    def _on_other_batches(self) -> None:
        self.reject("a DataLoader's new workers load other batches than its persistent workers did")

    def _say_what_was_verified(self) -> None:
        witness, chosen = self._witness, self._resumer.chosen
        if self._verified and chosen and (witness is None or witness.has_compared_all):
            count = witness.to_compare if witness else 0
            again = f", and the next {f'{count} steps' if count > 1 else 'step'} came out as before" if count else ""
            again = "; the dataset itself gives other numbers each time" if loaders.is_unrepeatable else again
            self.say(f"checked {chosen.words}: {listed(self._verified)} are as they were saved{again}")
            self._verified = []

    def suspect(self, error: BaseException | None) -> None:
        """Soon after a resume, such an error means that the script misses a tool that it had made while training."""
        is_soon = self._resumer.chosen and self._saver and self._step <= self._began_at + STEPS
        if is_soon and isinstance(error, NameError | AttributeError) and self._state.subject.objects.has_left_tools_out:
            self.reject(f"the script lacks something that it had made while training ({error})")

    @contextmanager
    def rejecting(self) -> Iterator[None]:
        """Around what fails if the script has built other objects than it had at the snapshot."""
        try:
            yield
        except (LookupError, AttributeError, OSError, ValueError, TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError | dist.DistError):
                raise
            self.reject(f"it does not fit what the script has set up ({type(error).__name__}: {str(error)[:200]})")

    def reject(self, problem: str) -> NoReturn:
        chosen = self._resumer.chosen
        assert chosen
        self._resumer.reject()
        self._start_again(Report(rejects=chosen.step), f"WARNING: {chosen.words} has failed its check: {problem}")

    def _start_again(self, report: Report, why: str) -> NoReturn:
        """Ends this rank, so that ftrun restarts the job. An exception would let the script save its wrong state."""
        text = f"{why}, so the job starts again from an earlier state, or in the script's own way"
        tell_agent(self.peers.rank, replace(report, say=text))
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(EXIT_TRAINING_FAILED)

    def after_step(self, step: int, is_due: bool = False) -> None:
        self._step = step
        self._say_what_was_verified()
        if self.may_clear_up:
            self.may_clear_up = False
            self._resumer.clear_up()
        if not (self._schedule and self._saver):
            heartbeat(step)
            return
        self._schedule.after_step(step, self._slots, is_due or self._wants_disk)
        if self._schedule.has_lost_a_rank:
            self.tell("WARNING: the ranks do not all take the same steps, so --autosave takes no more snapshots")
        if self._saver.has_given_up or self._schedule.has_lost_a_rank:
            self._saver.release()
            self._stop_saving()

    def _snapshot(self, request: Request | None) -> None:
        assert self._schedule and self._saver
        peers, pace, behind_s = self.peers, self._schedule.pace, time.monotonic() - self._on_disk_at
        pace.begin()
        times = None
        is_asked = self._wants_disk or bool(request and request.to_disk)
        if draft := self._read(wants_disk=is_asked or behind_s >= DISK_EVERY_S, will_save=True):
            to_disk = draft.is_for_disk
            header = Header(
                id="0",
                step=self._offset + self._step,
                rank=peers.rank,
                world_size=peers.size,
                shard_bytes=0,
                metadata_bytes=0,
                keep=1,
                taken_at=0,
                unsaved_s=0.0 if to_disk else behind_s,
                is_autosave=True,
                for_disk=to_disk,
            )
            if (times := self._saver.save(draft, self._step, header, pace)) and self._saver.newest:
                self._on_disk_at = time.monotonic() if to_disk else self._on_disk_at
                if self._witness:
                    self._witness.stop()
                self._witness, self._verified = Witness(self._saver.newest.keep_later_steps), []
                if request:
                    self._saver.forget_older()
        self._wants_disk = False
        pace.end(self._step, times or peers.greatest(*pace.own_times()))

    def _read(self, wants_disk: bool = False, will_save: bool = False) -> Draft | None:
        assert self._saver and self._schedule
        try:
            draft = self._saver.read(self._schedule.pace, wants_disk, will_save)
        except NotFinite:
            if not self._has_said_not_finite:
                self._keep_the_last_finite()
            self._has_said_not_finite = True
            return None
        self.was_refused, self._has_said_not_finite = draft is None, False
        return draft

    def _keep_the_last_finite(self) -> None:
        """Has the agent write the newest snapshot to disk, since the state has now turned to NaN."""
        assert self._saver
        slot, kept = self._saver.newest or self._resumer.slot, "takes no snapshot of it"
        if slot and (header := slot.header()):
            slot.mark_busy(True)
            slot.seal(replace(header, for_disk=True, occasion="failure"))
            kept = f"writes its snapshot of step {header.step - self._offset} to {self.autosaves.root}"
        self.say(f"WARNING: the state at step {self._step} holds NaN or infinity, so --autosave {kept}")

    def note_scripts_save(self, step: int, name: str) -> None:
        """Notes a save that the script has made, so that a restart can go on from it and needs no autosave.

        If that save lacks some of the state, the next snapshot goes to disk after all.
        """
        self._step = step
        if not (self._schedule and self._saver and (draft := self._read())):
            return
        if not (facts := self._saver.facts_for_scripts_save(draft)):
            self._wants_disk = True
            return
        self._on_disk_at, seen = time.monotonic(), {}
        with suppress(OSError):  # each node is sure to see what it wrote itself
            seen = versions_of(self.autosaves.root, name) if self.peers.rank == self._agent.first_rank else {}

        def note(told: list[tuple[Versions, Facts]]) -> list[None]:
            views, facts = zip(*told, strict=True)
            files = {path: max(view.get(path, (0, 0)) for view in views) for path in set().union(*views)}
            new = Note(
                run=self.run, world_size=len(told), step=step, name=name, is_ours=False, files=files, facts=facts
            )
            with suppress(OSError):
                self.autosaves.note_scripts_save(new)
            return [None] * len(told)

        self.peers.ask_first((seen, facts), note)

    def give_up(self, reason: str) -> None:
        """Ends the snapshots for this job. Any one rank may call it, and all stop at their next snapshot."""
        if self._saver:
            self._saver.give_up(reason)

    def say(self, text: str) -> None:
        if self.peers.rank == 0:
            self.tell(text)

    def tell(self, text: str) -> None:
        """Has the agent print what only this rank may know. `say` is for what all ranks know."""
        tell_agent(self.peers.rank, Report(say=text))

    @property
    def has_stopped(self) -> bool:
        """It takes no more snapshots."""
        return self._schedule is None and self.saved is None

    def close(self, step: int, has_finished: bool) -> None:
        Session._steps_before, Session.is_open = Session._steps_before + step, False
        loaders.on_other_batches = loaders.on_training_pass = None
        if has_finished:
            heartbeat(step)
            if not self._has_said_not_finite and hook().is_finite():  # or else its autosave is all that is of use
                tell_agent(self.peers.rank, Report(finished=self.run))
        self._stop_saving()
        for slot in self._slots:
            slot.close()

    def _stop_saving(self) -> None:
        schedule, witness, self._schedule, self._witness = self._schedule, self._witness, None, None
        if witness:
            witness.stop()
        if self._saver:
            self._saver.close()
        if schedule:
            schedule.stop_requests()
