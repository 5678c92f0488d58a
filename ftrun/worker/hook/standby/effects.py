"""The harmless things that an import does to the process. They are held back until the script gets there.

An import that does anything more is left to the rank: see settings.py and patches.py.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Effects:
    """The side effects of one early import, which are held back until the script comes to that import.

    They are what it printed, and what it added to `sys.path`, to the filters of warnings and to the loggers.
    """

    def __init__(self) -> None:
        self.printed: list[tuple[int, bytes]] = []
        self.added_to_path: list[str] = []
        self._filters_before: list[Any] = []
        self._filters_after: list[Any] = []
        self._loggers: list[tuple[logging.Logger, int]] = []  # that it made, or whose level it set

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        path, levels = sys.path[:], _levels()
        with warnings.catch_warnings():
            # Its warnings were shown when the job began, if the script's filters let them through.
            warnings.resetwarnings()
            warnings.filterwarnings("ignore", message="(?#anything)")
            ours = warnings.filters[0]
            yield
            filters = list(warnings.filters)
        if ours in filters:
            middle = filters.index(ours)
            self._filters_before, self._filters_after = filters[:middle], filters[middle + 1 :]
        self.added_to_path = [entry for entry in sys.path if entry not in path]
        self._loggers = [(logger, level) for logger, level in _levels().items() if levels.get(logger) != level]

    def take_effect(self) -> None:
        sys.path += self.added_to_path
        for fd, data in self.printed:
            while data:
                data = data[os.write(fd, data) :]
        for logger, level in self._loggers:
            logger.disabled = False  # logging.config disables those that exist, and this one did not yet
            if level:
                logger.setLevel(level)
        filters: Any = warnings.filters
        filters[:] = dict.fromkeys([*self._filters_before, *filters, *self._filters_after])
        warnings._filters_mutated()  # type: ignore[attr-defined]


def _levels() -> dict[logging.Logger, int]:
    loggers = logging.root.manager.loggerDict.values()
    return {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
