"""Features of Trainer and Lightning that a resume could disturb. Each job is stopped by SIGTERM, and run again."""

import pytest
from support.stopping import stopped_and_resumed

TRAINER = """
    import transformers
    class Net(torch.nn.Sequential):
        def forward(self, rows, return_loss=True):
            return {"loss": self[0](rows).square().mean()}
    class Rows(torch.utils.data.Dataset):
        __len__ = lambda self: 6
        __getitem__ = lambda self, index: {"rows": self.transform(x[index])}
        def __init__(self):
            self.transform = torch.nn.Hardtanh(-1.0, 1.0)
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note("step", step=state.global_step)
            if state.global_step == 8 and os.path.exists("stop"):
                os.kill(os.getpid(), signal.SIGTERM)
    rows, callbacks = Rows(), [Watch()]
    settings = dict(per_device_train_batch_size=1, use_cpu=True, report_to=[], eval_strategy="steps", eval_steps=2)
    {set_up}
    args = transformers.TrainingArguments("out", **settings)
    trainer = transformers.Trainer(Net(model), args, train_dataset=rows, eval_dataset=Rows(), callbacks=callbacks)
    trainer.train()
"""


def with_trainer(job, set_up):
    return stopped_and_resumed(job, TRAINER.replace("{set_up}", set_up.strip()))


def test_early_stopping_ends_at_the_same_step_with_an_evaluation_at_the_start(job):
    set_up = """
    callbacks.append(transformers.EarlyStoppingCallback(early_stopping_patience=6, early_stopping_threshold=1e9))
    settings.update(eval_on_start=True, metric_for_best_model="loss", save_strategy="steps", save_steps=2)
    """
    steps, output = with_trainer(job, set_up)
    undisturbed = [note["step"] for note in job.notes("step")][: steps[-1]]
    assert undisturbed[-1] == steps[-1] < 18 and steps[0] == 9 and "are as they were saved" in output


@pytest.mark.parametrize(("hook", "first_step"), [("on_epoch_begin", 9), ("on_epoch_end", 1)])
def test_a_librarys_transform_that_a_callback_has_changed_is_not_lost(job, hook, first_step):
    set_up = f"""
    class Harder(transformers.TrainerCallback):
        def {hook}(self, args, state, control, **_):
            rows.transform.max_val = 9.0 if state.epoch < 2 else 0.1  # no sample shows it before the stop
            rows.transform.min_val = -9.0
    rows.transform.max_val, rows.transform.min_val = 8.0, -8.0
    callbacks.append(Harder())
    settings.update(save_strategy="no", dataloader_num_workers=1)
    """
    assert with_trainer(job, set_up)[0] == list(range(first_step, 19))


LIGHTNING_CLI = """
    import pickle, lightning
    from lightning.pytorch.cli import LightningCLI
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = model
        training_step = lambda self, batch: self.inner(batch).square().mean()
        configure_optimizers = lambda self: optimizer
        train_dataloader = lambda self: DataLoader(x)
        def on_train_batch_end(self, *_):
            note("step", step=self.global_step)
            pickle.dumps([self, self.trainer, self.trainer.train_dataloader])
            if self.global_step == 8 and os.path.exists("stop"):
                os.kill(os.getpid(), signal.SIGTERM)
    options = dict(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    if not os.path.exists("stop") and not os.path.exists("checkpoints"):
        options["default_root_dir"] = "undisturbed"
    LightningCLI(Net, args=["fit"], seed_everything_default=0, trainer_defaults=options)
"""


def test_lightning_cli_goes_on_where_it_has_saved_its_config_and_its_objects_still_pickle(job):
    assert stopped_and_resumed(job, LIGHTNING_CLI)[0] == [9, 10, 11, 12]
    assert (job.home / "config.yaml").exists()


VALIDATED = """
    import lightning
    class Rows(torch.utils.data.Dataset):
        scale = 1.0
        __len__ = lambda self: 3
        __getitem__ = lambda self, index: x[index] * self.scale
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner, self.held_out = model, Rows()
        training_step = lambda self, batch: self.inner(batch).square().mean()
        configure_optimizers = lambda self: optimizer
        train_dataloader = lambda self: DataLoader(Rows())
        val_dataloader = lambda self: DataLoader(self.held_out)
        def validation_step(self, batch):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + batch.abs().mean().item())  # as a scheduler would
        def on_train_batch_end(self, *_):
            note("step", step=self.global_step)
            if self.global_step == {changed_at}:
                self.held_out.scale = 9.0
            if self.global_step == 8 and os.path.exists("stop"):
                os.kill(os.getpid(), signal.SIGTERM)
    quiet = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    lightning.Trainer(max_epochs=5, check_val_every_n_epoch=2, **quiet).fit(Net())
"""


