"""Loops whose state is easy to miss. Each is stopped by SIGTERM, after which no step is trained twice to tell."""

import pytest
import torch
from support.stopping import run_and_stop, script, stopped_and_resumed

from ftrun.worker.saving.variables import settings_among

RESUMED = {
    "counts from its own save": """
        start = 0
        if os.path.exists("own.pt"):
            start, weights = torch.load("own.pt")
            model.load_state_dict(weights)
        for turn in range(12 - start):
            train(model(x) * (1 + (start + turn) / 10), start + turn)
            if start + turn == 4 and os.path.exists("stop"):
                torch.save((5, model.state_dict()), "own.pt")
    """,
    "counts on without end from its own save": """
        import itertools
        start = torch.load("own.pt")[0] if os.path.exists("own.pt") else 0
        for step in itertools.count(start):
            if step == 12:
                break
            train(model(x), step)
            if step == 4 and os.path.exists("stop"):
                torch.save((5, model.state_dict()), "own.pt")
    """,
    "keeps an average of more tensors than rows of data would be": """
        extra = torch.nn.ParameterList(torch.zeros(4) for _ in range(520))
        average = {number: it.detach().clone() for number, it in enumerate(extra)}
        for step in range(12):
            average[519].data.lerp_(model.bias.data, 0.5)
            train(model(x) - average[519], step)
    """,
    "makes two teachers share the weights' memory on the way": """
        first, second = (torch.nn.Linear(4, 4).requires_grad_(False) for _ in range(2))
        student = torch.nn.Linear(4, 4)
        optimizer.add_param_group({"params": student.parameters()})
        for step in range(12):
            if step == 3:
                first.weight.data = second.weight.data = student.weight.data
            train(model(x) + student(x) + first(x) - second(x) / 2, step)
    """,
    "adds to an array that has a stride of zero": """
        mean = torch.zeros(4).numpy()[None]
        for step in range(12):
            mean += 0.1
            train(model(x) - torch.tensor(mean), step)
    """,
    "adds a group to its optimizer": """
        late = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for epoch in range(4):
            if epoch == 1:
                optimizer.add_param_group({"params": [late]})
            for turn in range(3):
                train(model(x) * late, 3 * epoch + turn)
    """,
    "counts in memory that it shares with workers": """
        import multiprocessing
        scale = multiprocessing.Value("d", 1.0)
        for step in range(12):
            scale.value += 0.1
            train(model(x) * scale.value, step)
    """,
    "draws from a Sobol sequence beside a sparse matrix": """
        points, adjacency = torch.quasirandom.SobolEngine(4), torch.eye(12).to_sparse_csr()
        for step in range(12):
            train(adjacency @ model(points.draw(12)), step)
    """,
    "has compiled its optimizer's step": """
        optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1)), *model.parameters()])  # one is unused
        update = torch.compile(optimizer.step, backend="aot_eager")
        for step in range(12):
            optimizer.zero_grad(), model(x).square().mean().backward(), update()
            note("step", step=step)
            if step == 8 and os.path.exists("stop"):
                os.kill(os.getpid(), signal.SIGTERM)
    """,
    "reads from a generator that has bound a tool to a function": """
        import functools
        def rows():
            log = functools.partial(print, file=open(os.devnull, "w"))
            for row in x:
                yield log(row) or row
        for step, row in enumerate(rows()):
            train(model(row), step)
    """,
    "leaves each epoch of persistent workers early": """
        class Noisy(TensorDataset):
            __getitem__ = lambda self, index: x[index] + torch.randn(4)
        loader = DataLoader(Noisy(x), num_workers=2, persistent_workers=True)
        preview = next(iter(loader))
        for epoch in range(12):
            for batch in loader:
                if epoch < 10:  # so the second worker has told of no batch by the time of the stop
                    break
            train(model(batch), epoch)
    """,
    "evaluates with persistent workers that do not outlive the evaluation": """
        for step in range(12):
            train(model(x + torch.randn(4)), step)
            if step % 5 == 4:
                score = sum(model(it).sum().item() for it in DataLoader(x, 6, num_workers=1, persistent_workers=True))
    """,
    "goes on with the persistent workers of an iterator that the set-up has made": """
        class Noisy(TensorDataset):
            __getitem__ = lambda self, index: x[index] + torch.randn(4)
        class Noise(torch.utils.data.IterableDataset):
            __iter__ = lambda self: (torch.randn(4) for _ in range(99))
        loader = DataLoader(Noisy(x), num_workers=2, persistent_workers=True)
        stream = DataLoader(Noise(), num_workers=1, persistent_workers=True)
        batches, noise = iter(loader), iter(stream)
        for step in range(12):
            batches = iter(loader) if step == 10 else batches
            train(model(next(batches) + next(noise)), step)
    """,
    "draws in its workers from generators that its dataset does not hold": """
        import numpy
        rng = numpy.random.default_rng(0)
        class Noisy(TensorDataset):
            __getitem__ = lambda self, index: x[index] + rng.random()
        class Masking:
            generator = None
            def __call__(self, rows):
                self.generator = self.generator or torch.Generator().manual_seed(3)
                return torch.stack(rows) * torch.rand(4, generator=self.generator)
        noisy, masked = DataLoader(Noisy(x), num_workers=1), DataLoader(x, num_workers=1, collate_fn=Masking())
        for step, (one, other) in enumerate(zip(noisy, masked)):
            train(model(one + other), step)
    """,
    "makes a loader in each epoch": """
        for epoch in range(2):
            for turn, (batch,) in enumerate(DataLoader(TensorDataset(x + torch.randn(12, 4)), 2, shuffle=True)):
                train(model(batch), 6 * epoch + turn)
    """,
}
PSEUDO_LABELS = """
    for epoch in range(2):
        labels = model(x).detach().roll(1, 1)
        labels[:6] = 0
        for turn, (batch, label) in enumerate(DataLoader(TensorDataset(x, labels), 2)):
            train(model(batch) - label, 6 * epoch + turn)
"""


