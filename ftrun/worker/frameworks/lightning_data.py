"""A rank's place in Lightning's training data, and the way back to it.

An epoch's order follows from the random state when its iterator is made, and when its first batch is fetched. So those
two states and a count of batches give the same samples again.
"""

from __future__ import annotations

import copy
import importlib
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from ftrun.worker.checkpointer.digests import digest
from ftrun.worker.frameworks.randomness import pack_random_state, unpack_random_state
from ftrun.worker.frameworks.session import Session


class DataPlace:
    def __init__(self, trainer: Any, package: Any, stack: ExitStack) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._call = importlib.import_module(f"{package.__name__}.trainer.call")
        self._epoch: dict[str, Any] = {}
        fetchers = importlib.import_module(f"{package.__name__}.loops.fetchers")._DataFetcher
        make_iterator = fetchers.__iter__

        def on_iterator(fetcher: Any) -> Any:
            if fetcher is self._loop._data_fetcher:
                self._epoch = {"at_iterator": self._random_state(), "is_first_iterator": fetcher.iterator is None}
            return make_iterator(fetcher)

        stack.enter_context(patch.object(fetchers, "__iter__", on_iterator))

    def before_fetch(self) -> None:
        if "at_first_fetch" not in self._epoch:
            self._epoch["at_first_fetch"] = self._random_state()

    def place(self) -> dict[str, Any]:
        return {**self._epoch, "now": self._random_state()}

    def go_back_to(self, places: list[dict[str, Any]], session: Session) -> None:
        """Then the epoch goes on as if it had just begun here, and Lightning has nothing to make up for."""
        loop, rank = self._loop, session.peers.rank
        place, fetcher, progress = places[rank % len(places)], loop._data_fetcher, loop.epoch_loop.batch_progress
        own_state = self._random_state()
        self._start_the_epoch_again()
        if not all(hasattr(loader, "load_state_dict") for loader in loop._combined_loader.flattened):
            count = min(progress.current.completed * len(places) // session.peers.size, loop.max_batches - 1)
            progress.current.reset()
            progress.current.increment_by(count)
            session.begin_skipping(count)
            self._fetch_again(place, fetcher, count)
            session.end_skipping()
        self._set_random_state(place["now"] if rank < len(places) else own_state)
        loop.restarting = False
        loop.reset_restart_stage()
        loop.epoch_loop.reset_restart_stage()

    def _start_the_epoch_again(self) -> None:
        """Scripts set things up for an epoch in its first hook. What that changes of the saved state is in there."""
        trainer = self._trainer
        stateful = [*trainer.callbacks, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        states = [copy.deepcopy(each.state_dict()) for each in stateful]
        groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._call._call_callback_hooks(trainer, "on_train_epoch_start")
        self._call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        for group, settings in groups:
            group.update(settings)
        for each, state in zip(stateful, states, strict=True):
            if digest(each.state_dict()) != digest(state):
                each.load_state_dict(state)

    def _fetch_again(self, place: dict[str, Any], fetcher: Any, count: int) -> None:
        if place["is_first_iterator"]:
            fetcher.teardown()  # workers that persist draw a seed only the first time
        self._set_random_state(place["at_iterator"])
        iter(fetcher)
        self._set_random_state(place["at_first_fetch"])
        self.before_fetch()
        for _ in range(count):
            next(fetcher, None)

    def _generators(self) -> list[torch.Generator]:
        loaders = self._loop._combined_loader.flattened
        samplers = [getattr(loader, "sampler", None) for loader in loaders]
        found = (getattr(holder, "generator", None) for holder in (*loaders, *samplers))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _gpus(self) -> list[torch.device]:
        return [device for device in [self._trainer.strategy.root_device] if device.type == "cuda"]

    def _random_state(self) -> torch.Tensor:
        """As a tensor, which any way of loading a checkpoint allows."""
        return torch.frombuffer(bytearray(pack_random_state(self._gpus(), self._generators())), dtype=torch.uint8)

    def _set_random_state(self, packed: torch.Tensor) -> None:
        unpack_random_state(bytes(packed.tolist()), self._gpus(), self._generators())
