"""--autosave for Hugging Face's Trainer, and so for what is built on it.

It saves just before a step's batches are fetched. The last step, with its evaluation, is over by then.
"""

from __future__ import annotations

import copy
import inspect
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, trainer_utils
from transformers import trainer as trainer_module
from transformers.trainer_callback import ExportableState
from transformers.utils import logging as their_logging

from ftrun.worker.saving import frames, loaders
from ftrun.worker.saving.attributes import Attributes
from ftrun.worker.saving.check import Subject, settings_digest
from ftrun.worker.saving.identity import describe_data
from ftrun.worker.saving.patching import Method, wrapped
from ftrun.worker.saving.requests import timed
from ftrun.worker.saving.resuming import Named, was_looked_up
from ftrun.worker.saving.session import Session, decline

_NOT_SETTINGS = ("output_dir", "logging_dir", "run_name", "local_rank", "resume_from_checkpoint", "hub_token")


def train(original: Method, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(trainer, *arguments, **options)
    if call.arguments.get("trial") is not None:
        decline("the trials of a hyperparameter search are not resumed")
    elif session := Session.open(trainer.args.output_dir, trainer.args.world_size):
        with _TrainerAdapter(trainer, session).training(call.arguments.get("resume_from_checkpoint")) as path:
            call.arguments["resume_from_checkpoint"] = path
            return original(*call.args, **call.kwargs)
    return original(trainer, *arguments, **options)


class _TrainerAdapter:
    """Serves one call of `train()`: it wraps the methods of Trainer at which the session must save or restore."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._step = self._scripts_save = -1
        self._path: str | None = None  # the save that it resumes from, if ftrun chose that
        self._steps_per_epoch = self._batches_per_epoch = 0
        self._epoch = self._fetched = 0  # batches of this epoch
        self._can_be_told_its_place = False  # before 4.57, through the variables of its loop
        self._to_skip = 0
        self._has_begun = self._is_exact = self._has_lost_its_place = False
        self._until_first_epoch = ExitStack()

    @contextmanager
    def training(self, asked: Any) -> Iterator[Any]:
        trainer, session, has_finished = self._trainer, self._session, False
        settings = {name: value for name, value in trainer.args.to_dict().items() if name not in _NOT_SETTINGS}
        settings["data"] = describe_data(trainer.train_dataset)
        session.datasets.left_out = [trainer, *trainer.model.modules(), *trainer.callback_handler.callbacks]
        session.may_clear_up = not trainer.args.auto_find_batch_size
        settings["model"] = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
        self._path = session.resume(settings, [trainer.model], self._named(asked))
        self._save_checkpoint, self._save_model = trainer._save_checkpoint, trainer.save_model
        with ExitStack() as stack, self._until_first_epoch:
            stack.callback(lambda: session.close(trainer.state.global_step, has_finished))
            for holder, name, around in (
                (trainer, "set_initial_training_values", self._note_epochs_length),
                (trainer, "_load_optimizer_and_scheduler", self._load_optimizer),
                (trainer.callback_handler, "on_train_begin", self._on_train_begin),
                (trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin),
                (trainer, "_load_rng_state", self._load_random_state),
                (trainer_module, "skip_first_batches", self._put_off_skipping),
                (trainer, "get_batch_samples", self._before_fetch),
                (trainer, "_save_checkpoint", self._scripts_own_save),
                (trainer, "evaluation_loop", self._evaluate),
                # Each version has one or two of these.
                (trainer, "_sorted_checkpoints", self._without_ours),
                (trainer_module, "sort_checkpoints", self._without_ours),
                (trainer_utils, "sort_checkpoints", self._without_ours),
            ):
                if hasattr(holder, name):
                    stack.enter_context(wrapped(holder, name, around))
            if session.saved:  # the script's setting is meant for its own checkpoints
                stack.enter_context(patch.object(trainer.args, "ignore_data_skip", False))
            try:
                yield self._path or session.instead_of(asked)
            except Exception as error:
                session.suspect(error)
                raise
            has_finished = True

    def _named(self, asked: Any) -> Named | None:
        if not asked:
            return None
        folder = self._trainer.args.output_dir

        def newest() -> str | None:
            return trainer_utils.get_last_checkpoint(folder) if os.path.isdir(folder) else None

        path = newest() or folder if asked is True else os.fspath(asked)

        def step() -> int | None:
            with suppress(OSError, ValueError, KeyError):
                return int(json.loads(Path(path, trainer_module.TRAINER_STATE_NAME).read_text())["global_step"])
            return None

        def newest_but(names: set[str]) -> str | None:
            others = (it for it in Path(path).parent.glob("checkpoint-*") if it.name not in names)
            steps = {int(number): str(it) for it in others if (number := it.name.partition("-")[2]).isdecimal()}
            return steps[max(steps)] if steps else None

        return Named(path, asked is True or was_looked_up(path, newest), step, newest_but)

    def _note_epochs_length(self, original: Method, *arguments: Any, **options: Any) -> Any:
        values = original(*arguments, **options)
        self._steps_per_epoch, self._batches_per_epoch = values[1], values[5] or 0
        return values

    def _load_optimizer(self, original: Method, *arguments: Any) -> None:
        if not self._trainer.is_deepspeed_enabled:  # which has loaded its own by now
            self._session.note_optimizers(settings_digest([self._trainer.optimizer]))
        with wrapped(torch, "load", _load_on_any_cpu):
            original(*arguments)

    def _on_train_begin(self, original: Method, *arguments: Any) -> Any:
        trainer, session = self._trainer, self._session
        loader = trainer.callback_handler.train_dataloader
        if isinstance(loader := getattr(loader, "base_dataloader", loader), torch.utils.data.DataLoader):
            session.datasets.watch(loaders.describe(loader), loader)
        evaluated = trainer.eval_dataset
        for dataset in evaluated.values() if isinstance(evaluated, dict) else [evaluated] * (evaluated is not None):
            session.datasets.watch_for_evaluation(dataset)
        control = original(*arguments)
        if self._path:
            self._restore_callbacks()
            # The run has had that evaluation. Another would count towards early stopping.
            self._until_first_epoch.enter_context(patch.object(trainer.args, "eval_on_start", False))
        self._step, self._has_begun, self._is_exact = trainer.state.global_step, False, bool(session.saved)
        self._epoch = self._step // self._steps_per_epoch - 1
        subject = self._subject()
        self._can_be_told_its_place = bool(frame := _frame_with("steps_skipped"))
        if frame and session.saved and session.saved.extra:
            epoch, fetched = session.saved.extra
            frames.set_variables(frame, {"epochs_trained": epoch, "steps_trained_in_current_epoch": fetched})
            self._epoch = epoch - 1
        session.begin(self._step, subject, lambda: (self._epoch, self._fetched), self._can_save)
        if session.saved and session.saved.objects:  # for the callbacks at the epoch's start
            with session.rejecting():
                subject.objects.restore(session.saved.objects)
        return control

    def _evaluate(self, original: Method, *arguments: Any, **options: Any) -> Any:
        with self._session.datasets.evaluating():
            return original(*arguments, **options)

    def _can_save(self) -> bool:
        return self._session.datasets.can_save(is_within_an_epoch=self._fetched > 0)

    def _subject(self) -> Subject:
        trainer = self._trainer
        # A trainer may keep further models, such as DPO's reference.
        others = {name: it for name, it in vars(trainer).items() if isinstance(it, torch.nn.Module)}
        models = {"model": trainer.model} | {
            name: it for name, it in others.items() if not any(trainer.model is inner for inner in it.modules())
        }
        callbacks = {f"{type(it).__name__} {n}": it for n, it in enumerate(trainer.callback_handler.callbacks)}
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        is_sharded = is_sharded or any(hasattr(weight, "_local_tensor") for weight in trainer.model.parameters())
        objects = Attributes({"trainer": trainer, **callbacks}, models, lambda: trainer.state.global_step)
        return Subject(
            save=partial(self._save, with_weights=is_sharded),
            save_weights=self._save_weights,
            models=objects.models,
            optimizers=[trainer.optimizer],
            schedules=lambda: [it for it in [trainer.lr_scheduler] if hasattr(it, "state_dict") and not is_sharded],
            objects=objects,
            wrappers=[trainer.model_wrapped],
            is_sharded=is_sharded,
        )

    def _on_epoch_begin(self, original: Method, *arguments: Any) -> Any:
        self._until_first_epoch.close()
        self._epoch, self._fetched = self._epoch + 1, 0
        return original(*arguments)

    def _load_random_state(self, original: Method, *arguments: Any) -> None:
        """Trainer does so only after it has fetched the first batches, which may have drawn random numbers."""
        if not self._is_exact:
            original(*arguments)

    def _put_off_skipping(self, original: Method, loader: Any, batches: int) -> Any:
        self._fetched = self._to_skip = batches
        return loader if self._is_exact else original(loader, batches)

    def _before_fetch(self, original: Method, batches: Iterator[Any], count: int, *rest: Any, **options: Any) -> Any:
        trainer, session = self._trainer, self._session
        if not self._has_begun:
            self._has_begun = True
            self._go_back(batches)
        elif (step := trainer.state.global_step) != self._step and self._can_resume_here(step):
            self._step = step
            if self._scripts_save == step and not trainer.args.save_only_model:
                session.note_scripts_save(step, f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}")
            session.after_step(step)
        self._fetched += count
        return original(batches, count, *rest, **options)

    def _go_back(self, batches: Iterator[Any]) -> None:
        if self._is_exact and self._to_skip:
            with self._session.skipping():
                for _ in range(self._to_skip):
                    next(batches, None)
            self._count_skipped_batches()
        self._session.restore()

    def _count_skipped_batches(self) -> None:
        """Before 4.57, Trainer counts a resumed epoch's batches from zero, and so drops a last step that is short."""
        if frame := _frame_with("steps_skipped"):
            done = self._to_skip // self._trainer.args.gradient_accumulation_steps
            frames.set_variables(frame, {"step": self._to_skip - 1, "steps_skipped": 0, "update_step": done})

    def _can_resume_here(self, step: int) -> bool:
        """Trainer works its place out from the step alone, which goes wrong after an epoch of another length."""
        trainer = self._trainer
        epoch, steps = divmod(step, self._steps_per_epoch)
        finds_place = (epoch, steps * trainer.args.gradient_accumulation_steps) == (self._epoch, self._fetched)
        finds_place |= self._can_be_told_its_place and self._fetched < self._batches_per_epoch
        # Before 4.57, Trainer may ask for batches once more when the epoch has none left. The next epoch is fine.
        is_past_the_end = self._can_be_told_its_place and 0 < self._batches_per_epoch <= self._fetched
        if not (finds_place or is_past_the_end or self._has_lost_its_place):
            self._has_lost_its_place = True
            self._session.say(f"WARNING: Trainer could not find its place in the data again after step {step}, "
                              "so --autosave takes no snapshot from there on")  # fmt: skip
        # It also takes any folder that has its best step's number for the best model.
        would_be_taken_for_best = getattr(trainer.state, "best_global_step", None) == step != self._scripts_save
        return finds_place and not would_be_taken_for_best

    def _restore_callbacks(self) -> None:
        """Such as the count of early stopping, which Trainer restores only if told to."""
        saved = self._trainer.state.stateful_callbacks
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) and isinstance(state := saved.get(type(callback).__name__), dict):
                vars(callback).update(state.get("attributes", {}))

    def _scripts_own_save(self, original: Method, *arguments: Any, **options: Any) -> None:
        with timed("saving_s"):
            original(*arguments, **options)
        self._scripts_save = self._trainer.state.global_step

    def _without_ours(self, original: Method, *arguments: Any, **options: Any) -> list[str]:
        """So that they never count towards save_total_limit."""
        paths = original(*arguments, **options)  # first, since the agent may be adding one
        ours = {note.name for note in self._session.autosaves.notes() if note.is_ours}
        return [path for path in paths if os.path.basename(path) not in ours]

    def _save(self, folder: Path, with_weights: bool) -> str:
        trainer, args = self._trainer, self._trainer.args
        name = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        (folder / name).mkdir(exist_ok=True)
        if with_weights:
            self._save_weights(folder / name)
        with (
            patch.dict(vars(args), output_dir=str(folder), push_to_hub=False, save_total_limit=None),
            patch.dict(vars(args), save_only_model=False, save_strategy="no"),
            patch.dict(vars(trainer.state), stateful_callbacks=copy.deepcopy(trainer.state.stateful_callbacks)),
            patch.dict(vars(trainer), save_model=lambda *_, **__: None, create_model_card=lambda *_, **__: None),
            _silenced() if with_weights else nullcontext(),
        ):
            self._save_checkpoint(trainer.model_wrapped, None)
        return name

    def _save_weights(self, folder: Path) -> None:
        save = PreTrainedModel.save_pretrained
        # A save in the original format renames some models' tensors, and Trainer does not rename them back.
        renames = "save_original_format" in inspect.signature(save).parameters
        as_they_are = partialmethod(save, save_original_format=False) if renames else save
        with patch.object(PreTrainedModel, "save_pretrained", as_they_are), _silenced():
            self._save_model(str(folder), _internal_call=True)


def _load_on_any_cpu(original: Method, *arguments: Any, **options: Any) -> Any:
    """Old versions ask for the device `cpu:0` on several CPU ranks, which torch refuses."""
    is_cpu = getattr(options.get("map_location"), "type", "") == "cpu"
    return original(*arguments, **options | ({"map_location": "cpu"} if is_cpu else {}))


@contextmanager
def _silenced() -> Iterator[None]:
    """The script's log is not to tell of a save every few seconds."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        with patch.object(their_logging, "_tqdm_active", False):
            yield
    finally:
        logging.disable(level)


def _frame_with(variable: str) -> Any:
    frame: Any = sys._getframe()
    while frame and variable not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame
