"""The tasks that are ready to run, in the order of their indices."""

from __future__ import annotations

import bisect
import operator
from typing import Generic, Protocol, TypeVar

_FEW = 16  # newcomers, which are quicker to insert one by one than to sort in


class Indexed(Protocol):
    index: int


T = TypeVar("T", bound=Indexed)


def _descending(task: Indexed) -> int:
    return -task.index


class ReadyQueue(Generic[T]):
    """Adding a task, and taking the first, take constant time however long the queue is."""

    def __init__(self) -> None:
        self._last_first: list[T] = []
        self._unsorted: list[T] = []
        self.add = self._unsorted.append

    def __len__(self) -> int:
        return len(self._last_first) + len(self._unsorted)

    def last_first(self) -> list[T]:
        """Returns the queue's own list, from which the caller may take a task."""
        tasks, unsorted = self._last_first, self._unsorted
        if not unsorted:
            return tasks
        if len(unsorted) > _FEW:
            tasks += unsorted
            tasks.sort(key=operator.attrgetter("index"), reverse=True)
        else:
            for task in unsorted:
                bisect.insort(tasks, task, key=_descending)
        unsorted.clear()
        return tasks

    def discard(self, task: T) -> None:
        tasks = self.last_first()
        place = bisect.bisect_left(tasks, -task.index, key=_descending)
        if place < len(tasks) and tasks[place] is task:
            del tasks[place]
