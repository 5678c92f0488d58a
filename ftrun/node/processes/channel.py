"""The agent's end of the private socket to the hook inside a rank. `ftrun.worker.hook.messages` has the same types."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ftrun.decoding import MALFORMED
from ftrun.ledger import Change

MAX_MESSAGE_BYTES = 128 * 1024

Count = Annotated[int, Meta(ge=0, le=2**31)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Name = Annotated[str, Meta(max_length=200, pattern=r"\A[^\x00]*\Z")]
FilePath = Annotated[str, Meta(max_length=4096, pattern=r"\A/[^\x00]*\Z")]


class Group(msgspec.Struct, frozen=True):
    """A process group that the rank is in, and how many collectives it has entered there."""

    name: Name
    size: Count
    entered: Count


class Blocked(msgspec.Struct, frozen=True):
    """A collective that has not returned."""

    group: Name
    sequence: Count
    operation: Name
    is_p2p: bool = False
    on_gpu: Literal["", "queued", "started"] = ""  # torch knows of the start only where its timing is on


class Saving(msgspec.Struct, frozen=True):
    """The state of the Checkpointer or of --autosave in a rank, as part of a Pulse."""

    on_request: bool = False
    is_held: bool = False  # it has saved as asked, and waits
    owes_sigterm: bool = False  # if one has come, the script has not heard of it
    step_s: Seconds = 0.0  # until a request is taken up
    save_s: Seconds = 0.0
    saving_s: Seconds = 0.0  # these three in all
    loading_s: Seconds = 0.0
    skipping_s: Seconds = 0.0


class Pulse(msgspec.Struct, frozen=True, tag="pulse"):
    """The probe's regular report."""

    groups: Annotated[tuple[Group, ...], Meta(max_length=64)] = ()
    completed: int = 0  # changes whenever a collective completes or a CUDA graph is replayed
    pending: bool = False
    nccl_pending: bool = False
    waiting: bool = False  # for its peers, and not for its own GPU as far as that shows
    has_torch: bool = False  # it has at least begun to import it
    uses_gpu: bool = False
    beats: int = 0  # calls of heartbeat()
    step: int | None = None
    steps: int = 0  # of any optimizer, and those calls
    ticks: int = 0  # one for each training step, though it may have several of those
    sees_loads: bool = False
    quiet_s: float = 0.0  # what is left of a declared quiet phase
    joined_at: float | None = None  # the time of its first collective
    first_step_at: float | None = None
    under_way: bool = False
    imported_at: float | None = None  # its latest import
    joining: bool = False  # inside init_process_group
    closing: bool = False  # inside destroy_process_group, for the whole world
    debugged: bool = False
    left: bool = False  # the script has ended, and only exit handlers run
    in_flight: str = ""  # the exception that the main thread is handling
    hung_up: bool = False  # it has destroyed its process groups
    handling_signal: bool = False  # the main thread is inside the script's SIGTERM handler
    nccl_aborts: bool = True
    blind: Name = ""  # what this torch does not let the probe see
    blocked: Annotated[tuple[Blocked, ...], Meta(max_length=64)] | None = None  # only when it was looked for
    answers: int = 0  # the number of the last question that it answered
    saving: Saving = Saving()
    framework: Name = ""  # that --autosave knows, while that is off
    cannot: Annotated[tuple[Name, ...], Meta(max_length=16)] = ()  # for lack of a private part of torch

    @property
    def place(self) -> tuple[int, int]:
        """A value that changes whenever the rank finishes a collective or a step."""
        return self.completed, self.steps


