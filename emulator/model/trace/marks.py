"""Counts operations, in a whole run or in a marked section of a rank's code."""

from __future__ import annotations

from collections import Counter

from emulator.errors import InputError
from emulator.model.faults.fault import ANY
from emulator.model.operations import COUNTED_NAMES, KIND_SYNONYMS, OpKind, Signature, counted_as


def kinds_named(kind: str) -> list[OpKind]:
    if (name := KIND_SYNONYMS.get(kind, kind)) not in COUNTED_NAMES:
        choices = ", ".join(COUNTED_NAMES)
        raise InputError(f"unknown kind of operation {kind!r}; choose from {choices}")
    return [each for each in OpKind if name in counted_as(each)]


class Mark:
    """The operations that one rank has made in a marked section of its code."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._calls: Counter[OpKind] = Counter()
        self._bytes: Counter[OpKind] = Counter()

    def add(self, signature: Signature, continues: bool) -> str:
        self._calls[signature.kind] += not continues
        self._bytes[signature.kind] += signature.nbytes
        return self.name

    def count(self, kind: str = ANY) -> int:
        return sum(self._calls[each] for each in kinds_named(kind))

    def bytes(self, kind: str = ANY) -> int:
        return sum(self._bytes[each] for each in kinds_named(kind))