@pytest.mark.parametrize(("changed_at", "first_step"), [(2, 1), (10, 9)])
def test_a_change_to_lightnings_validation_set_is_not_lost(job, changed_at, first_step):
    steps, _ = stopped_and_resumed(job, VALIDATED.replace("{changed_at}", str(changed_at)))
    assert steps == list(range(first_step, 16))


@pytest.mark.parametrize(("changed_at", "first_step"), [(7, 1), (10, 9)])
def test_a_change_to_a_validation_set_that_is_made_while_training_is_not_lost(job, changed_at, first_step):
    loop = VALIDATED.replace("DataLoader(self.held_out)", "DataLoader(Rows())")
    loop = loop.replace("self.held_out.scale", "self.trainer.val_dataloaders.dataset.scale")
    loop = loop.replace("max_epochs=5", "max_epochs=5, num_sanity_val_steps=0")
    steps, _ = stopped_and_resumed(job, loop.replace("{changed_at}", str(changed_at)))
    assert steps == list(range(first_step, 16))


def with_reloads(every, train="Rows()", validation="self.held_out", change="pass"):
    """The job is stopped in the middle of its third epoch, just after the `change`."""
    scaled = """    def scaled(scale):
        rows = Rows()
        rows.scale = scale
        return rows
    class Net("""
    loop = VALIDATED.replace("    class Net(", scaled).replace("{changed_at}", "8")
    loop = loop.replace("check_val_every_n_epoch=2", f"reload_dataloaders_every_n_epochs={every}")
    loop = loop.replace("DataLoader(Rows())", f"DataLoader({train})").replace("self.held_out.scale = 9.0", change)
    return loop.replace("DataLoader(self.held_out)", f"DataLoader({validation})")


def test_lightning_makes_the_same_loaders_in_the_same_epochs_after_a_resume(job):
    loop = with_reloads(3, "scaled(self.current_epoch + 1.0)", "scaled(self.current_epoch + 2.0)")
    assert stopped_and_resumed(job, loop)[0] == list(range(9, 16))


def test_a_change_to_a_reloaded_validation_set_is_not_lost(job):
    loop = with_reloads(1, validation="Rows()", change="self.trainer.val_dataloaders.dataset.scale = 9.0")
    steps, output = stopped_and_resumed(job, loop.replace("max_epochs=5", "max_epochs=5, val_check_interval=1"))
    assert steps == list(range(1, 16)) and "has failed its check" in output


def test_a_late_validation_loader_is_made_from_what_the_training_has_set_up(job):
    hooks = """def on_train_start(self):
            self.factor = 7.0
        def val_dataloader(self):
            rows = scaled(self.factor * torch.rand(1).item())
            return DataLoader(rows, sampler=torch.randperm(12)[:2].tolist())"""
    loop = with_reloads(0).replace("val_dataloader = lambda self: DataLoader(self.held_out)", hooks)
    loop = loop.replace("max_epochs=5", "max_epochs=5, num_sanity_val_steps=0, check_val_every_n_epoch=2")
    assert stopped_and_resumed(job, loop)[0] == list(range(9, 16))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_validation_set_that_is_drawn_at_the_start_is_drawn_alike_after_a_resume(job, sanity_steps):
    loop = with_reloads(0, validation="scaled(torch.rand(1).item())")
    steps, _ = stopped_and_resumed(
        job, loop.replace("max_epochs=5", f"max_epochs=5, num_sanity_val_steps={sanity_steps}")
    )
    assert steps == list(range(9, 16))


def test_targets_that_the_first_model_has_made_are_not_made_again_by_a_later_one(job):
    loop = with_reloads(0, train="TensorDataset(model(x[:4]).detach())").replace("max_epochs=5", "max_epochs=4")
    steps, output = stopped_and_resumed(job, loop.replace("self.inner(batch)", "self.inner(batch[0])"))
    assert steps == list(range(1, 17)) and "has failed its check" in output


def test_a_validation_loader_that_lightning_is_about_to_replace_need_not_come_back(job):
    loop = with_reloads(1, validation="scaled(self.global_step + 1.0)")
    assert stopped_and_resumed(job, loop)[0] == list(range(9, 16))
