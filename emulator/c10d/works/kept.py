"""Keeping the Python half of a `Work` alive: C++ holds one without that, and for unknown time."""

from __future__ import annotations

import sys
from typing import Protocol

# The references to a kept Work while it is tidied: two lists, a loop variable and an argument.
_OWN_REFERENCES = 4
_TIDIED_EACH_CALL = 32  # on average


class KeptWork(Protocol):
    settled: bool

    def release_tensors(self) -> None: ...


class KeptWorks:
    def __init__(self, rank: object = None) -> None:
        self._all: list[KeptWork] = []
        self.with_tensors: list[KeptWork] = []
        self._until_tidying = 0

    def add(self, work: KeptWork) -> None:
        self._all.append(work)
        self.with_tensors.append(work)

    def tidy(self) -> None:
        """Frees the tensors of each settled Work that no Python code holds."""
        self._until_tidying -= 1
        if self._until_tidying > 0:
            return
        busy = []
        for work in self.with_tensors:
            if work.settled and sys.getrefcount(work) <= _OWN_REFERENCES:
                work.release_tensors()
            else:
                busy.append(work)
        self.with_tensors, self._until_tidying = busy, len(busy) // _TIDIED_EACH_CALL
