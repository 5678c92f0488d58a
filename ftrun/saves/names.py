"""What a name says: its place in a series, the rank that wrote it, and how much it sounds like a checkpoint.

For a save that ftrun has seen, a name decides only which of its paths the script is given. It decides more for files
that were there before the job, since nothing else is known of those.
"""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

HOME = ".ftrun"  # ftrun's own folder among the checkpoints
ACCELERATES_FOLDER = "checkpoints"  # inside its project folder
SURE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
SUFFIXES = (*SURE_SUFFIXES, ".bin", ".pkl", ".tar")
DCP_SUFFIXES = (".distcp", ".metadata")
TENSOR_SUFFIXES = (*SUFFIXES, *DCP_SUFFIXES)
DEEPEST = 3  # a file lies no deeper than this in a save's folder

_STEP = "steps?|iterations?|iters?|it|updates?|ba|batch|consumed_samples"
_COUNTER = re.compile(
    rf"(?<![a-z])(?:(epochs?|ep|e)|(?:global)?(?:{_STEP}))[-_=. ]?(\d{{1,18}})(?:\.0(?!\d))?(k(?![a-z]))?"
)
_SCALED = re.compile(rf"(?<![a-z])((?:{_STEP})[-_=. ]?)(\d{{1,9}}(?:\.\d{{1,3}})?)([km])(?![a-z])")
_BARE_NUMBER = re.compile(r"(?:(?<![a-z\d])|(?<=ckpt)|(?<=point)|(?<=model)|(?<=shot))(\d{1,18})(k?)(?![a-z\d])")
_RANK = re.compile(r"(?<!lora_)(?<![mted]p_)(rank[-_=]?|shard[-_]?|gpu[-_]?|rng_state_|random_states_)(\d{1,7})")
_SHARD = re.compile(r"(\d{1,7})-of-(\d{1,7})")
_VERSION = re.compile(r"-v(\d{1,9})$")
# A loss, a learning rate, a date or a count of tokens: it varies from save to save, and does not put them in order.
_MEASURE = re.compile(
    r"(?<!samples=)(?<!\d)(?:(?<=[=_])-)?(?:\d+\.\d+(?:e[-+]?\d+)?|(?<![a-z])\d+e-\d+)"
    r"|(?:(?<=loss)|(?<=acc)|(?<=ppl)|(?<=score))[-_=]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
)
_UNCOUNTED = re.compile(r"\d{4}-\d\d-\d\d(?:[-_t:]\d\d){0,3}|\d{6,}|(?<==)\d+|(?<=tokens)[-_]?\d+[kmb]?")

_CHECKPOINT = re.compile(r"ckpt|checkpoint|chkpt|snapshot|model|weights|state|(?<![a-z])(net|save)(?![a-z])")
_ONLY_PROGRESS = re.compile(r"([^a-z]*(global_?)?(epoch|step|iter(ation)?|rank))+[^a-z]*")
_RESUMABLE = re.compile(r"snapshot|checkpoint|ckpt(?!$)|chkpt|resume|^ckpt$")
_OUTPUT = re.compile(
    r"(?<![a-z])(bak|backup|pretrained|init|samples?|preds?|predictions?|emb(ed\w*)?|features?|feats|data|dataset|cache"
    r"|logits|activations|grads?|stats|metrics|results?|outputs?|logs?|images?|tokens|eval|export)(?![a-z=])"
)
_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")
_EXTRA = re.compile(r"best|(?<![a-z])(final|ema)(?![a-z])")
_OPTIMIZER = re.compile(r"optim|(?<![a-z])opt(?![a-z]|[-_]?(\d+|~)[mb](?![a-z]))")  # opt-125m is a model
_COMPANION = re.compile(r"sched|scaler|loader|sampler|(?<![a-z])(rng|random|meta|extra|trainer)(?![a-z])")
_DRAFT = re.compile(
    r"(?i)^[._]?(tmp|temp|partial|staging)(?:[-_.]|$)|[-_.](tmp|partial|incomplete)(?![a-z-])\w*"
    r"|[-_.](temp|part)(?![a-z-]|[_=]?\d)"  # with a number, these are a temperature and a shard
)
_RUN = re.compile(r"(?i)run|exp|seed|trial|fold|version|job|stage|^[\d_:-]+$|20\d\d[-_]?[01]\d[-_]?[0-3]\d")
_LOG = re.compile(r"\.(log|out|err|lock|db|sqlite|wandb)$|tfevents|/wandb/|/mlruns/")


@dataclass(frozen=True, slots=True)
class Name:
    """What `parse` reads from the name of a file or a folder."""

    series: str  # the name with all that varies taken out
    order: tuple[int, ...]
    has_counter: bool  # its number is called an epoch or a step
    step: int | None  # unless its only number is called an epoch
    version: int  # Lightning's "-v1" for a name that was taken
    rank: int | None
    shards: int | None  # the N of "1-of-N"
    says_checkpoint: bool
    says_resumable: bool  # more than that: model.pt may be an export
    is_last: bool
    is_output: bool  # something else that a training run saves
    is_extra: bool  # the best, the final or the averaged weights
    is_optimizer: bool
    is_companion: bool  # optimizer, scheduler and the like: never a checkpoint by itself


