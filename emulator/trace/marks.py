"""Counting operations, in a whole run or in a stretch of a rank's code."""

from __future__ import annotations

from collections.abc import Iterable

from emulator.errors import InputError
from emulator.faults.model import ANY, COLLECTIVE
from emulator.trace.operations import COUNTED_KINDS, KIND_SYNONYMS, Signature, counted_as

Part = tuple[Signature, bool]  # and whether it only continues the program's call before it


def tally(parts: Iterable[Part], kind: str) -> tuple[int, int]:
    """The number of calls of a kind, and their bytes."""
    if (name := KIND_SYNONYMS.get(kind, kind)) not in (known := (ANY, COLLECTIVE, *COUNTED_KINDS)):
        raise InputError(f"unknown kind of operation {kind!r}; choose from {', '.join(known)}")
    chosen = [part for part in parts if name in counted_as(part[0].kind)]
    return sum(not continues for _, continues in chosen), sum(it.nbytes for it, _ in chosen)


class Mark:
    """The operations that one rank has made in a stretch of its code."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._parts: list[Part] = []

    def add(self, signature: Signature, continues: bool) -> str:
        self._parts.append((signature, continues))
        return self.name

    def count(self, kind: str = ANY) -> int:
        return tally(self._parts, kind)[0]

    def bytes(self, kind: str = ANY) -> int:
        return tally(self._parts, kind)[1]
