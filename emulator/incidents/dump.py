"""One file, reduced to columns of what the diagnosis needs."""

from __future__ import annotations

import functools
from array import array
from dataclasses import dataclass, field

from emulator.incidents.entries import Membership, Operation
from emulator.model.source import Site

PENDING = -1  # in place of the time at which an entry ended


@dataclass(eq=False)
class Dump:
    """The columns have an item for each operation, from the oldest."""

    operations: list[Operation]
    sites: list[Site]
    seqs: array[int]
    posted: array[int]
    ended: array[int]  # 0 where it is over and nothing says since when
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by group name
    is_whole: bool = True  # no entry has been overwritten or left out
    has_a_kernel_running: bool = False  # known only under TORCH_NCCL_ENABLE_TIMING
    taken: int = 0  # the time of the dump itself, if an entry gives it away
    # Where messages took numbers from the collectives, which then differ between ranks.
    misnumbered: set[Membership] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.operations)

    @property
    def backend(self) -> str | None:
        return self.operations[0].membership.backend if self.operations else None

    @functools.cached_property
    def latest(self) -> int:
        """It was taken no earlier than this."""
        return max(max(self.posted, default=0), max(self.ended, default=0))

    @functools.cached_property
    def first_pending(self) -> int:
        return self.ended.index(PENDING) if PENDING in self.ended else len(self)