@pytest.mark.parametrize("name", RESUMED)
def test_it_goes_on_as_an_undisturbed_run(job, name):
    assert stopped_and_resumed(job, RESUMED[name])[0] == [9, 10, 11]


def test_frozen_weights_are_left_out_of_a_snapshot(job):
    loop = """
        frozen = torch.nn.Embedding(1 << 19, 4).requires_grad_(False)  # 8 MB
        average = torch.nn.Linear(4, 1, bias=False).requires_grad_(False)
        for step in range(12):
            average.weight.data.lerp_(model.bias.data, 0.1)
            train(model(frozen(torch.tensor([step]))) - average(x[0]), step)
    """
    run_and_stop(job, path := script(job, loop))
    [autosave] = job.home.glob(".ftrun-autosave/**/autosave-step=9.pt")
    assert sum(path.stat().st_size for path in autosave.parent.rglob("*")) < 1 << 20
    models = torch.load(autosave)["models"].values()
    assert sorted(tuple(it.shape) for model in models for it in model.values()) == [(1, 4), (4,), (4, 4)]
    assert "as they were saved" in job.run("--autosave", "--no-standby", path).output
    assert [note["step"] for note in job.notes("step")] == list(range(12))


@pytest.mark.parametrize("row", ["torch.zeros(4)", "torch.zeros(4).numpy()"])
def test_a_change_to_one_of_many_rows_is_declined_though_it_leaves_no_trace_in_a_version(job, row):
    loop = f"""
        bank = [{row} for _ in range(600)]
        for step in range(12):
            torch.as_tensor(bank[599]).data.add_(1)
            train(model(x) - torch.as_tensor(bank[599]), step)
    """
    steps, output = stopped_and_resumed(job, loop)
    assert steps == list(range(12)) and "one of too many to follow" in output


def test_data_that_was_made_with_earlier_weights_is_not_made_up_with_later_ones(job):
    steps, output = stopped_and_resumed(job, PSEUDO_LABELS)
    assert steps == list(range(12)) and "the data that the script makes for the loop at line" in output


def test_an_optimizers_state_that_is_no_plain_tensor_is_declined_and_not_left_out(job):
    loop = """
        model = torch.nn.Embedding(12, 4, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(12):
            train(model(torch.tensor([step % 3])), step)
    """
    steps, output = stopped_and_resumed(job, loop)
    assert steps == list(range(12)) and "is a sparse tensor or of a subclass" in output


