"""--autosave for Hugging Face's Trainer, and so for what is built on it."""

from __future__ import annotations

import copy
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, trainer_utils
from transformers import trainer as trainer_module
from transformers.trainer_callback import ExportableState
from transformers.utils import logging as their_logging

from ftrun.worker.checkpointer.requests import timed
from ftrun.worker.frameworks.check import digests_of
from ftrun.worker.frameworks.identity import describe_data, untested
from ftrun.worker.frameworks.randomness import pack_random_state, unpack_random_state
from ftrun.worker.frameworks.resuming import Named, was_looked_up
from ftrun.worker.frameworks.saver import Framework, size_bytes, trained_tensors
from ftrun.worker.frameworks.session import Session, decline

TESTED = (5, 27), (5, 27)
_NOT_SETTINGS = ("output_dir", "logging_dir", "run_name", "local_rank", "resume_from_checkpoint", "hub_token")
_BESIDE_ADAPTER = "weights_beside_the_adapter.pt"
Method = Callable[..., Any]


def train(original: Method, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    if reason := untested("transformers", *TESTED):
        decline(reason)
        return original(trainer, *arguments, **options)
    call = inspect.signature(original).bind(trainer, *arguments, **options)
    if call.arguments.get("trial") is not None:
        decline("the trials of a hyperparameter search are not resumed")
    elif session := Session.open(trainer.args.output_dir, trainer.args.world_size):
        with _Adapter(trainer, session).training(call.arguments.get("resume_from_checkpoint")) as path:
            call.arguments["resume_from_checkpoint"] = path
            return original(*call.args, **call.kwargs)
    return original(trainer, *arguments, **options)


class _Adapter:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._step = self._scripts_save = -1
        self._path: str | None = None  # the save that it resumes from, if ftrun chose that
        self._at_epoch_start = b""  # the random state, from which a sampler may draw the epoch's order
        self._is_skipping = False
        self._until_first_epoch = ExitStack()

    @contextmanager
    def training(self, asked: Any) -> Iterator[Any]:
        trainer, session, has_finished = self._trainer, self._session, False
        settings = {name: value for name, value in trainer.args.to_dict().items() if name not in _NOT_SETTINGS}
        settings["data"] = describe_data(trainer.train_dataset)
        session.may_clear_up = not trainer.args.auto_find_batch_size
        settings["model"] = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
        path = session.resume(settings, trainer.model, self._named(asked))
        self._path, self._save_checkpoint = path, trainer._save_checkpoint
        with ExitStack() as stack, self._until_first_epoch:
            stack.callback(lambda: session.close(trainer.state.global_step, has_finished))
            for holder, name, around in (
                (trainer.callback_handler, "on_train_begin", self._on_train_begin),
                (trainer.callback_handler, "on_step_begin", self._on_step_begin),
                (trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin),
                (trainer, "_load_rng_state", self._load_random_state),
                (trainer, "get_resumed_dataloader", self._skip),
                (trainer, "_maybe_log_save_evaluate", self._after_step),
                (trainer, "_save_checkpoint", self._scripts_own_save),
                (trainer_module, "sort_checkpoints", self._without_ours),
                (trainer_utils, "sort_checkpoints", self._without_ours),
            ):
                stack.enter_context(patch.object(holder, name, partial(around, getattr(holder, name))))
            yield path or asked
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

        return Named(path, asked is True or was_looked_up(path, newest), step)

    def _on_train_begin(self, original: Method, *arguments: Any) -> Any:
        trainer, control = self._trainer, original(*arguments)
        if self._path:
            self._restore_callbacks()
            # The run has had that evaluation. Another would count towards early stopping.
            self._until_first_epoch.enter_context(patch.object(trainer.args, "eval_on_start", False))
            if (beside := Path(self._path, _BESIDE_ADAPTER)).exists():
                trainer.model.load_state_dict(torch.load(beside, "cpu", weights_only=True), strict=False)
        if self._path and trainer.state.epoch >= 1 and not trainer_utils.has_length(trainer.train_dataset):
            self._session.say("WARNING: Trainer cannot find its place in a stream after the first pass; samples repeat")
        frozen = [weight for weight in trainer.model.parameters() if not weight.requires_grad]
        framework = Framework(
            save=self._save,
            trained=lambda: trained_tensors(trainer.model, [trainer.optimizer]),
            frozen_bytes=0 if hasattr(trainer.model, "peft_config") else size_bytes(frozen),
            is_sharded=trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
            digests=lambda: digests_of(trainer.model, [trainer.optimizer]),
            extra=lambda: self._at_epoch_start,
        )
        self._step = trainer.state.global_step
        self._session.begin(self._step, framework)
        self._session.check()
        return control

    def _on_epoch_begin(self, original: Method, *arguments: Any) -> Any:
        self._until_first_epoch.close()
        control = original(*arguments)
        self._at_epoch_start, self._is_skipping = pack_random_state([]), False
        return control

    def _load_random_state(self, original: Method, *arguments: Any) -> None:
        """Trainer does so before an epoch's order is drawn, or else after it has skipped into the epoch."""
        original(*arguments)
        if not self._is_skipping:
            self._at_epoch_start = pack_random_state([])

    def _restore_callbacks(self) -> None:
        """Such as the count of early stopping, which Trainer restores only if told to."""
        saved = self._trainer.state.stateful_callbacks
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) and isinstance(state := saved.get(type(callback).__name__), dict):
                vars(callback).update(state.get("attributes", {}))

    def _skip(self, original: Method, loader: Any, batches: int) -> Any:
        self._session.begin_skipping(batches)
        self._at_epoch_start, self._is_skipping = self._session.resumed_extra or self._at_epoch_start, True
        unpack_random_state(self._at_epoch_start, [])
        return original(loader, batches)

    def _on_step_begin(self, original: Method, *arguments: Any) -> Any:
        self._session.end_skipping()
        return original(*arguments)

    def _scripts_own_save(self, original: Method, *arguments: Any, **options: Any) -> None:
        with timed("saving_s"):
            original(*arguments, **options)
        self._scripts_save = self._trainer.state.global_step

    def _after_step(self, original: Method, *arguments: Any, **options: Any) -> None:
        """Trainer calls this after each step, and again at the end of an epoch, which a resume would pass over."""
        original(*arguments, **options)
        trainer, step = self._trainer, self._trainer.state.global_step
        is_again, self._step = step == self._step, step
        is_the_steps_last_call = is_again == float(trainer.state.epoch).is_integer()
        # Trainer takes any folder that has its best step's number for the best model.
        would_be_taken_for_best = trainer.state.best_global_step == step != self._scripts_save
        if not is_the_steps_last_call or would_be_taken_for_best or trainer.control.should_training_stop:
            return
        if self._scripts_save == step and not trainer.args.save_only_model:
            self._session.note_scripts_save(step, f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}")
        self._session.after_step(step)

    def _without_ours(self, original: Method, *arguments: Any, **options: Any) -> list[str]:
        """So that they never count towards save_total_limit."""
        paths = original(*arguments, **options)  # first, since the agent may be adding one
        ours = {note.name for note in self._session.autosaves.notes() if note.is_ours}
        return [path for path in paths if os.path.basename(path) not in ours]

    def _save(self, folder: Path) -> str:
        trainer, args = self._trainer, self._trainer.args
        name = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        callbacks = copy.deepcopy(trainer.state.stateful_callbacks)
        as_they_are = partialmethod(PreTrainedModel.save_pretrained, save_original_format=False)
        with (
            patch.multiple(args, output_dir=str(folder), push_to_hub=False, save_total_limit=None),
            patch.multiple(args, save_only_model=False, save_strategy="no"),
            patch.object(trainer.state, "stateful_callbacks", callbacks),
            # A save in the original format renames some models' tensors, and Trainer does not rename them back.
            patch.object(PreTrainedModel, "save_pretrained", as_they_are),
            _silenced(),
        ):
            self._save_checkpoint(trainer.model_wrapped, None)
        if args.should_save:
            torch.save(args, folder / name / trainer_module.TRAINING_ARGS_NAME)
        if (
            args.should_save
            and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
            and (beside := self._beside_adapter())
        ):
            torch.save(beside, folder / name / _BESIDE_ADAPTER)
        return name

    def _beside_adapter(self) -> dict[str, torch.Tensor]:
        """Layers that the script has unfrozen beside LoRA. PEFT saves only what has an adapter's name in its own."""
        model = self._trainer.model
        adapters = set(getattr(model, "peft_config", ()))
        trained = ((name, weight) for name, weight in model.named_parameters() if adapters and weight.requires_grad)
        return {name: weight.detach() for name, weight in trained if adapters.isdisjoint(name.split("."))}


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
