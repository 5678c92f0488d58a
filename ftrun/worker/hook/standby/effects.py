"""What one import did that the script could notice. It is held back until the script gets there."""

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

from ..imports import namespace

_RANDOM_WORDS = 624  # in the generator's state


class Effects:
    """`log_level` is that of the root logger, if the script had set logging up by then."""

    def __init__(self, log_level: int | None) -> None:
        self._log_level = log_level
        self.printed: list[tuple[int, bytes]] = []
        self._words_drawn = 0
        self._added_to_path: list[str] = []
        self._handlers: dict[int, Any] = {}
        self._filters_before: list[Any] = []
        self._filters_after: list[Any] = []
        self._warned: list[tuple[Any, ...]] = []
        self._logged: list[logging.LogRecord] = []
        self._loggers: list[tuple[logging.Logger, int]] = []  # that it made, or whose level it set

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        path, position = sys.path[:], random.getstate()[1][-1]
        with self._holding_back_warnings(), self._holding_back_logs():
            yield
        self._words_drawn = (random.getstate()[1][-1] - position) % _RANDOM_WORDS
        self._added_to_path = [entry for entry in sys.path if entry not in path]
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
        if ours in filters:
            middle = filters.index(ours)
            self._filters_before, self._filters_after = filters[:middle], filters[middle + 1 :]
        if self._warned:
            modules = {namespace(module).get("__file__"): name for name, module in sys.modules.copy().items()}
            self._warned = [(*warning, modules.get(warning[2], "<unknown>")) for warning in self._warned]

    @contextmanager
    def _holding_back_logs(self) -> Iterator[None]:
        levels, keeper = _levels(), logging.Handler()
        keeper.emit = self._logged.append  # type: ignore[method-assign, assignment]
        if self._log_level is not None:
            logging.root.addHandler(keeper)
            logging.root.setLevel(self._log_level)
        yield
        if keeper in logging.root.handlers:
            logging.root.removeHandler(keeper)
            logging.root.setLevel(logging.WARNING)
        self._loggers = [(logger, level) for logger, level in _levels().items() if levels.get(logger) != level]

    def take_effect(self) -> None:
        random.getrandbits(32 * self._words_drawn)  # so that a script that has set a seed gets the same numbers
        sys.path += self._added_to_path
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
    loggers = logging.root.manager.loggerDict.values()
    return {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}


def _add_filters(before: list[Any], after: list[Any]) -> None:
    filters: Any = warnings.filters
    filters[:] = dict.fromkeys([*before, *filters, *after])
    warnings._filters_mutated()  # type: ignore[attr-defined]