def test_a_sparse_buffer_that_changes_in_the_first_step_is_declined(job):
    loop = """
        model.register_buffer("adjacency", torch.eye(12).to_sparse())
        for step in range(12):
            step or model.adjacency.mul_(0.5)
            train(model.adjacency @ model(x), step)
    """
    steps, output = stopped_and_resumed(job, loop)
    assert steps == list(range(12)) and "`adjacency` changes" in output


def test_ranks_with_different_numbers_of_steps_between_their_collectives_finish(job):
    loop = """
        for epoch in range(3):
            for step in range(2 + 4 * RANK):
                train(model(x), step)
            dist.all_reduce(model.weight.data)
    """
    output = job.run("--autosave", "--nproc-per-node=2", script(job, loop), env={"UNEVEN": "1"}).output
    assert len(job.notes("result")) == 2 and job.generations() == 1 and "do not all take the same steps" in output


@pytest.mark.parametrize("later", [{"LORA_RANK": "2"}, {}])
def test_another_value_of_a_variable_that_the_script_reads_makes_another_run(job, later):
    path = script(job, "for step in range(12):\n    train(model(x) * int(os.getenv('LORA_RANK', 3)), step)")
    run_and_stop(job, path, LORA_RANK="1")
    output = job.run("--autosave", "--no-standby", path, env=later).output
    assert [note["step"] for note in job.notes("step")] == [*range(9), *range(12)]
    assert "an unfinished run with another value of $LORA_RANK" in output


def test_only_what_changes_by_itself_from_job_to_job_is_no_setting():
    settings = ["LR", "NUM_NODES", "KEY_DIM", "EOS_TOKEN", "TORCH_DTYPE", "JOB_KIND", "TEMP", "SLURM_ARRAY_TASK_ID"]
    settings += ["K", "_LR", "LSB_JOBINDEX"]
    others = ["LOCAL_RANK", "SLURM_JOB_ID", "MASTER_PORT", "HF_TOKEN", "OPENAI_API_KEY", "CUDA_VISIBLE_DEVICES"]
    others += ["_", "NODE_NAME", "HEAD_NODE_IP", "AWS_BATCH_JOB_ID"]
    variables = dict.fromkeys([*settings, *others, "UNNAMED"], "17") | {"DATA": "/scratch/17/data"}
    texts = [repr(settings[1:] + others).encode(), b"lr: ${oc.env:LR}\ndata: $DATA"]
    found = settings_among(variables, texts)
    assert found.keys() == {*settings, "DATA"}
    assert (found["LR"], found["DATA"]) == ("17", "/scratch//data")


def test_a_renewed_credential_makes_no_other_run_and_nothing_of_it_is_stored():
    def settings_with(**variables):
        return settings_among(variables, [repr(list(variables)).encode()])

    tokens = {"SLACK_TOKEN": "xoxb-12-aB3dE6gH9jK2mN5pQ8sT", "OPENAI_KEY": "sk-abCDefGhijKLmnoPqrSTuvwx"}
    assert settings_with(**tokens, DATABASE_URL="postgres://me:old@db/runs") == {"DATABASE_URL": "postgres://db/runs"}
    assert settings_with(DATA="abfss://small@account") == {"DATA": "abfss://small@account"}
    for name, one, other in (
        ("EOS_TOKEN", "</s>", "<|endoftext|>"),
        ("LABEL_KEY", "annotationCategoryIdentifier", "annotation_category_id2"),
        ("DB_PASS", "hunter2", "hunter3"),
        ("TOKENIZER", "/hub/snapshots/0a1b2c3d4e5f6a7b8c9d", "/hub/snapshots/9d8c7b6a5f4e3d2c1b0a"),
    ):
        assert settings_with(**{name: one}) == settings_with(**{name: one}) != settings_with(**{name: other})
        assert one not in settings_with(**{name: one})[name]


def test_a_script_that_seeds_nothing_keeps_its_split_through_a_restart_but_not_in_the_next_job(job):
    body = """
        import torch
        note("split", indices=torch.utils.data.random_split(range(100), [50, 50])[0].indices)
        sys.exit(0 if GENERATION else 3)
    """
    for _ in range(2):
        job.run("--autosave", job.script(body))
    first, again, next_job, _ = (note["indices"] for note in job.notes("split"))
    assert first == again != next_job


PERSISTENT_STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        epoch = 0
        def __iter__(self):
            {body}
    loader = DataLoader(Stream(), num_workers=1, persistent_workers=True)
    for step in range(12):
        row = next(iter(loader)) if step in {passes} else row
        train(model(row), step)
