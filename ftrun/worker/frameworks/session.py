"""One call of train() or fit() under --autosave. All ranks make the same calls, at the same steps."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ftrun.snapshots.autosaves import Autosaves, Note, Versions, versions_of
from ftrun.snapshots.slot import Facts, Report, Slot, Welcome
from ftrun.worker import heartbeat
from ftrun.worker.checkpointer.pace import Pace
from ftrun.worker.checkpointer.peers import Peers, ask_agent
from ftrun.worker.checkpointer.requests import Requests, add_time
from ftrun.worker.frameworks import identity
from ftrun.worker.frameworks.check import ResumeError
from ftrun.worker.frameworks.resuming import Named, Resumer
from ftrun.worker.frameworks.saver import Framework, Saver, is_finite, tell_agent

DISK_EVERY_S = 300.0
_SLOW_SKIP_S = 10.0
_SHORTEST_INTERVAL_S = 2.0  # a framework's smallest save takes 40 ms, which no shorter one would earn back


def decline(reason: str) -> None:
    if os.environ.get("RANK") == "0":
        tell_agent(0, Report(say=f"WARNING: --autosave does nothing here: {reason}"))


class Session:
    _calls = _steps_before = 0  # in this process

    @classmethod
    def open(cls, folder: str, world_size: int) -> Session | None:
        """None, with a word on why, where the job must train without it."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        if not world_size == size == int(os.environ["WORLD_SIZE"]):
            decline("the job's ranks do not all train together")
        elif "://" in folder:
            decline(f"{folder} is not on a file system")
        else:
            peers = Peers()
            root = peers.from_first(lambda: Path(os.path.realpath(folder)))  # its name may hold the time
            agent, slots = ask_agent(peers.rank, root, claim=True, autosave=Report())
            if not peers.greatest(not slots)[0] and agent:
                return cls(peers, root, agent, slots)
            rival = peers.ask_first(agent and agent.rival, lambda rivals: [max(rivals, key=bool)] * len(rivals))
            decline(
                f"{root} belongs to {rival}" if rival else "the script has a Checkpointer, or ftrun is out of reach"
            )
            for slot in slots:
                slot.close()
        return None

    def __init__(self, peers: Peers, root: Path, agent: Welcome, slots: list[Slot]) -> None:
        self.peers, self.autosaves, self._agent, self._slots = peers, Autosaves(root), agent, slots
        self._call, Session._calls = Session._calls, Session._calls + 1
        self._step = 0
        self._requests: Requests | None = None
        self._skip_began_at: float | None = None
        self._has_said_not_finite = False
        self.may_clear_up = True  # what it resumed from, after the first step

    def resume(self, settings: Mapping[str, Any], model: torch.nn.Module, named: Named | None) -> str | None:
        """The save to load in place of the one that the script has named, if any."""
        self.run = self.peers.from_first(
            lambda: identity.describe(self._agent, self._call, self.autosaves.root, settings, model, named)
        )
        self._resumer = Resumer(self.peers, self.run, self._agent, self._slots)
        self._loading_since = time.monotonic()
        path = self._resumer.choose(named)
        self._is_loading = bool(path or named)
        return path

    def begin(self, step: int, framework: Framework) -> None:
        """Once the framework has loaded all. Trainer begins again when it tries a smaller batch."""
        self._stop_saving()
        resumer = self._resumer
        if self._is_loading:
            add_time("loading_s", time.monotonic() - self._loading_since)
        resumer.loaded()
        self._step, self._framework, self._pace = step, framework, Pace(step, _SHORTEST_INTERVAL_S)
        self._offset = Session._steps_before if resumer.offset is None else resumer.offset
        self._on_disk_at = time.monotonic() - resumer.unsaved_s
        self._saver = Saver(self.peers, self.run, self._agent, self._slots, framework)
        if not self.peers.greatest(self._agent.has_given_up or resumer.is_for_later_call)[0]:
            self._requests = Requests(self.peers, step)

    @property
    def resumed_extra(self) -> bytes:
        """What `Framework.extra` gave on this rank when the state was saved."""
        return self._resumer.facts.extra

    def check(self) -> None:
        """Once the framework is ready for its first step. All ranks raise if any has other state than it saved."""
        resumer = self._resumer
        saved, resumer.facts = resumer.facts.digests, replace(resumer.facts, digests={})
        if not saved:
            return
        now = self._framework.digests()
        differ = self.peers.greatest(*(now.get(part) != digest for part, digest in saved.items()))
        if not any(differ):
            self.say(f"checked {resumer.source}: {', '.join(saved)} are as they were saved")
            return
        parts = " and ".join(part for part, differs in zip(saved, differ, strict=True) if differs)
        problem = f"{parts} did not come back from {resumer.source} as saved"
        resumer.forget()
        text = f"WARNING: {problem}, so the job starts again in the script's own way, without --autosave"
        tell_agent(self.peers.rank, Report(say=text * (self.peers.rank == 0), gives_up=True, distrusts=True))
        self.peers.greatest(0)  # every agent must have heard before any rank fails
        raise ResumeError(problem)

    def begin_skipping(self, batches: int) -> None:
        text = f"still skipping the {batches} batches of this epoch that were trained on; each has to be loaded again"
        self._skip_began_at = time.monotonic()
        self._skip_timer = threading.Timer(_SLOW_SKIP_S, self.say, [text])
        self._skip_timer.daemon = True
        self._skip_timer.start()

    def end_skipping(self) -> None:
        if self._skip_began_at is not None:
            self._skip_timer.cancel()
            add_time("skipping_s", time.monotonic() - self._skip_began_at)
            self._skip_began_at, self._pace = None, Pace(self._step, _SHORTEST_INTERVAL_S)

    def after_step(self, step: int, is_due: bool = False) -> None:
        self._step = step
        heartbeat(step)
        if self.may_clear_up:
            self.may_clear_up = False
            self._resumer.clear_up()
        if (requests := self._requests) is None:
            return
        request = requests.poll(step)
        if not (request or is_due or step >= self._pace.due_step):
            return
        is_disk_due = time.monotonic() - self._on_disk_at >= DISK_EVERY_S
        is_busy, to_disk = self.peers.greatest(
            any(slot.is_busy for slot in self._slots), is_disk_due, as_the_script=True
        )
        if is_busy and not request:
            self._pace.put_off(step)
            return
        with requests.saving():
            is_saved = self._save(step, bool(to_disk or (request and request.to_disk)))
        if request and is_saved:
            self._saver.forget_older()
        if request:
            requests.hold(step, request)
            self._pace = Pace(step, _SHORTEST_INTERVAL_S)
        if self._saver.has_given_up:
            self._saver.release()
            self._stop_saving()

    def _save(self, step: int, to_disk: bool) -> bool:
        self._pace.begin()
        unsaved_s = 0.0 if to_disk else time.monotonic() - self._on_disk_at
        is_saved = self._is_finite(step) and self._saver.save(step, self._offset + step, to_disk, unsaved_s)
        if is_saved and to_disk:
            self._on_disk_at = time.monotonic()
        self._pace.end(step, self.peers.greatest)
        return is_saved

    def note_scripts_save(self, step: int, name: str) -> None:
        """A restart can go on from it, and it makes ours on disk needless."""
        if not self._is_finite(step):
            return
        self._on_disk_at, seen = time.monotonic(), {}
        with suppress(OSError):  # each node is sure to see what it wrote itself
            seen = versions_of(self.autosaves.root, name) if self._saver.is_first_here else {}

        def note(told: list[tuple[Versions, Facts]]) -> list[None]:
            views, facts = zip(*told, strict=True)
            files = {path: max(view.get(path, (0, 0)) for view in views) for path in set().union(*views)}
            with suppress(OSError):
                self.autosaves.note_scripts_save(
                    Note(
                        run=self.run,
                        world_size=len(told),
                        step=step,
                        name=name,
                        is_ours=False,
                        files=files,
                        facts=facts,
                    )
                )
            return [None] * len(told)

        self.peers.ask_first((seen, self._framework.facts()), note)

    def _is_finite(self, step: int) -> bool:
        if not self.peers.greatest(not is_finite(self._framework.trained()), as_the_script=True)[0]:
            return True
        if not self._has_said_not_finite:
            self._has_said_not_finite = True
            self.say(f"WARNING: the state at step {step} holds NaN or infinity, so --autosave keeps an earlier one")
        return False

    def say(self, text: str) -> None:
        if self.peers.rank == 0:
            tell_agent(0, Report(say=text))

    def close(self, step: int, has_finished: bool) -> None:
        self.end_skipping()
        Session._steps_before += step
        if has_finished:
            heartbeat(step)
            tell_agent(self.peers.rank, Report(finished=self.run))
        for slot in self._slots:
            slot.close()
        self._stop_saving()

    def _stop_saving(self) -> None:
        requests, self._requests = self._requests, None
        if requests:
            requests.close()