@functools.lru_cache(maxsize=1 << 15)
def parse(path: str) -> Name:
    """Read a name such as epoch=3-step=400.ckpt for its series, its place in that, and what it says it holds."""
    folder, name = os.path.split(path.lower())
    # Lightning's file name with a metric called val/loss in it is a folder, epoch=3-val, and a file.
    text = f"{os.path.basename(folder)}_{name}" if is_split_name(path) else name
    suffix = max((suffix for suffix in SUFFIXES if text.endswith(suffix)), key=len, default="")
    text = text.removesuffix(suffix)
    text = _SCALED.sub(lambda found: f"{found[1]}{float(found[2]) * (1e3 if found[3] == 'k' else 1e6):.0f}", text)
    version, rank, shard = _VERSION.search(text), _RANK.search(text), _SHARD.search(text)
    text = _MEASURE.sub("~", _SHARD.sub("*", _RANK.sub(r"\1*", _VERSION.sub("", text))))
    if counters := sorted(_COUNTER.findall(text), key=lambda found: not found[0]):  # the epoch comes first
        order = tuple(_number(digits, k) for _, digits, k in counters)
        text = _UNCOUNTED.sub("~", _COUNTER.sub(lambda found: found[0][: found.start(2) - found.start()] + "#", text))
    else:
        order = tuple(_number(digits, k) for digits, k in _BARE_NUMBER.findall(text))
        text = _BARE_NUMBER.sub("#", text)
    says_checkpoint = bool(_CHECKPOINT.search(text + suffix) or _ONLY_PROGRESS.fullmatch(text))
    # "ckpt_epoch3_eval_loss0.1" is a checkpoint all the same.
    is_output = bool(_OUTPUT.search(re.sub("data.?loader|consumed_samples", "", text))) and not (
        says_checkpoint and "~" in text
    )
    is_last, is_optimizer = not order and bool(_LAST.search(text)), bool(_OPTIMIZER.search(text))
    steps = [_number(digits, k) for epoch, digits, k in counters if not epoch] if counters else order[-1:]
    return Name(
        series=(text.removesuffix("-last") if order else text) + suffix,  # NeMo marks its newest so
        order=order,
        has_counter=bool(counters),
        step=steps[0] if steps else None,
        version=int(version[1]) if version else 0,
        rank=int(rank[2]) if rank else None,
        shards=int(shard[2]) if shard else None,
        says_checkpoint=says_checkpoint and not is_output,
        says_resumable=(is_last or bool(_RESUMABLE.search(text) or (says_checkpoint and order))) and not is_output,
        is_last=is_last,
        is_output=is_output,
        is_extra=bool(_EXTRA.search(text)),
        is_optimizer=is_optimizer,
        is_companion=is_optimizer or bool(_COMPANION.search(text)),
    )


def _number(digits: str, thousands: str) -> int:
    return int(digits) * (1000 if thousands else 1)


def is_split_name(path: str) -> bool:
    """Whether this is one Lightning file name that a slash in a metric's name has split into a folder and a file."""
    folder = os.path.basename(os.path.dirname(path))
    return path.endswith(".ckpt") and "=" in folder and not folder.endswith(".ckpt") and parse(folder).has_counter


def holds_state(name: str) -> bool:
    """Whether a resume is sure to need this file of a checkpoint's folder, unlike pending.bin or samples.pt."""
    parsed = parse(os.path.basename(name))
    if name.endswith((*DCP_SUFFIXES, "trainer_state.json")):
        return True
    is_likely = name.endswith(SURE_SUFFIXES) or parsed.says_checkpoint or parsed.is_companion
    return name.endswith(SUFFIXES) and is_likely and not parsed.is_output


def is_one_save(folder: str) -> bool:
    """Whether the folder is named as a single save. checkpoints/ holds many, and so does the folder of a whole run."""
    name, parsed = os.path.basename(folder).lower(), parse(os.path.basename(folder))
    is_numbered = parsed.has_counter and (parsed.says_checkpoint or "=" in name)
    return is_numbered or bool(
        re.fullmatch(r"(checkpoint|ckpt|chkpt|snapshot|save|model|state)[-_]?\d+|.*\.ckpt|la(te)?st", name)
    )


def is_run(folder: str) -> bool:
    """Whether the folder is named as a whole run, by a word such as "run" or "seed", or by a date or an id."""
    return bool(_RUN.search(os.path.basename(folder))) and not is_one_save(folder)


@functools.lru_cache(maxsize=1 << 15)
def is_draft(path: str) -> bool:
    """Whether this is a temporary name, which the script changes once the file or the save's folder is complete."""
    real_names = ((name, _DRAFT.sub("", name).lstrip(".")) for name in map(os.path.basename, parents(path)))
    is_in_a_draft = not parse(path).has_counter and any(
        real != name and (is_one_save(real) or (parse(real).order and not is_run(real))) for name, real in real_names
    )
    name = os.path.basename(path)
    return is_in_a_draft or bool(_DRAFT.search(name) or re.match(r"\.?tmp\w{6}", name))