"""


@pytest.mark.parametrize("body", ["return iter(x[torch.randperm(12)])", "yield x[self.epoch]; self.epoch += 1"])
def test_a_resume_between_the_first_two_passes_over_a_persistent_stream_is_refused(job, body):
    loop = PERSISTENT_STREAM.format(body=body, passes=(0, 10))
    steps, output = stopped_and_resumed(job, loop)
    assert steps == list(range(12)) and "the place in the data did not come back" in output


def test_a_persistent_stream_that_has_repeated_itself_is_resumed_between_its_passes(job):
    loop = PERSISTENT_STREAM.format(body="return iter(x)", passes=(0, 3, 10))
    assert stopped_and_resumed(job, loop)[0] == [9, 10, 11]


@pytest.mark.parametrize(
    ("body", "is_declined"), [("self.epoch += 1; yield x[self.epoch]", True), ("yield x[0]", False)]
)
def test_a_persistent_stream_is_declined_at_its_second_pass_if_it_keeps_state(job, body, is_declined):
    output = job.run(
        "--autosave", "--no-standby", script(job, PERSISTENT_STREAM.format(body=body, passes=(0, 3)))
    ).output
    assert ("workers carry state from epoch to epoch" in output) == is_declined


CHANGING_DATASET = """
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.scale, self.cache, self.file = 1.0, {{}}, None
        def __len__(self):
            return 12
        def __getitem__(self, index):
            {body}
    rows = Rows()
    loader = DataLoader(torch.utils.data.Subset(rows, range(12)), 12, num_workers=1, persistent_workers=True)
    for step in range(12):
        {between}
        train(model(list(loader)[0]), step)
"""


def test_a_wrapped_dataset_that_counts_in_its_persistent_workers_is_not_resumed_between_epochs(job):
    body = "self.scale *= 0.99; return x[index] * self.scale"
    steps, output = stopped_and_resumed(job, CHANGING_DATASET.format(body=body, between=""))
    assert steps == list(range(12)) and "workers carry state from epoch to epoch" in output


def test_a_dataset_that_opens_a_file_and_caches_samples_in_its_persistent_workers_is_resumed(job):
    body = "self.file = self.file or open(__file__); return self.cache.setdefault(index, x[index]) + torch.randn(4)"
    assert stopped_and_resumed(job, CHANGING_DATASET.format(body=body, between=""))[0] == [9, 10, 11]


def test_a_change_to_a_dataset_that_never_reached_its_persistent_workers_does_not_reach_them_by_a_resume(job):
    loop = CHANGING_DATASET.format(body="return x[index] * self.scale", between="rows.scale = 1 + step / 10")
    steps, output = stopped_and_resumed(job, loop)
    assert steps == list(range(12)) and "new workers load other batches" in output


def test_state_that_no_look_at_a_dataset_shows_is_not_taken_for_the_systems_entropy(job):
    body = "os.environ['CALLS'] = calls = os.getenv('CALLS', '') + '.'; return x[index] * len(calls) / 99"
    steps, output = stopped_and_resumed(job, CHANGING_DATASET.format(body=body, between=""))
    assert steps == list(range(12)) and "new workers load other batches" in output


def test_a_dataset_that_draws_on_the_systems_entropy_is_resumed(job):
    loop = """
        class Noisy(TensorDataset):
            __getitem__ = lambda self, index: x[index] + int.from_bytes(os.urandom(3), "big") / 2**24
        for step, batch in enumerate(DataLoader(Noisy(x))):
            train(model(batch), step)
    """
    run_and_stop(job, script(job, loop))
    output = job.run("--autosave", "--no-standby", script(job, loop)).output
    assert [note["step"] for note in job.notes("step")] == list(range(12)) and "other numbers each time" in output


def test_a_worker_that_counts_towards_a_later_change_loads_every_batch_again(job):
    loop = """
        class Curriculum(TensorDataset):
            calls = 0
            def __getitem__(self, index):
                self.calls += 1
                return x[index] * (2 if self.calls > 10 else 1)
        for step, batch in enumerate(DataLoader(Curriculum(x), num_workers=1)):
            train(model(batch), step)
    """
    assert stopped_and_resumed(job, loop)[0] == [9, 10, 11]


COUNTING_ROWS = """
    class Rows(torch.utils.data.Dataset):
        calls, scale = 0, 1
        __len__ = lambda self: 4
        def __getitem__(self, index):
            if COUNTS:
                self.calls += 1
            return {"rows": x[index] * (self.scale if index == 3 else 1) * (2 if self.calls > 10 else 1)}
    def after(step):
        Rows.scale += step == 6 and not COUNTS  # which does not show in the last batch before the stop
        note("step", step=step)
        if step == 8 and os.path.exists("stop"):
            os.kill(os.getpid(), signal.SIGTERM)
    rows = torch.utils.data.Subset(Rows(), range(4))
