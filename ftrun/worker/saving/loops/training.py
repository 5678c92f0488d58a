"""One training in a script's own loops, from the entry into the outermost until that is left.

A snapshot is taken at the head of a loop. It names the turn that each loop was in, and holds the script's state at the
head of each outer turn. A restarted script runs its set-up again, and jumps to that turn of the outermost loop. With
the state that it had there, it runs the lines up to the next loop, jumps again, and so on. At last all is restored.
"""

from __future__ import annotations

import os
import pickle
import time
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ftrun.worker.hook.steps import changes_of
from ftrun.worker.saving import loaders, randomness, streams
from ftrun.worker.saving.check import Subject, settings_digest
from ftrun.worker.saving.loops import made_data
from ftrun.worker.saving.loops.naming import ScriptState
from ftrun.worker.saving.loops.outputs import Outputs
from ftrun.worker.saving.pickling import Packed, Unsavable
from ftrun.worker.saving.requests import hook
from ftrun.worker.saving.session import Session

_SMALL_BYTES = 4 << 20  # larger tensors at an outer loop's head are not worth keeping for the few lines that follow
_HEADS_FREE_S, _HEADS_SHARE = 1.0, 0.005  # of the time, for noting the state at the heads of outer loops


@dataclass
class Head:
    """The state at the head of an outer loop's turn, without the large tensors."""

    objects: Packed
    tensors: dict[str, torch.Tensor]
    random: randomness.RandomState
    pass_numbers: dict[str, int]


@dataclass
class Turn:
    """How far one loop has come. Autosaves store it, so add fields and never rename one."""

    site: tuple[str, int]  # the function and the line
    entry: int  # how often that loop had been entered before, within the same turn of the loop around it
    random: randomness.RandomState  # on entering, since the items may be drawn
    pass_numbers: dict[str, int]  # of the loaders, on entering
    count: int = 0  # of turns before this one
    items: range | None = None  # a script that has resumed by itself would make another range
    counting: tuple[float, ...] = ()  # the same for the arguments of an itertools.count
    last_item: int = 0  # its digest
    stream: streams.Note | None = None  # of the loop's iterator
    keeps_items: bool = False  # that iterator, so it needs the real ones
    head: Head | None = None
    made_data: int | None = None  # its digest


@dataclass
class Level:
    """A loop that the script is in."""

    turn: Turn
    frame: FrameType
    goal: Turn | None  # the turn that it is to jump to
    iterable: Any = None
    iterator: Any = None
    entries: dict[tuple[str, int], int] = field(default_factory=dict)  # of inner loops, in this turn
    is_innermost: bool = False  # the optimizer steps in it, and it has had no inner loop
    has_inner: bool = False
    outputs_at_head: object = None
    heads: int = 0
    last_item: int = 0  # the digest of the one that it is working on

    def __str__(self) -> str:
        return f"the loop at line {self.turn.site[1]} of {os.path.basename(self.frame.f_code.co_filename)}"


