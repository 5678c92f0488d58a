"""The keys and queues of one generation, and who waits for which. It does no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Waiter:
    """One client. It waits for one thing at a time."""

    wake: Callable[[], None]
    missing: set[bytes] = field(default_factory=set)


class Table:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = {}
        self._waiters: dict[bytes, list[Waiter]] = {}

    def has(self, key: bytes) -> bool:
        return key in self.values or bool(self.queues.get(key))

    def set(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        for waiter in self._waiters.pop(key, ()):
            self._found(waiter, key)

    def compare_set(self, key: bytes, expected: bytes, desired: bytes) -> bytes:
        """As in torch, a missing key matches the empty value, and otherwise echoes what was expected."""
        if self.values.get(key, b"") == expected:
            self.set(key, desired)
        return self.values.get(key, expected)

    def add(self, key: bytes, amount: int) -> int:
        """Raises ValueError if the key holds no number."""
        total = int(self.values.get(key, b"0")) + amount
        self.set(key, b"%d" % total)
        return total

    def push(self, key: bytes, value: bytes) -> None:
        self.queues.setdefault(key, deque()).append(value)
        if waiters := self._waiters.get(key):
            self._found(waiters.pop(0), key)  # one item feeds one client

    def wait(self, waiter: Waiter, keys: Iterable[bytes]) -> None:
        self._wait_for_write(waiter, [key for key in keys if not self.has(key)])

    def barrier(self, waiter: Waiter, key: bytes, size: int) -> None:
        arrived = int(self.values.get(key, b"0")) + 1
        if arrived < size:
            self.values[key] = b"%d" % arrived  # which must wake nobody
            self._wait_for_write(waiter, [key])
        else:
            self.set(key, b"%d" % arrived)
            waiter.wake()

    def cancel_wait(self, waiter: Waiter) -> None:
        while waiter.missing:
            key = waiter.missing.pop()
            self._waiters[key].remove(waiter)
            if not self._waiters[key]:
                del self._waiters[key]

    def _wait_for_write(self, waiter: Waiter, keys: Iterable[bytes]) -> None:
        self.cancel_wait(waiter)
        waiter.missing.update(keys)
        for key in waiter.missing:
            self._waiters.setdefault(key, []).append(waiter)
        if not waiter.missing:
            waiter.wake()

    @staticmethod
    def _found(waiter: Waiter, key: bytes) -> None:
        waiter.missing.remove(key)
        if not waiter.missing:
            waiter.wake()