"""
FRAMEWORKS = {
    "transformers": """
    class Net(torch.nn.Sequential):
        forward = lambda self, rows: {"loss": self[0](rows).square().mean()}
    class Stop(transformers.TrainerCallback):
        on_step_end = lambda self, args, state, control, **_: after(state.global_step)
    args = transformers.TrainingArguments("out", per_device_train_batch_size=1, save_strategy="no", use_cpu=True)
    args.report_to = []
    transformers.Trainer(Net(model), args, train_dataset=rows, callbacks=[Stop()]).train()
    """,
    "lightning": """
    class Net(lightning.LightningModule):
        training_step = lambda self, batch: self.inner(batch["rows"]).square().mean()
        configure_optimizers = lambda self: optimizer
        on_train_batch_end = lambda self, *_: after(self.global_step)
    net = Net()
    net.inner = model
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    lightning.Trainer(accelerator="cpu", max_epochs=3, **options).fit(net, DataLoader(rows))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "counts"), [("transformers", True), ("lightning", False)])
def test_a_framework_does_not_go_on_with_a_dataset_that_has_lost_its_state(job, name, counts):
    steps, output = stopped_and_resumed(
        job, f"    import {name}\n    COUNTS = {counts}{COUNTING_ROWS}{FRAMEWORKS[name]}"
    )
    why = "the dataset changes as it is read" if counts else "the place in the data did not come back"
    assert steps == list(range(1, 13)) and why in output


@pytest.mark.slow
def test_trainer_says_when_a_second_pass_over_a_stream_ends_the_snapshots(job):
    loop = """
        import transformers
        class Stream(torch.utils.data.IterableDataset):
            __iter__ = lambda self: ({"rows": row} for row in x[:3])
        class Net(torch.nn.Sequential):
            forward = lambda self, rows: {"loss": self[0](rows).square().mean()}
        args = transformers.TrainingArguments("out", per_device_train_batch_size=1, max_steps=7, use_cpu=True)
        args.report_to = []
        transformers.Trainer(Net(model), args, train_dataset=Stream()).train()
    """
    assert job.run("--autosave", "--no-standby", script(job, loop)).output.count("could not find its place") == 1


@pytest.mark.slow
def test_lightning_does_not_pass_for_finished_when_a_rank_alone_is_stopped(job):
    job.touch("stop")
    loop = f"    import lightning\n    COUNTS = False{COUNTING_ROWS}{FRAMEWORKS['lightning']}"
    output = job.run("--no-standby", "--max-restarts=0", script(job, loop), code=1).output
    assert "143" in output and not job.notes("result")


def test_a_module_that_was_imported_ahead_of_time_in_one_job_only_makes_no_other_run(job):
    (job.home / "library.py").write_text("")
    loop = """
        import types
        if os.path.exists("stop"):  # as a standby hands it over, without running it
            sys.modules["library"] = types.ModuleType("library")
            sys.modules["library"].__file__ = os.path.abspath("library.py")
        import library
        for step in range(12):
            train(model(x), step)
    """
    assert stopped_and_resumed(job, loop)[0] == [9, 10, 11]


def test_skipping_ten_thousand_batches_loads_only_the_last_few_of_them(job):
    loop = """
        class Noted(TensorDataset):
            __getitem__ = lambda self, index: os.write(1, b"#") * x[index % 12]
        for number, batch in enumerate(DataLoader(Noted(torch.zeros(10_012)), shuffle=True)):
            if number >= 10_000:
                train(model(batch), number - 10_000)
    """
    steps, output = stopped_and_resumed(job, loop)
    assert steps == [9, 10, 11] and output.count("#") == 3 + 3  # those before the snapshot, and those after it
