"""Where a call of train() or fit() starts: from what the script names, from memory, or from the disk."""

from __future__ import annotations

import io
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from ftrun.saves.checkpointers import names_in
from ftrun.snapshots import packing
from ftrun.snapshots.autosaves import Autosaves, Note, is_same_run
from ftrun.snapshots.slot import Facts, Header, Report, Run, Slot, Welcome
from ftrun.worker.saving.check import Saved
from ftrun.worker.saving.identity import differences
from ftrun.worker.saving.image import as_buffer, view
from ftrun.worker.saving.peers import Peers
from ftrun.worker.saving.requests import hook
from ftrun.worker.saving.saver import remove, scratch_for, state_file, tell_agent

_LAG_S, _POLL_S = 10.0, 0.05
MAX_FAILED_CHECKS = 2  # in one job; after that it does without --autosave


@dataclass(frozen=True)
class Named:
    """The checkpoint that the script itself asks for."""

    path: str
    means_newest: bool  # so a later state of the same run is what it wants
    step: Callable[[], int | None]  # None where it cannot be read
    newest_but: Callable[[set[str]], str | None] = lambda _: None  # in its folder, if those names were not there


@dataclass(frozen=True)
class _Bar:
    """What a state of ours must have reached, to stand in for the one that the script names."""

    step: int = -1
    saved_at: float = 0.0

    def is_passed_by(self, step: int, saved_at: float) -> bool:
        return step >= self.step and saved_at > self.saved_at


def _bar_of(named: Named | None) -> _Bar:
    if named and (step := named.step()) is not None:
        return _Bar(step)
    return _Bar(saved_at=os.path.getmtime(named.path)) if named and os.path.exists(named.path) else _Bar()


def was_looked_up(path: str, newest: Callable[[], str | None]) -> bool:
    """It is the newest in its folder, and the script has listed that folder. Or --resume-arg has supplied it."""
    real = os.path.realpath(path)
    if hook().is_supplied and real == os.path.realpath(os.environ.get("FTRUN_RESUME_FROM") or os.devnull):
        return True
    has_listed = os.path.dirname(real) in map(os.path.realpath, list(hook().listed_folders))
    return has_listed and real == os.path.realpath(newest() or os.devnull)


@dataclass(frozen=True)
class _InMemory:
    """The snapshot that this rank holds in one of its slots."""

    slot: Slot
    header: Header
    manifest: packing.Manifest


@dataclass(frozen=True)
class Chosen:
    """The state that a call resumes from."""

    words: str  # for a message
    step: int
    path: Path
    beside: Path  # the folder for what the framework's files lack
    run: Run
    facts: Facts | None  # what this rank noted; None if the world had another size
    later_steps: bytes = b""

    def saved(self, rank: int) -> Saved | None:
        if not (self.facts and self.facts.digests):
            return None
        own = self.beside / Path(state_file(rank)).name
        return Saved.from_file(io.BytesIO(self.facts.extra) if self.facts.extra else own)

    def finder(self) -> Callable[[str], tuple[Path, int]]:
        """For a blob, its file and its offset there."""
        file = self.beside / Path(packing.INDEX).name
        index = msgspec.msgpack.decode(file.read_bytes(), type=packing.Index) if file.exists() else {}

        def find(blob: str) -> tuple[Path, int]:
            top, *rest = Path(index[blob][0]).parts
            return (self.beside if top == packing.BESIDE else self.path).joinpath(*rest), index[blob][1]

        return find


