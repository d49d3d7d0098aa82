"""Calls added up, by all that they can be asked for by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from emulator.model.operations import Kind
    from emulator.model.trace.records import Call, Group


class Total(NamedTuple):
    """What each of these ranks has made."""

    ranks: tuple[int, ...]
    group: Group
    kind: Kind
    marks: tuple[str, ...]
    continues: bool  # they are further parts of the program's calls
    calls: int
    nbytes: int


class Totals:
    def __init__(self) -> None:
        self.calls = 0  # of all ranks
        # The rank is None for every member of the group.
        self._sums: dict[
            tuple[int | None, Group, Kind, tuple[str, ...], bool], tuple[int, int]
        ] = {}

    def add(self, calls: Iterable[Call], for_every_member: bool = False) -> Totals:
        alike = Counter(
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
        for (key, nbytes), times in alike.items():
            count, total = self._sums.get(key, (0, 0))
            self._sums[key] = count + times, total + times * nbytes
            self.calls += times * len(key[1].members) if for_every_member else times
        return self

    def __iter__(self) -> Iterator[Total]:
        for (rank, group, kind, marks, continues), (calls, nbytes) in self._sums.items():
            ranks = group.members if rank is None else (rank,)
            yield Total(ranks, group, kind, marks, continues, calls, nbytes)
