"""Which changes to a dataset count as state that a worker would take with it."""

import functools
import itertools
import logging
import random

import numpy
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ftrun.worker.saving.dataset_numbers import DatasetNumbers

CALLS, TOTALS, UNUSED_BY_THE_DATASET = 0, {"calls": 0}, itertools.count()


def count_globally():
    global CALLS
    CALLS += 1
    TOTALS["calls"] += 0


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


class Slotted:
    __slots__ = ("calls",)


class Rows(Dataset):
    made = 0

    def __init__(self):
        self.scale, self.missing, self.seen, self.names = 1.0, float("nan"), [], ["a"] * 300_000
        self.visits, self.totals, self.weights = numpy.zeros(12), {"a": {"calls": 0}}, torch.ones(3)
        self.cache, self.rows, self.file, self.is_open = {}, [None] * 3, None, False
        self.transforms = [functools.partial(counter()), count_globally]
        self.draw, self.choose = functools.partial(random.Random(0).choice), random.choice
        self.slotted, self.log = Slotted(), logging.getLogger("rows")

    def __len__(self):
        return 12


STATE = [
    "rows.scale *= 0.99",
    "rows.calls = 1",
    "rows.phase = 'hard'",
    "Rows.made += 1",
    "rows.seen.append('a')",
    "rows.seen = [*rows.seen, 'a']",
    "rows.names.pop()",
    "rows.visits[7] += 1",
    "rows.totals['a']['calls'] += 1",
    "rows.weights.mul_(2)",
    "rows.transforms[0]()",
    "rows.transforms[1]()",
    "TOTALS['calls'] += 1",
    "rows.slotted.calls = 1",
    "rows.turns = itertools.cycle('ab')",
    "rows.draw('ab')",
    "rows.generator = numpy.random.default_rng(0)",
]
NO_STATE = [
    "pass",
    "rows.pid = __import__('os').getpid()",
    "rows.cache[3] = [101, 7, 102]",
    "rows.choose('ab')",
    "rows.cache[3] = torch.ones(2), 7",
    "rows.rows[1] = torch.ones(2), 7",
    "rows.file, rows.is_open = object(), True",
    "rows.log.calls = getattr(rows.log, 'calls', 0) + 1",
]


@pytest.mark.parametrize("change", STATE + NO_STATE)
def test_it_is_seen_through_wrappers_if_it_is_state(change):
    rows = Rows()
    numbers = DatasetNumbers([ConcatDataset([Subset(rows, range(3))])])
    exec(change, globals() | {"rows": rows, "itertools": itertools})
    assert numbers.have_changed() == (change in STATE)