class Training:
    """The adapter for a script's own loops. The loops report their turns to it, and it drives the session."""

    @classmethod
    def open(cls, frame: FrameType, state: ScriptState) -> Training | None:
        session = Session.open(_folder(), int(os.environ["WORLD_SIZE"]), is_own_loop=True)
        return cls(session, frame, state) if session else None

    def __init__(self, session: Session, frame: FrameType, state: ScriptState) -> None:
        self.session, self.levels = session, list[Level]()
        self.steps, self.has_stepped = 0, False
        self.state, state.steps = state, lambda: self.steps
        self._began_at, self._heads_s = time.monotonic(), 0.0
        self._outputs = Outputs(state, self._before_write)
        self._goals: list[Turn] = []  # until the script is back at the snapshot
        self._on_the_way = ExitStack()
        self._said: set[tuple[str, int]] = set()
        self._models = state.models()
        self._optimizers = optimizers = state.optimizers()
        self._has_hooks = False  # the optimizer has been seen to call them
        self._weights_version: int | None = None  # at the last head
        self._outputs.is_ours = True
        session.resume({"loop": frame.f_code.co_name}, list(self._models.values()), None)
        session.note_optimizers("" if hook().loaded_at else settings_digest(optimizers))
        if saved := session.saved:
            self.steps = saved.extra["steps"]
        subject = Subject(self._save, self._models, optimizers, self, has_collectives=False)
        session.begin(self.steps, subject, self._extra, self._can_save)
        if saved:
            with session.rejecting():
                assert saved.objects
                self._goals = state.heap.unpack(_split(saved.objects)[1])
                self._outputs.restore(saved.extra["outputs"])
            may_jump = state.may_jump and not any(goal.keeps_items for goal in self._goals)
            self._on_the_way.enter_context(session.skipping(may_jump=may_jump, repeats_passes=True))
        else:
            session.restore()
        self._outputs.is_ours = False

    def close(self, error: BaseException | None) -> None:
        self.session.suspect(error)
        self._outputs.close()
        self.state.frame = None
        self.session.close(self.steps, has_finished=error is None or (type(error) is SystemExit and not error.code))

    # What the engine asks of the script's objects.

    @property
    def has_left_tools_out(self) -> bool:
        return self.state.has_left_tools_out

    def tensors(self) -> Any:
        return self.state.tensors()

    def capture(self) -> Packed:
        try:
            self.state.refuse_odd_tensors(self._models.values(), self._optimizers)
            *outer, inner = self.levels
            inner.turn.stream, inner.turn.head = self._note_stream(inner), None
            for level in self.levels[1:]:
                level.turn.made_data = made_data.digest_of(level.iterable, self.state)
            turns, more = self.state.heap.pack([level.turn for level in (*outer, inner)])
            data, tensors = self.state.capture()
        except Unsavable as error:
            raise Unsavable(self._declining(error)) from None
        return pickle.dumps((data, len(tensors), turns)), [*tensors, *more]

    def restore(self, packed: Packed) -> None:
        self.state.restore(_split(packed)[0])

    def _extra(self) -> dict[str, Any]:
        try:
            return {"steps": self.steps, "outputs": self._outputs.capture()}
        except Unsavable as error:
            raise Unsavable(self._declining(error)) from None

    def _declining(self, error: Unsavable) -> str:
        return f"{self.levels[-1]} cannot be resumed: {error} (the Checkpointer saves what a script names)"

    def _save(self, folder: Path) -> str:
        """The trained weights, for whoever wants them without ftrun. All else lies beside this file."""
        name = f"autosave-step={self.steps}.pt"
        if self.session.peers.rank == 0:
            frozen = self.session.ids_of_frozen_weights()
            weights = {key: _plain_state(model, frozen) for key, model in self._models.items()}
            torch.save({"step": self.steps, "models": weights}, folder / name)
        return name

    def _can_save(self) -> bool:
        return all(level.turn.head for level in self.levels[:-1])

    # What the loops report.

    def enter(self, frame: FrameType, line: int) -> Level:
        site, depth, self.state.frame = (frame.f_code.co_name, line), len(self.levels), frame
        entry = 0
        if self.levels:
            outer = self.levels[-1]
            entry = outer.entries[site] = outer.entries.get(site, -1) + 1
            outer.has_inner, outer.is_innermost = True, False
            self._look_at_the_way_from(outer)
            self.state.note_iterators()
        is_on_the_way = len(self._goals) > depth and all(level.goal is None for level in self.levels)
        is_on_the_way &= all(
            level.turn.site == goal.site for level, goal in zip(self.levels, self._goals, strict=False)
        )
        goal = self._goals[depth] if is_on_the_way else None
        goal = goal if goal and (goal.site, goal.entry) == (site, entry) else None
        if self._goals and not (depth or goal):
            self.session.reject("the script has come to another loop")
        if goal:
            randomness.set_states(goal.random, randomness.gpu_generators())
            loaders.numbers.update(goal.pass_numbers)
        turn = Turn(site, entry, randomness.get_states(randomness.gpu_generators()), dict(loaders.numbers))
        self.levels.append(level := Level(turn, frame, goal))
        return level

    def _look_at_the_way_from(self, outer: Level) -> None:
        """The lines between an outer loop's head and the next loop are run again after a restart."""
        if outer.turn.head and self._outputs.mark() != outer.outputs_at_head:
            outer.turn.head = None
            if outer.turn.site not in self._said:
                self._said.add(outer.turn.site)
                self.session.tell(
                    f"{outer} writes a file before its inner loop, which a resume must not repeat, so --autosave saves "
                    "only between such turns; the Checkpointer can save at any step"
                )

    def leave(self, error: BaseException | None) -> None:
        """Note that the innermost loop has ended, and reject the snapshot if a resume still had to go into that loop.

        The loop is that one if it has the goal's depth, site and entry. A RuntimeError, as when a peer has died, or a
        Ctrl-C does not show that the snapshot is at fault.
        """
        level = self.levels.pop()
        if (
            not isinstance(error, RuntimeError | KeyboardInterrupt)
            and len(self.levels) < len(self._goals)
            and level.turn.site == self._goals[len(self.levels)].site
        ):
            if level.turn.entry == self._goals[len(self.levels)].entry:
                self.session.reject(f"{level} has ended before the saved step")
        self.state.frame = self.levels[-1].frame if self.levels else None

    def note_step(self) -> None:
        self._has_hooks = True
        self._count_step()

    def _look_for_compiled_step(self) -> None:
        """A compiled optimizer calls no hook, but torch still counts the changes of each weight."""
        if not self._has_hooks:
            version = sum(map(changes_of, self._optimizers))
            if self._weights_version not in (None, version):
                self._count_step()
            self._weights_version = None if self._goals else version  # a restore changes it too

    def _count_step(self) -> None:
        self.steps += not (self.has_stepped or self._goals)
        self.has_stepped = not self._goals
        self.levels[-1].is_innermost = not self.levels[-1].has_inner

    def head(self, level: Level) -> None:
        """Before a turn, and before its item is fetched."""
        self.state.frame, self._outputs.is_ours = level.frame, True
        level.turn.count, level.turn.last_item = level.turn.count + bool(level.heads), level.last_item
        level.heads += 1
        try:
            goal = level.goal
            if goal:
                self._arrive(level, goal)
            self._look_for_compiled_step()
            if not goal and not self._goals and (self.has_stepped or (self.session.was_refused and level.has_inner)):
                self.has_stepped = False
                self._reshard()
                self.session.after_step(self.steps, is_due=self.session.was_refused and level.has_inner)
            if not (level.is_innermost or self.session.has_stopped or self._goals):
                level.turn.head, now = None, time.monotonic()
                # Where the turns are so short, snapshots between them will do.
                if self._heads_s < _HEADS_FREE_S + _HEADS_SHARE * (now - self._began_at):
                    self._note_head(level)
                    self._heads_s += time.monotonic() - now
            level.outputs_at_head = None if level.is_innermost else self._outputs.mark()
        finally:
            self._outputs.is_ours = False
        level.entries.clear()

    def _note_head(self, level: Level) -> None:
        try:
            data, tensors = self.state.capture(checks_rows=False)
            level.turn.stream = self._note_stream(level)
        except Unsavable as error:
            self.session.give_up(self._declining(error))
            return
        kept = [it.clone() if it.nbytes <= _SMALL_BYTES else it.new_zeros(()).expand(it.shape) for it in tensors]
        small = {
            key: it.clone()
            for key, it in self.state.tensors().items()
            if it.nbytes <= _SMALL_BYTES and not it.requires_grad
        }
        level.turn.head = Head(
            (data, kept), small, randomness.get_states(randomness.gpu_generators()), dict(loaders.numbers)
        )

    def _note_stream(self, level: Level) -> streams.Note | None:
        try:
            return None if level.iterator is None else streams.note(level.iterator, self.state.heap.can_save)
        except Unsavable:  # so the last item has to tell
            return None

    def _arrive(self, level: Level, goal: Turn) -> None:
        session, level.goal, level.turn.count = self.session, None, goal.count
        level.turn.last_item = goal.last_item
        self._reshard()
        if len(self.levels) == len(self._goals):
            for each, wanted in zip(self.levels, self._goals, strict=True):
                if wanted.made_data is not None and wanted.made_data != made_data.digest_of(each.iterable, self.state):
                    session.reject(f"the data that the script makes for {each} has come out otherwise")
            self._goals = []
            self._on_the_way.close()
            session.restore()
            return
        assert goal.head
        level.turn.head, level.turn.stream = goal.head, goal.stream
        with session.rejecting(), torch.no_grad():
            if len(self.levels) == 1:
                session.repair()
            self.state.restore(goal.head.objects)
            for key, tensor in goal.head.tensors.items():
                if key in self.state.tensors():
                    self.state.tensors()[key].copy_(tensor)
        randomness.set_states(goal.head.random, randomness.gpu_generators())
        loaders.numbers.update(goal.head.pass_numbers)

    def _reshard(self) -> None:
        """After an evaluation, FSDP2 leaves a model's outermost weights gathered."""
        for model in self._models.values():
            if hasattr(type(model), "reshard"):
                model.reshard()  # type: ignore[operator]

    def _before_write(self, path: str) -> None:
        if self._goals:
            self.session.reject(f"on its way back to that step, the script was about to write {path}")


def _split(packed: Packed) -> tuple[Packed, Packed]:
    """The script's objects, and its loops' turns."""
    data, count, turns = pickle.loads(packed[0])
    return (data, packed[1][:count]), (turns, packed[1][count:])


def _plain_state(model: torch.nn.Module, left_out: set[int]) -> dict[str, torch.Tensor]:
    """Without calling state_dict(), which may be a collective. Sharded weights are left out too."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    plain = (torch.Tensor, torch.nn.Parameter)
    return {name: it.detach() for name, it in named if type(it) in plain and id(it) not in left_out}


def _folder() -> str:
    """Apart from the script's own checkpoints, among which it may look for the newest. Each command has its own."""
    named = hook().checkpoint_dir
    home = f"{named}.autosave" if named and os.access(os.path.dirname(named), os.W_OK) else ".ftrun-autosave"
    return os.path.join(hook().first_folder, home, f"{zlib.crc32(repr(hook().command).encode()):08x}")
