"""Counts of calls and bytes, broken down by everything that a user can select calls by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from emulator.model.operations import OpKind
from emulator.model.trace.calls import Call, Group

# The fields of a Total before its counts. The rank is None for every member of the group.
_Key = tuple[int | None, Group, OpKind, tuple[str, ...], bool]


class Total(NamedTuple):
    """Each of these ranks has made this many such calls, with this many bytes."""

    ranks: tuple[int, ...]
    group: Group
    kind: OpKind
    marks: tuple[str, ...]
    continues: bool  # as in `Call`
    calls: int
    nbytes: int


class Totals:
    def __init__(self) -> None:
        self.calls = 0  # summed over all ranks
        self._sums: dict[_Key, tuple[int, int]] = {}

    def add(self, calls: Iterable[Call], for_every_member: bool = False) -> Totals:
        """With `for_every_member`, each call stands for the same call by all of its group."""
        repeats = Counter(
            (
                (
                    None if for_every_member else call.rank,
                    call.group,
                    call.signature.kind,
                    call.marks,
                    call.continues,
                ),
                call.signature.nbytes,
            )
            for call in calls
        )
        for (key, nbytes), times in repeats.items():
            count, total = self._sums.get(key, (0, 0))
            self._sums[key] = count + times, total + times * nbytes
            self.calls += times * len(key[1].members) if for_every_member else times
        return self

    def __iter__(self) -> Iterator[Total]:
        for (rank, group, kind, marks, continues), (calls, nbytes) in self._sums.items():
            ranks = group.members if rank is None else (rank,)
            yield Total(ranks, group, kind, marks, continues, calls, nbytes)
