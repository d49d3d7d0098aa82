"""Snapshots of what every rank waits for, which cost only as much as has changed between them."""

from __future__ import annotations

import bisect
import functools
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from operator import itemgetter
from typing import Any

_Changes = dict[int, list[tuple[int, Any]]]  # for each rank, its waits with their versions


class WaitHistory:
    """A failure that goes round a ring of n ranks takes n snapshots, each of n waits."""

    def __init__(self, waits: Iterable[tuple[int, Any]]) -> None:
        self.first = {index: wait for index, wait in waits if wait is not None}
        self._changes: _Changes = {}
        self._version = 0

    def snapshot(self, changed: Iterable[tuple[int, Any]]) -> Mapping[int, Any]:
        """Takes the waits that may have changed since the snapshot before."""
        self._version += 1
        for index, wait in changed:
            self._changes.setdefault(index, []).append((self._version, wait))
        return _Snapshot(self.first, self._changes, self._version)


class _Snapshot(Mapping[int, Any]):
    def __init__(self, first: dict[int, Any], changes: _Changes, version: int) -> None:
        self._first, self._changes, self._version = first, changes, version

    def _wait_of(self, index: int) -> Any:
        changes = self._changes.get(index, ())
        count = bisect.bisect_right(changes, self._version, key=itemgetter(0))
        return changes[count - 1][1] if count else self._first.get(index)

    def __getitem__(self, index: int) -> Any:
        if (wait := self._wait_of(index)) is None:
            raise KeyError(index)
        return wait

    @functools.cached_property
    def _all(self) -> dict[int, Any]:
        indices = sorted(self._first.keys() | self._changes.keys())
        return {index: wait for index in indices if (wait := self._wait_of(index)) is not None}

    def __iter__(self) -> Iterator[int]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def items(self) -> ItemsView[int, Any]:
        return self._all.items()

    def values(self) -> ValuesView[Any]:
        return self._all.values()
