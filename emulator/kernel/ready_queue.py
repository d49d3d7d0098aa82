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
        self.last_first: list[T] = []  # the caller may take a task from it
        self.newcomers: list[T] = []  # not in `last_first` until `sort` is called
        self.add = self.newcomers.append

    def __len__(self) -> int:
        return len(self.last_first) + len(self.newcomers)

    def sort(self) -> None:
        if len(self.newcomers) > _FEW:
            self.last_first += self.newcomers
            self.last_first.sort(key=operator.attrgetter("index"), reverse=True)
        else:
            for task in self.newcomers:
                bisect.insort(self.last_first, task, key=_descending)
        self.newcomers.clear()

    def discard(self, task: T) -> None:
        self.sort()
        tasks = self.last_first
        place = bisect.bisect_left(tasks, -task.index, key=_descending)
        while place < len(tasks) and tasks[place].index == task.index:  # a helper has its rank's
            if tasks[place] is task:
                del tasks[place]
                return
            place += 1