class Resumer:
    """Chooses among this run's snapshots and autosaves. All ranks come to the same choice."""

    def __init__(self, peers: Peers, run: Run, agent: Welcome, slots: list[Slot]) -> None:
        self._peers, self._run, self._agent, self._slots = peers, run, agent, slots
        self._has_finished_a_call = peers.on_any_rank(agent.has_finished_a_call)
        self._loading: _InMemory | None = None
        self._unpacked: Path | None = None
        self.is_for_later_call = False  # what the slots hold
        self.offset: int | None = None  # of the headers' steps against the framework's
        self.unsaved_s = 0.0
        self.chosen: Chosen | None = None
        self.is_diverted = False  # the script has come upon an autosave that is not for it, and is to get `instead`
        self.instead: str | None = None

    def choose(self, named: Named | None, is_own_loop: bool = False) -> str | None:
        """Returns the path of the state to load, or None if the script is to start in its own way.

        A snapshot in memory comes before an autosave on disk. Either must be of this run, and later than what the
        script has asked for.
        """
        peers, memory = self._peers, self._in_memory()
        rejected = max(peers.everyones(self._agent.rejected), key=len)
        is_trusted = len(rejected) < MAX_FAILED_CHECKS and not peers.on_any_rank(not self._agent.may_resume)
        memory = memory if is_trusted else None
        folders = [os.fsdecode(folder) for folder in self._agent.autosave_folders]
        notes, means_newest, bar = peers.ask_first(folders, lambda all_: [self._look(all_, named)] * len(all_))
        if memory and memory.manifest.run.call > self._run.call:
            self.is_for_later_call, memory = True, None
            self._report(Report(resumed_from="a later call's snapshot, once the script has come to it again"))
        ours = [note for note in notes if self._is_ours(note.run) and bar.is_passed_by(note.step, note.saved_at)]
        ours = [note for note in ours if is_trusted and note.step not in rejected]
        if is_own_loop:  # its state fits no other world, and the script may have gone further without ftrun since
            loaded_at = peers.greatest(hook().loaded_at)[0]
            ours = [note for note in ours if note.world_size == peers.size and note.saved_at + 1 >= loaded_at]
        if memory and not self._is_ours(memory.manifest.run):
            why = differences(memory.manifest.run, self._run)
            self._say(f"WARNING: not resuming from step {memory.manifest.step} in memory, which is of {why}")
            memory = None
            self.forget()
        if is_own_loop and self._agent.start_from and os.environ["FTRUN_GENERATION"] == "0":
            return None  # the user has said where the job starts
        if named and not means_newest:
            if steps := [*([memory.manifest.step] if memory else []), *(note.step for note in ours)]:
                self._say(
                    f"the script asks for {named.path}, so it does not get step {max(steps)} from --autosave; "
                    "have it ask for the newest checkpoint, or for none"
                )
            self.forget()
            return None
        if memory and all(memory.manifest.step >= note.step for note in ours):
            is_later = peers.on_any_rank(bar.is_passed_by(memory.manifest.step, memory.header.taken_at))
            if is_later and (path := self._from_memory(memory)):
                return path
        if note := next((note for note in ours if self._all_see(note)), None):
            return self._from_disk(note)
        if is_own_loop:
            others = (note for note in notes if note.run.call == self._run.call and not self._is_ours(note.run))
            if note := next(others, None):
                why = differences(note.run, self._run)
                self._say(f"not resuming from {note.name}, an unfinished run with {why}; undo that change to resume it")
            return None
        if named is None:
            return self._without_any(notes)
        for note in notes:
            if note.is_ours and os.path.join(note.run.folder, note.name) == os.path.realpath(named.path):
                # Without ftrun, the script would not have found it.
                self.is_diverted, self.instead = True, named.newest_but({it.name for it in notes if it.is_ours})
                self._say_not_resuming(note)
        return None

    def loaded(self) -> None:
        if memory := self._loading:
            memory.slot.seal(replace(memory.header, unfinished_loads=0))

    def reject(self) -> None:
        """The chosen state has failed its check."""
        self.forget()
        assert self.chosen
        autosaves = Autosaves(Path(self.chosen.run.folder))
        for note in autosaves.notes():
            if note.is_ours and note.step == self.chosen.step and self._is_ours(note.run):
                autosaves.set_aside(note.name)

    @property
    def slot(self) -> Slot | None:
        return self._loading.slot if self._loading else None

    def clear_up(self) -> None:
        """After the first step, by when the framework has read all."""
        if self._unpacked:
            self._peers.barrier(as_the_script=True)
            if self._peers.rank == 0:
                remove(self._unpacked)
                Autosaves(Path(self._run.folder)).remove_empty_home()

    def _is_ours(self, found: Run) -> bool:
        """Until a call has finished, a script has none to skip. So its first is the same, though in a dated folder."""
        run = self._run
        is_first_again = (found.job, found.call, found.model) == (run.job, 0, run.model) and run.call == 0
        return is_same_run(found, run) or (is_first_again and not self._has_finished_a_call)

    def _in_memory(self) -> _InMemory | None:
        held = None
        for slot in self._slots:
            if (header := slot.header()) and header.is_autosave and header.step == self._agent.resume_step:
                with suppress(OSError):
                    held = _InMemory(slot, header, packing.manifest_of(slot, header))
        if held and held.manifest.run.call < self._run.call:  # that call has had it
            held = None
        return None if self._peers.on_any_rank(held is None) else held

    def _look(self, folders: list[list[str]], named: Named | None) -> tuple[list[Note], bool, _Bar]:
        notes: list[Note] = []
        for folder in {self._run.folder}.union(*folders):
            autosaves = Autosaves(Path(folder))
            autosaves.commit_what_is_whole()
            notes += autosaves.notes(must_see=True)
        notes.sort(key=lambda note: note.step, reverse=True)
        return notes, bool(named and named.means_newest), _bar_of(named)

    def forget(self) -> None:
        for slot in self._slots if not self.is_for_later_call else ():
            slot.forget()

    def _from_memory(self, memory: _InMemory) -> str | None:
        """Any rank may read any file, so several nodes need a folder that they share."""
        peers, manifest, header = self._peers, memory.manifest, memory.header
        layout = packing.Layout(peers.everyones(manifest))
        files, is_one_node = layout.sizes(), self._agent.local_ranks == peers.size
        scratch = scratch_for(peers, self._run.job, sum(files.values())) if is_one_node else None
        try:
            folder = scratch / "restored" if scratch else peers.from_first(Autosaves(Path(self._run.folder)).make_room)
        except OSError as error:
            self._say(f"WARNING: cannot resume from step {manifest.step} in memory: {error}")
            return None
        self._unpacked, problem = folder, self._unpack(memory.slot, layout, folder)

        def is_complete() -> bool:
            names_in(folder)
            found = packing.files_in(folder, manifest.name) | packing.files_in(folder, packing.BESIDE)
            return {path: it.st_size for path, it in found.items()} == files

        if peers.on_any_rank(bool(problem)) or not self._all_find(is_complete):
            self._say(
                f"WARNING: cannot resume from step {manifest.step} in memory: {problem or 'not all nodes get it'}"
            )
            return None
        memory.slot.seal(replace(header, unfinished_loads=header.unfinished_loads + 1))
        self._loading, self.offset, self.unsaved_s = memory, header.step - manifest.step, header.unsaved_s
        words, path, beside = f"step {manifest.step} in memory", folder / manifest.name, folder / packing.BESIDE
        self.chosen = Chosen(
            words, manifest.step, path, beside, manifest.run, manifest.facts, memory.slot.later_steps()
        )
        self._report(Report(resumed_from=words, saved_at=header.taken_at))
        return str(path)

    def _unpack(self, slot: Slot, layout: packing.Layout, folder: Path) -> str:
        """Each rank writes its own files, and is sent the blobs that others hold. Returns what went wrong."""
        rank, problem, memory = self._peers.rank, "", mmap.mmap(slot.fd, 0)
        for path, (writer, pieces) in layout.files.items():
            parts = (part for piece in pieces for part in self._parts_of(piece, writer, layout, memory))
            if writer == rank:
                try:
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    with open(folder / path, "xb") as file:
                        file.writelines(parts)
                except OSError as error:
                    problem = str(error)
            for _ in parts:  # the others wait for our blobs, or to hand over theirs, whatever has happened
                pass
        return problem

    def _parts_of(
        self, piece: tuple[bytes, str], writer: int, layout: packing.Layout, memory: mmap.mmap
    ) -> Iterator[bytes | memoryview]:
        data, blob = piece
        holder, offset, size_bytes = layout.blobs.get(blob, (writer, 0, 0))
        yield data
        if size_bytes and self._peers.rank in (writer, holder):
            if self._peers.rank == holder:
                numbers = view(memory, offset, torch.uint8, torch.Size([size_bytes]))
            else:
                numbers = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
            if writer != holder:
                self._peers.send(numbers, holder, writer)
            yield as_buffer(numbers)

    def _all_see(self, note: Note) -> bool:
        return self._all_find(lambda: Autosaves(Path(note.run.folder)).is_intact(note))

    def _all_find(self, condition: Callable[[], bool]) -> bool:
        """A mount may lag."""
        deadline, is_found = time.monotonic() + _LAG_S, False
        while not is_found and time.monotonic() < deadline:
            with suppress(OSError):
                is_found = condition()
            time.sleep(0 if is_found else _POLL_S)
        return not self._peers.on_any_rank(not is_found)

    def _from_disk(self, note: Note) -> str:
        self._report(Report(resumed_from=note.name, saved_at=note.saved_at))
        folder = Path(note.run.folder)
        facts = note.facts[self._peers.rank] if note.world_size == self._peers.size == len(note.facts) else None
        self.chosen = Chosen(
            note.name, note.step, folder / note.name, Autosaves(folder).beside(note.name), note.run, facts
        )
        if note.world_size != self._peers.size:
            self._say(
                f"WARNING: {note.name} is from a world of {note.world_size}, and this one is of {self._peers.size}, "
                "so samples of this epoch may be skipped or repeated"
            )
        return os.path.join(note.run.folder, note.name)

    def _without_any(self, notes: list[Note]) -> str | None:
        if start := os.fsdecode(self._agent.start_from):
            return None if start == "none" or self._run.call else start
        if note := next((note for note in notes if note.run.call == self._run.call), None):
            self._say_not_resuming(note)
        return None

    def _say_not_resuming(self, note: Note) -> None:
        path, why = os.path.join(note.run.folder, note.name), differences(note.run, self._run)
        self._say(
            f"not resuming from {path}, {f'an unfinished run with {why}' if why else 'which cannot be used here'}; "
            f"to use it, add --checkpoint-dir={note.run.folder} --resume-from={path}"
        )

    def _say(self, text: str) -> None:
        if self._peers.rank == 0:
            tell_agent(0, Report(say=text))

    def _report(self, report: Report) -> None:
        if self._peers.rank == self._agent.first_rank:
            tell_agent(self._peers.rank, report)