class Question(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the agent asks of a rank's probe. The answer is a Pulse."""

    number: int = 0
    inspect: bool = False  # which collectives is it blocked in?
    peer_failed: bool = False
    stacks: bool = False  # dump them
    record: str = ""  # write the flight record there
    record_for_analyser: str = ""  # and there, for torchfrtrace
    give_up: bool = False  # report the exception in flight as Raised
    recipe: bool = False
    hold_s: float = 0.0  # save at the next step, and then wait so long
    to_disk: bool = False
    ending: bool = False  # stop putting SIGTERM off


class Raised(msgspec.Struct, frozen=True, tag="raised"):
    """An exception that nobody caught, in the main thread."""

    summary: str
    traceback: str
    at: Annotated[float, Meta(ge=0, le=1e12)]
    cannot_start: bool = False
    failed_import: bool = False
    interrupted: bool = False
    raised_by: str = ""  # the place of a `raise` or an `assert` in the script's own code, if that is where it began
    steps: Count = 0  # that this process had completed
    steps_before: int | None = None
    collectives: Count = 0  # that it had entered
    files: tuple[str, ...] = ()  # that the code which raised it was working on


class Exiting(msgspec.Struct, frozen=True, tag="exiting"):
    """The main thread has ended with a code other than 0. A thread or an exit handler may keep the process alive."""

    code: Annotated[int, Meta(ge=1, le=255)]
    pid: Count  # not the rank's own under a wrapper script


class Loaded(msgspec.Struct, frozen=True, tag="loaded"):
    """The rank reads what may be training state."""

    path: str  # empty for state that comes from no file of its own


class Changing(Change, frozen=True, kw_only=True, tag="changing"):
    """The rank is about to do something to a file. If it has sent a pipe along, it waits for an Answer there."""

    has_fetched: bool = False  # it has used the network or copied a file, so this may be a download
    answer_fd: int = -1  # set by the channel


class Used(msgspec.Struct, frozen=True, tag="used"):
    """The rank runs a file of the user's, or reads one that may hold settings before it has trained."""

    path: FilePath
    kind: Literal["code", "settings"]
    crc: int
    is_own: bool = True  # it lies in the working folder, or beside the script


class Libraries(msgspec.Struct, frozen=True, tag="libraries"):
    """Installed or compiled files that the rank has loaded."""

    paths: tuple[FilePath, ...]


class Rewrites(msgspec.Struct, frozen=True, tag="rewrites"):
    """The rank changes or removes a file that may hold settings, or a whole folder."""

    path: FilePath


class Touched(msgspec.Struct, frozen=True, tag="touched"):
    """A rank that has not trained appends to a file, or writes one, or a numbered series, for the second time."""

    path: FilePath
    how: Literal["appends", "keeps writing"]
    size_bytes: int = 0  # before it appends


class Repeating(msgspec.Struct, frozen=True, tag="repeating"):
    """The rank waits to add to an earlier generation's results, until it has an Answer."""

    path: FilePath
    answer_fd: int = -1  # set by the channel


class Noted(msgspec.Struct, frozen=True, tag="noted"):
    """Something that bears on running the script again. `ftrun.agent.reruns` says what each means."""

    what: Literal["tests", "quit", "verdict", "input", "reads back", "spawns"]


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """The agent's reply to a Changing or a Repeating, for which the rank waits."""

    inode: int | None = None  # the file has been linked to a safe place, so the rank should give the name a new one
    folders: tuple[str, ...] = ()  # in which ftrun may keep something, so it must hear when the script lists one
    has_made_room: bool = False
    refused: bool = False


def answer(request: Changing | Repeating, reply: Answer | None = None) -> None:
    with suppress(OSError, ValueError), open(request.answer_fd, "wb", buffering=0) as pipe:
        os.set_blocking(request.answer_fd, False)
        pipe.write(msgspec.json.encode(reply or Answer()))


class Stepped(msgspec.Struct, frozen=True, tag="stepped"):
    """Sent at once after the first optimizer step or heartbeat, since the rank may not live until its next pulse."""


class Trained(msgspec.Struct, frozen=True, tag="trained"):
    """Under --rehearse: the record of one step, as `ftrun.snapshots.steps` has it."""

    packed: str


class Diverged(msgspec.Struct, frozen=True, tag="diverged"):
    """The weights are no longer finite, or the loss has stayed NaN under a GradScaler. Steps count in this process."""

    what: Literal["weights", "loss"]
    step: Count  # by which that was seen
    loss_step: Count | None = None  # of this rank's first loss that was not finite
    steps_before: int | None = None  # that earlier processes have made, if the rank can tell


class Spent(msgspec.Struct, frozen=True, tag="spent"):
    """A rank that raised has run its exit handlers, and has no file to flush."""


class Recipe(msgspec.Struct, frozen=True, tag="recipe"):
    """A rank's imports of the listed libraries. Only a standby looks inside."""

    entries: Count = 0
    packed: str = ""


class Orders(msgspec.Struct, frozen=True):
    """What a standby is told first."""

    title: str
    recipe: str  # if empty, it goes by the script's text
    left_out: tuple[str, ...]  # modules at which it stops
    changing: tuple[str, ...]  # variables that no preloaded module may read
    blocked: tuple[int, ...] = ()  # signals


class Wake(msgspec.Struct, frozen=True):
    """Makes a standby a rank."""

    env: dict[str, str | None]  # what differs from its own
    argv: tuple[str, ...]


class Parked(msgspec.Struct, frozen=True, tag="parked"):
    """A standby has done its imports, and waits to be woken."""

    modules: Count
    import_s: float
    libraries: tuple[Name, ...] = ()


class Unfit(msgspec.Struct, frozen=True, tag="unfit"):
    """A standby gives up, or starts again as a cold rank."""

    module: Name
    reason: str
    lasting: bool  # the same would happen in any generation
    entangled: bool = False  # it has met its peers, so it cannot start again alone, and waits


AboutReruns = Used | Libraries | Rewrites | Touched | Repeating | Noted
AboutTraining = Loaded | Changing | Stepped | Trained | Diverged
Message = Pulse | Raised | Exiting | Spent | Recipe | Parked | Unfit | AboutTraining | AboutReruns
_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Channel:
    """A socket pair to one rank or standby. `theirs` is passed to the process, and the agent listens on `ours`."""

    def __init__(self) -> None:
        self.ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.ours.setblocking(False)
        self._loop = asyncio.get_running_loop()

    def listen(self, on_message: Callable[[Message], None], on_refused: Callable[[str], None]) -> None:
        self._on_message, self._on_refused = on_message, on_refused
        self._loop.add_reader(self.ours, self.receive)

    def receive(self) -> None:
        """Handle the messages that are waiting, without blocking."""
        for _ in range(256):
            try:
                data, fds, _, _ = socket.recv_fds(self.ours, MAX_MESSAGE_BYTES, 1)
            except (BlockingIOError, ConnectionResetError):  # a reset is reported once, ahead of what is unread
                if self._readable():
                    continue
                return
            except OSError:
                return
            if not data:
                self._loop.remove_reader(self.ours)
                return
            try:
                message = _decoder.decode(data)
            except MALFORMED as error:
                self._on_refused(str(error)[:200])
            else:
                if fds and isinstance(message, Changing | Repeating):
                    os.set_inheritable(fds[0], False)
                    message = msgspec.structs.replace(message, answer_fd=fds.pop())
                self._on_message(message)
            for fd in fds:
                os.close(fd)

    def _readable(self) -> bool:
        with suppress(OSError):
            return bool(self.ours.recv(1, socket.MSG_PEEK))
        return False

    def send(self, question: Question) -> None:
        with suppress(OSError):  # a rank that is gone, or does not read, gives no answer
            self.ours.send(msgspec.json.encode(question))

    def close(self) -> None:
        if self.ours.fileno() >= 0:
            self._loop.remove_reader(self.ours)
        self.ours.close()
        self.theirs.close()
