"""Whether a resume under a framework notices that its dataset lacks what the script had made of it."""

import argparse
import collections
import functools
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from ftrun.worker.saving.dataset_facts import digest_of_contents
from ftrun.worker.saving.dataset_watch import DatasetWatch
from ftrun.worker.saving.entropy import differs_by_itself


class Rows(Dataset):
    def __init__(self):
        self.scale, self.mixes, self.phase, self.weights, self.easy = 1.0, True, "easy", torch.ones(3), [1, 2]
        self.made_at, self.turns, self.model = os.urandom(8).hex(), iter("ab"), Model()
        self.config, self.args = {"language": "en"}, argparse.Namespace(size=1)
        self.mask, self.order, self.cache = torch.ones(1000), list(range(50_000)), {}
        self.transform, self.is_ready = torch.nn.ReLU(), False
        self.transforms = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Upsample((8, 8)))
        self.cut, self.extras = functools.partial(torch.clamp, max=1), {"augment": None}
        self.labels = torch.zeros(1 << 19)
        self.files, self.samples = [f"{n}.png" for n in range(250_000)], [(Path(str(n)), 0) for n in range(300)]
        self.records = [argparse.Namespace(label=0) for _ in range(400)]
        self.table = [
            {"tokens": [1, 2, 3], "mask": torch.ones(3), "label": 0, "sound": numpy.ones(2)} for _ in range(400)
        ]

    def __getitem__(self, index):
        self.is_ready = True
        return torch.rand(1)

    def __len__(self):
        return 12


class Model:
    loss = 0.0


class Process:
    """A rank that has set up its dataset and begun an epoch."""

    def __init__(self, workers=0):
        self.rows, self.said, self._workers = Rows(), [], workers
        self.sampler, self.rows.noise = WeightedRandomSampler(torch.ones(6), 6), multiprocessing.Value("d")
        self.watch = DatasetWatch(self.said.append, self.said.append)
        self.watch.left_out = [self.rows.model]
        self.begin_epoch()

    def begin_epoch(self):
        self.loader = DataLoader(Subset(self.rows, range(6)), sampler=self.sampler, num_workers=self._workers)
        self.watch.begin_pass("loader", self.loader, has_counted=False)


