"""One import: what it depended on, and what it did that is held back until the script gets there."""

from __future__ import annotations

import logging
import os
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..imports import file_of
from . import process


class Step:
    def __init__(self, name: str, scene: dict[str, Any]) -> None:
        self.name, self.scene = name, scene
        self.reads: dict[str, str | None] = {}
        self.reads_unseen = False  # it listed the variables, or loaded compiled code, which may read any
        self.reads_argv = self.keeps_streams = self.shows_warnings = False
        self.writes: dict[str, str | None] = {}
        self.printed: list[tuple[int, bytes]] = []
        self.random: tuple[Any, Any] | None = None  # the generator's state before and after, if it drew or seeded
        self._path_before: list[str] = []
        self._path_after: list[str] = []
        self._handlers: dict[int, Any] = {}
        self._filters_before: list[Any] = []
        self._filters_after: list[Any] = []
        self._warned: list[tuple[Any, ...]] = []
        self._logged: list[logging.LogRecord] = []
        self._loggers: list[tuple[logging.Logger, int]] = []  # that it made, or whose level it set

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        holders = sys.getrefcount(sys.stdout) + sys.getrefcount(sys.stderr)
        random_before = random.getstate()
        with self._holding_back_warnings(), self._holding_back_logs():
            yield
        if random.getstate() != random_before:
            self.random = random_before, random.getstate()
        self.keeps_streams = sys.getrefcount(sys.stdout) + sys.getrefcount(sys.stderr) > holders
        added = [entry for entry in sys.path if entry not in self.scene["path"]]
        self._path_before = [each for each in added if sys.path.index(each) < len(added)]
        self._path_after = [each for each in added if each not in self._path_before]
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                self._handlers[number] = signal.signal(number, handler)

    @contextmanager
    def _holding_back_warnings(self) -> Iterator[None]:
        """All of them, since only the script's filters can tell which are to be shown."""

        def keep(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
            self._warned.append((message, category, filename, lineno))

        with warnings.catch_warnings():
            warnings.resetwarnings()
            warnings.filterwarnings("always", message="(?#anything)")
            ours, warnings.showwarning = warnings.filters[0], keep
            yield
            filters = list(warnings.filters)
            self.shows_warnings = warnings.showwarning is not keep or ours not in filters
        if not self.shows_warnings:
            middle = filters.index(ours)
            self._filters_before, self._filters_after = filters[:middle], filters[middle + 1 :]
        if self._warned:
            modules = {file_of(module): name for name, module in sys.modules.copy().items()}
            self._warned = [(*each, modules.get(each[2], "<unknown>")) for each in self._warned]

    @contextmanager
    def _holding_back_logs(self) -> Iterator[None]:
        """If the script has set logging up by then, so have we."""
        levels, keeper = _levels(), logging.Handler()
        keeper.emit = self._logged.append  # type: ignore[method-assign, assignment]
        if self.scene["log_level"] is not None:
            logging.root.addHandler(keeper)
            logging.root.setLevel(self.scene["log_level"])
        yield
        if keeper in logging.root.handlers and logging.root.level == self.scene["log_level"]:
            logging.root.removeHandler(keeper)
            logging.root.setLevel(logging.WARNING)
        self._loggers = [(logger, level) for logger, level in _levels().items() if levels.get(logger) != level]

    def clash(self, scene: dict[str, Any]) -> str | None:
        """Why its effects cannot simply be added to what the script has arranged."""
        if scene["redirected"] and (self.keeps_streams or self.printed):
            return "it writes to a stream that the script has replaced"
        if scene["strict"] and self._warned:
            return "it warns, and the script has made warnings errors"
        if any(number in self._handlers for number in scene["handled"]):
            return "it takes over a signal that is already handled"
        return None

    def take_effect(self) -> None:
        process.change_environment(self.writes)
        if self.random:
            random.setstate(self.random[1])
        sys.path[:] = self._path_before + sys.path + self._path_after
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for fd, data in self.printed:
            while data:
                data = data[os.write(fd, data) :]
        for logger, level in self._loggers:
            logger.disabled = False  # logging.config disables those that exist, and this one did not yet
            if level:
                logger.setLevel(level)
        for record in self._logged:
            logging.root.callHandlers(record)
        _add_filters([], self._filters_after)
        shown: dict[str, Any] = {}
        for message, category, filename, lineno, module in self._warned:
            warnings.warn_explicit(message, category, filename, lineno, module, shown.setdefault(module, {}))
        _add_filters(self._filters_before, [])


def _levels() -> dict[logging.Logger, int]:
    return {each: each.level for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)}


def _add_filters(before: list[Any], after: list[Any]) -> None:
    filters: Any = warnings.filters
    filters[:] = dict.fromkeys([*before, *filters, *after])
    warnings._filters_mutated()  # type: ignore[attr-defined]
