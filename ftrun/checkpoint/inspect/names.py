"""What a name says: its place in a series, the rank that wrote it, and how much it sounds like a checkpoint."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass

SURE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
SUFFIXES = (*SURE_SUFFIXES, ".bin", ".pkl", ".tar")

_EPOCH = "epochs?|ep|e"
_STEP = "steps?|iterations?|iters?|it|updates?|ba|batch"
_COUNTER = re.compile(rf"(?<![a-z])(?:({_EPOCH})|(?:global)?(?:{_STEP}))[-_=. ]?(\d{{1,18}})(k(?![a-z]))?")
_SCALED = re.compile(rf"(?<![a-z])((?:{_STEP})[-_=. ]?)(\d{{1,9}}(?:\.\d{{1,3}})?)([km])(?![a-z])")
_FRACTION = re.compile(r"(?<![a-z])epoch[-_=]?~")
_BARE_NUMBER = re.compile(r"(?:(?<![a-z\d])|(?<=ckpt)|(?<=point)|(?<=model)|(?<=shot))(\d{1,18})(k?)(?![a-z\d])")
_NOT_OF_A_SUBGROUP = r"(?<!(?<![a-z])[mted]p_)(?<!(?<![a-z])[mted]p)(?<!expp_)(?<!lora_)(?<!lora-)(?<!lora)"
_RANK = re.compile(_NOT_OF_A_SUBGROUP + r"(rank[-_=]?|rng_state_|random_states_|^__(?=\d+\.metadata))(\d{1,7})")
_SHARD = re.compile(r"(\d{1,7})-of-(\d{1,7})")
_VERSION = re.compile(r"-v(\d{1,9})$")
_MEASURE = re.compile(
    r"(?:(?<=[=_])-)?(?:\d+\.\d+(?:e[-+]?\d+)?|(?<![a-z\d])\d+e-\d+)"
    r"|(?:(?<=loss)|(?<=acc)|(?<=ppl)|(?<=score))[-_=]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
)
_SAMPLES = re.compile(r"consumed_samples[-_=](\d{1,18})")  # NeMo's only counter within an epoch
_UNCOUNTED = re.compile(
    r"\d{4}-\d\d-\d\d(?:[-_t:]\d\d){0,3}|\d{6,}|(?<==)\d+|(?:(?<=tokens)|(?<=samples))[-_]?\d+[kmb]?"
)

_CHECKPOINT_WORDS = re.compile(r"ckpt|checkpoint|chkpt|snapshot|model|weights|state|(?<![a-z])(net|save)(?![a-z])")
_PROGRESS_WORDS = re.compile(r"epoch|step|iter|update")
_ONLY_PROGRESS = re.compile(r"([^a-z]*(global_?)?(epoch|step|iter(ation)?|rank))+[^a-z]*")
_OTHER_WORDS = re.compile(
    r"(?<![a-z])(best|final|tmp|temp|partial|bak|backup|pretrained|init|samples?|preds?|predictions?|emb(ed\w*)?"
    r"|features?|feats|data|dataset|cache|logits|activations|grads?|stats|metrics|results?|outputs?|logs?|images?"
    r"|tokens|eval|export)(?![a-z=])"
)
_OPTIMIZER = re.compile(r"optim|(?<![a-z])opt(?![a-z]|[-_]?(\d+|~)[mb](?![a-z]))")  # opt-125m is a model
_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")
_RESUMABLE = re.compile(r"snapshot|checkpoint|ckpt|chkpt|resume")
_COMPANION = re.compile(r"sched|scaler|loader|sampler|(?<![a-z])(ema|rng|random|meta|extra|trainer)(?![a-z])")


class Likelihood(enum.IntEnum):
    OTHER = 0  # something else that a training run saves
    UNKNOWN = 1
    PROGRESS = 2  # counts epochs or steps
    CHECKPOINT = 3


@dataclass(frozen=True, slots=True)
class Name:
    series: str  # the name with all that varies taken out
    order: tuple[int, ...]
    likelihood: Likelihood
    has_counter: bool  # its number is called an epoch or a step
    counts_steps: bool
    version: int  # Lightning's "-v1" for a name that was taken
    rank: int | None
    shards: int | None  # the N of "1-of-N"
    is_optimizer: bool
    is_companion: bool  # optimizer, scheduler and the like: never a checkpoint by itself

    @property
    def is_last(self) -> bool:
        return not self.order and bool(_LAST.search(self.series))

    @property
    def is_resumable(self) -> bool:
        """False for model.pt, which may be an export."""
        return bool(_LAST.search(self.series) or _RESUMABLE.search(self.series.removesuffix(".ckpt")))

    @property
    def is_best(self) -> bool:
        return self.likelihood is Likelihood.OTHER and "best" in self.series


@functools.lru_cache(maxsize=1 << 15)
def parse(name: str) -> Name:
    text = name.lower()
    suffix = max((suffix for suffix in SUFFIXES if text.endswith(suffix)), key=len, default="")
    text = text.removesuffix(suffix)
    version, rank, shard = _VERSION.search(text), _RANK.search(text), _SHARD.search(text)
    text = _VERSION.sub("", text) if version else text
    text = _RANK.sub(r"\1*", text) if rank else text
    text = _SHARD.sub("*", text) if shard else text
    text = _SCALED.sub(lambda found: f"{found[1]}{float(found[2]) * (1e3 if found[3] == 'k' else 1e6):.0f}", text)
    samples = _SAMPLES.search(text)
    text = _MEASURE.sub("~", text)
    counters = _COUNTER.findall(text)
    if counters:
        order = tuple(_number(digits, k) for epoch, digits, k in sorted(counters, key=lambda found: not found[0]))
        if samples and all(epoch for epoch, _, _ in counters):
            order += (int(samples[1]),)
        text = _UNCOUNTED.sub("~", _COUNTER.sub(lambda found: found[0][: found.start(2) - found.start()] + "#", text))
    else:
        order = tuple(_number(digits, k) for digits, k in _BARE_NUMBER.findall(text))
        text = _BARE_NUMBER.sub("#", text)
    likelihood, is_optimizer, is_companion = _meaning(text, suffix)
    return Name(
        series=text + suffix,
        order=order,
        likelihood=Likelihood.OTHER if not order and _FRACTION.search(text) else likelihood,
        has_counter=bool(counters),
        counts_steps=any(not epoch for epoch, _, _ in counters),
        version=int(version[1]) if version else 0,
        rank=int(rank[2]) if rank else None,
        shards=int(shard[2]) if shard else None,
        is_optimizer=is_optimizer,
        is_companion=is_companion,
    )


def _number(digits: str, thousands: str) -> int:
    return int(digits) * (1000 if thousands else 1)


@functools.lru_cache(maxsize=256)
def _meaning(text: str, suffix: str) -> tuple[Likelihood, bool, bool]:
    if _OTHER_WORDS.search(text) and not re.search("data.?loader", text):
        # "ckpt_epoch3_eval_loss0.1" is a checkpoint all the same, and so is a top-k file of Lightning's.
        is_measured = "~" in text and not re.search("best|tmp|temp", text) and _CHECKPOINT_WORDS.search(text + suffix)
        likelihood = Likelihood.CHECKPOINT if is_measured else Likelihood.OTHER
    elif _CHECKPOINT_WORDS.search(text + suffix) or _ONLY_PROGRESS.fullmatch(text):
        likelihood = Likelihood.CHECKPOINT
    elif _PROGRESS_WORDS.search(text) or not re.search("[a-z]", text.replace("rank", "")):
        likelihood = Likelihood.PROGRESS
    else:
        likelihood = Likelihood.UNKNOWN
    is_optimizer = bool(_OPTIMIZER.search(text))
    return likelihood, is_optimizer, is_optimizer or bool(_COMPANION.search(text))