CHANGES = [
    "rows.scale = 2.0",
    "rows.scale = None",
    "rows.mixes = False",
    "rows.phase = 'hard'",
    "rows.weights = rows.weights * 2",
    "rows.mask[1:20] = 5",
    "rows.easy.pop()",
    "rows.easy = [2, 3]",
    "rows.order.reverse()",
    "rows.config['language'] = 'de'",
    "rows.args.size = 2",
    "rows.transform = lambda row: row",
    "rows.transform = abs",
    "rows.transforms[0].p = 0.5",
    "rows.transforms[1].size = 16, 16",
    "rows.transforms.append(type(rows.transform)())",
    "rows.cut.keywords['max'] = 2",
    "rows.extras['augment'] = abs",
    "rows.labels = rows.labels + 1",
    "rows.labels[77] = 1",
    "rows.files[123_456] = 'other.png'",
    "rows.files = rows.files[::-1]",
    "rows.samples[299] = rows.samples[0]",
    "rows.table[50]['tokens'][1] = 7",
    "rows.table[50]['mask'].data[1] = 7",
    "rows.table[50]['sound'][1] = 7",
    "rows.table[98]['label'] = 1",
    "rows.table[350]['tokens'][1] = 7",
    "rows.table[350]['mask'][1] = 7",
    "rows.table[350]['sound'][1] = 7",
    "rows.table[350]['label'] = 1",
    "rows.table[350] = rows.table[350] | {'mask': rows.weights * 2}",
    "rows.records[350].label = 1",
    "rows.table.pop()",
    "rows.noise.value = 0.2",
    "sampler.weights = sampler.weights.cumsum(0)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_missed_until_the_script_has_made_it_again(change):
    first, resumed = Process(), Process()
    exec(change, dict(vars(first)))
    first.begin_epoch()
    assert not first.watch.can_save(is_within_an_epoch=False) and first.watch.can_save(is_within_an_epoch=True)
    assert not resumed.watch.has_all(first.watch.changes)
    exec(change, dict(vars(resumed)))
    assert resumed.watch.has_all(first.watch.changes)
    assert resumed.watch.can_save(True) and not Process().watch.has_all(resumed.watch.changes)


def test_a_list_that_is_made_anew_is_compared_by_its_texts():
    first, resumed = Process(), Process()
    first.rows.files = [f"{n}.png" for n in range(250_000)]
    first.rows.files[4000], resumed.rows.files[4000] = "one.png", "another.png"
    assert first.watch.can_save(True) and not resumed.watch.has_all(first.watch.changes)
    resumed.rows.files[4000] = "one.png"
    assert resumed.watch.has_all(first.watch.changes)


def test_rows_that_are_made_anew_with_the_same_numbers_are_no_change():
    process = Process()
    process.rows.table = Rows().table
    assert process.watch.can_save(is_within_an_epoch=False) and not process.watch.changes


def test_looking_at_rows_of_defaultdicts_adds_nothing_to_them():
    rows = [collections.defaultdict(int, label=0) for _ in range(400)]
    rows[0]["weight"] = 2
    watch = DatasetWatch(print, print)
    watch.watch_for_evaluation(rows)
    assert watch.can_save(True) and not watch.changes and rows[1] == {"label": 0}
    rows[350]["label"] = 1
    assert watch.can_save(True) and watch.changes


def test_what_has_replaced_a_list_of_samples_is_compared():
    first, resumed = Process(), Process()
    first.rows.table, resumed.rows.table = Subset(first.rows.table, [1, 2]), Subset(resumed.rows.table, [3, 4])
    assert first.watch.can_save(True) and not resumed.watch.has_all(first.watch.changes)
    resumed.rows.table.indices = [1, 2]
    assert resumed.watch.has_all(first.watch.changes)


@pytest.mark.parametrize(("indices", "is_alike"), [([1, 2], True), ([2, 1], False)])
def test_a_validation_loader_that_is_made_while_training_is_compared_in_whole(indices, is_alike):
    first, resumed = Process(), Process()
    for process, own in (first, [1, 2]), (resumed, indices):
        process.validation = DataLoader(process.rows, sampler=own)
        process.watch.watch_validation_loaders([process.validation], [process.rows], are_late=True)
    assert first.watch.can_save(is_within_an_epoch=False)
    assert resumed.watch.has_all(first.watch.changes) == is_alike


def test_workers_are_not_behind_a_number_that_they_share():
    process = Process(workers=2)
    process.rows.noise.value = 0.5
    assert process.watch.can_save(is_within_an_epoch=True) and process.watch.changes and not process.said


def test_neither_the_frameworks_own_objects_nor_cached_samples_count():
    process = Process(workers=1)
    process.rows.model.loss, process.rows.cache[3] = 3.0, (torch.ones(2), 7)
    process.rows.table[3]["image"] = torch.ones(2)
    assert process.watch.can_save(True) and process.watch.can_save(False)


def test_a_change_to_a_librarys_dataset_counts():
    class Table:  # as one of Hugging Face's, which is no Dataset of torch's
        __module__ = "argparse"

    table, watch = Table(), DatasetWatch(print, print)
    table._format = {}
    watch.watch("loader", loader := DataLoader(table))
    assert watch.can_save(False)
    loader.dataset._format = {"transform": abs}
    assert not watch.can_save(False)


def test_a_large_tensor_is_known_by_its_numbers_and_not_by_how_often_it_was_filled():
    first, resumed = Process(), Process()
    for epoch in range(3):
        first.rows.labels.fill_(epoch), first.begin_epoch()
    resumed.rows.labels.fill_(2)
    assert first.watch.can_save(True) and first.watch.changes and resumed.watch.has_all(first.watch.changes)


def test_a_loader_stays_the_same_one_when_its_length_changes():
    process = Process(workers=1)
    process.loader.dataset.indices = [0, 1, 2]
    process.watch.begin_pass("a shorter loader", process.loader, has_counted=False)
    assert process.watch.can_save(True) and not process.said


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_evaluation_neither_stops_the_snapshots_nor_fails_a_resume(is_shared):
    first, resumed = Process(workers=1), Process(workers=1)
    for process in first, resumed:
        process.held_out = process.rows if is_shared else Rows()
        process.watch.left_out.append(process.held_out.model)
        process.watch.watch_for_evaluation(process.held_out)
    with first.watch.evaluating():
        first.watch.begin_pass("evaluation", loader := DataLoader(first.held_out, num_workers=1), has_counted=False)
        loader.dataset[0]  # which sets it up
    for process in first, resumed:
        process.rows.scale = 2.0
        process.begin_epoch()
    assert first.watch.can_save(True) and resumed.watch.has_all(first.watch.changes) and not first.said
    first.held_out.phase = "hard"
    first.watch.can_save(True)
    assert not resumed.watch.has_all(first.watch.changes)


def test_a_set_up_that_a_look_at_a_sample_has_caused_is_made_again():
    first, resumed = Process(workers=1), Process(workers=1)
    first.rows[3], first.begin_epoch()
    state = torch.get_rng_state()
    assert first.watch.can_save(True) and first.watch.changes and resumed.watch.has_all(first.watch.changes)
    assert resumed.watch.can_save(True) and torch.equal(state, torch.get_rng_state())


def test_no_snapshot_is_taken_while_workers_have_an_older_dataset():
    process = Process(workers=1)
    process.rows.scale = 2.0
    assert not process.watch.can_save(True) and not process.watch.can_save(True) and len(process.said) == 1
    process.begin_epoch()
    assert process.watch.can_save(True)


def test_only_entropy_excuses_a_batch_that_differs():
    counter = iter(range(9))
    assert not differs_by_itself(lambda: next(counter), []) and next(counter) == 0
    assert not differs_by_itself(lambda: 1 // 0, [])
    assert differs_by_itself(lambda: int.from_bytes(os.urandom(8), "big"), [Rows()])


def test_what_copies_of_a_process_share_is_no_entropy_and_stays_as_it_was():
    calls = multiprocessing.Value("i")

    def count():
        calls.value += 1
        return calls.value

    assert not differs_by_itself(count, [calls]) and calls.value == 0
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"abcdef"), file.seek(3)
        assert not differs_by_itself(lambda: file.read(1)[0], [file]) and file.tell() == 3


@pytest.mark.parametrize(
    ("change", "is_alike"),
    [("rows.made_at = '/tmp/other'", True), ("rows.table[350]['label'] = 1", False), ("rows.labels[77] = 1", False)],
)
def test_the_contents_of_a_dataset_are_its_numbers(change, is_alike):
    rows = Rows()
    exec(change, {"rows": rows})
    assert (digest_of_contents(rows, []) == digest_of_contents(Rows(), [])) == is_alike