def is_log(path: str) -> bool:
    return bool(_LOG.search(path))


def is_best(path: str, folder: str) -> bool:
    return "best" in path[len(folder) :].lower()


def has_rank(path: str, rank: int) -> bool:
    """Whether the file's name has a rank's number in it."""
    return parse(path).rank is not None or bool(re.search(rf"[-_.]0*{rank}\.[a-z.]+$", path))


def are_two_saves(entry: str, other: str) -> bool:
    """Whether these two names belong to different saves, and not to two parts of one."""
    one, two = parse(entry), parse(other)
    if entry == other or not (one.order and two.order):
        return False
    return one.order != two.order or (one.series == two.series and "*" not in one.series)


def lies_in(path: str, place: str) -> bool:
    return path == place or path.startswith(os.path.join(place, ""))


def parents(path: str) -> list[str]:
    """The folders that could be the save that this file is in, the innermost first."""
    return [place for depth in range(1, DEEPEST + 1) if (place := path.rsplit("/", depth)[0])]


@dataclass(frozen=True)
class Naming:
    """How a job's saves are named: its --checkpoint-dir and --checkpoint-pattern, if it has them."""

    root: str = ""
    pattern: str = ""

    @property
    def segments(self) -> list[str]:
        return [segment for segment in self.pattern.split("/") if segment not in ("", ".")]

    def is_inside(self, path: str) -> bool:
        return bool(self.root) and path != self.root and lies_in(path, self.root)

    def match(self, path: str) -> str | None:
        """The entry that the pattern names, if this file is or lies in one."""
        steps = os.path.relpath(path, self.root).split("/")[: len(self.segments)] if self.is_inside(path) else []
        is_match = steps and len(steps) == len(self.segments) and all(map(fnmatch.fnmatchcase, steps, self.segments))
        return os.path.join(self.root, *steps) if is_match else None

    def admits(self, entry: str) -> bool:
        """Whether --checkpoint-pattern allows this entry. Without a pattern, any entry is allowed."""
        return not self.pattern or self.match(entry) == entry

    def names_state(self, path: str) -> bool:
        """Whether the name says that this file is training state.

        It is asked where the contents have not shown that.
        """
        entry, name = self.entry_of(path), parse(path)
        if self.match(path) == path or (entry != path and holds_state(path)):
            return True
        return path.endswith(SUFFIXES) and (
            name.says_checkpoint
            or name.says_resumable
            or name.is_companion
            or (name.has_counter and not name.is_output)
        )

    def entry_of(self, path: str, is_in_one_save: bool = False, company: int = 1) -> str:
        """The save's entry that this file belongs to: the file itself, or the folder that is the save.

        `company` is how many state files have been written in the file's folder.
        """
        folders = [it for it in parents(path) if self.is_inside(it) or not self.is_inside(path)]
        if match := self.match(path):
            return match
        if not folders or (path.endswith(".ckpt") and not folders[0].endswith(".ckpt")):
            return path
        if (saves := list(filter(is_one_save, folders))) and not parse(path).has_counter:
            return saves[-1]
        # For two files in gpt_500/, or in any folder under --checkpoint-dir, unless they have numbers of their own.
        is_likely = company > 1 and not parse(path).order and (parse(folders[0]).order or self.is_inside(path))
        is_folder = path.endswith(DCP_SUFFIXES) or ((is_in_one_save or is_likely) and not is_run(folders[0]))
        return folders[0] if is_folder else path

    def folder_of(self, entry: str) -> str:
        """The checkpoint folder that this entry belongs to, which is also where ftrun keeps its notes on it."""
        if self.is_inside(entry):
            return self.root
        folder = os.path.dirname(entry)
        is_accelerates = os.path.basename(folder) == ACCELERATES_FOLDER and parse(entry).series == "checkpoint_#"
        return os.path.dirname(folder) if is_accelerates or is_split_name(entry) else folder

    def may_resume_from(self, entry: str, has_optimizer: bool, has_trained: bool) -> bool:
        """Whether a save under this name is a checkpoint, and not an export.

        Before its first step, a script also writes the weights that it has downloaded or converted.
        """
        if self.pattern:
            return self.match(entry) == entry
        name = parse(entry)
        is_plausible = (has_trained or name.says_resumable or name.has_counter) and not (
            name.is_extra or name.is_companion
        )
        return has_optimizer or is_plausible

    def precedence(self, entry: str, holds: Collection[str]) -> tuple[bool, ...]:
        """A sort key for the entries of one save. The lowest is the one to resume from."""
        name = parse(entry)
        is_elsewhere = self.match(entry) != entry, not self.is_inside(entry)
        lacks = "weights" not in holds, name.is_companion, "optimizer" not in holds
        return *is_elsewhere, name.is_extra, *lacks, not name.order, not name.says_resumable
