"""One store's keys and queues, and the calls on them that never block."""

from __future__ import annotations

import re
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, StoreKind

KeyWatcher = Callable[[int], None]  # takes the rank that wrote the key

_INT64_LIMIT = 1 << 63

# Held while a store changes, since the calls of real processes are served on other threads.
CHANGING = threading.RLock()


class StoreData:
    """The methods from `set` on are named after the verbs of store calls, and take their keys."""

    def __init__(self, id: int, kind: StoreKind) -> None:
        self.id = id
        self.kind = kind
        self.values: dict[str, bytes] = {}
        self.own_keys: dict[str, None] = {}  # with which the store counts its workers
        self.queues: defaultdict[str, deque[bytes]] = defaultdict(deque)
        self.watchers: defaultdict[str, list[KeyWatcher]] = defaultdict(list)
        self.changed: list[str] = []  # keys whose watchers have yet to be called
        self._known_present: dict[str, int] = {}  # by prefix, for `first_missing`

    def has(self, key: str) -> bool:
        return key in self.values or bool(self.queues.get(key))

    def first_missing(self, prefix: str, count: int) -> int | None:
        """Returns the first number below `count` that has no key under the prefix.

        It goes on from its last answer, because every member of a large group may ask.
        """
        number = self._known_present.get(prefix, 0)
        while number < count and f"{prefix}{number}" in self.values:
            number += 1
        self._known_present[prefix] = number
        return number if number < count else None

    def clear(self) -> None:
        with CHANGING:
            self.values.clear()
            self._known_present.clear()

    def _put(self, key: str, value: bytes) -> None:
        if self.values.get(key) != value:
            self.values[key] = value
            self.changed.append(key)

    def set(self, keys: Sequence[str], *values: bytes) -> None:
        for key, value in zip(keys, values, strict=True):
            self._put(key, value)

    def append(self, keys: Sequence[str], value: bytes) -> None:
        self._put(keys[0], self.values.get(keys[0], b"") + value)

    def add(self, keys: Sequence[str], amount: int) -> int | ErrorReply:
        number = re.match(rb"\s*[-+]?\d+", self.values.get(keys[0], b"0"))
        if number is None or not -_INT64_LIMIT <= int(number[0]) < _INT64_LIMIT:
            error = stores.OUT_OF_RANGE if number else stores.NOT_A_NUMBER
            return stores.SERVER_GONE if self.kind is StoreKind.TCP else error
        total = (int(number[0]) + amount + _INT64_LIMIT) % (2 * _INT64_LIMIT) - _INT64_LIMIT
        self._put(keys[0], str(total).encode())
        return total

    def compare_set(self, keys: Sequence[str], expected: bytes, desired: bytes) -> bytes:
        if self.values.get(keys[0], b"") == expected:
            self._put(keys[0], desired)
        return self.values.get(keys[0], expected)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self.has(key) for key in keys)

    def delete_key(self, keys: Sequence[str]) -> bool:
        self.changed.append(keys[0])
        self._known_present.clear()
        existed = self.values.pop(keys[0], None) is not None
        return existed or self.kind is StoreKind.FILE

    def num_keys(self, keys: Sequence[str]) -> int:
        return len(self.values) + len(self.own_keys)

    def list_keys(self, keys: Sequence[str]) -> list[str]:
        # A FileStore cuts the program's prefix of one character off its own keys too.
        own = (key[1:] for key in self.own_keys if self.kind is StoreKind.FILE)
        return [*self.values, *own]

    def queue_push(self, keys: Sequence[str], value: bytes) -> None:
        self.queues[keys[0]].append(value)
        self.changed.append(keys[0])

    def queue_pop(self, keys: Sequence[str]) -> bytes | ErrorReply:
        queue = self.queues[keys[0]]
        return queue.popleft() if queue else stores.QUEUE_EMPTY

    def queue_len(self, keys: Sequence[str]) -> int:
        return len(self.queues[keys[0]])

    def get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.values.get(key, b"") for key in keys]
