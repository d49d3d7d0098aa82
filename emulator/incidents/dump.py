"""One rank's dump, reduced to the columns that the diagnosis needs."""

from __future__ import annotations

import functools
from array import array
from dataclasses import dataclass, field

from emulator.incidents.entries import Membership, RecordedOp
from emulator.model.source import CallSite

PENDING = -1  # in place of the time at which an entry ended


@dataclass(eq=False)
class Dump:
    """Each column has one row for each entry, oldest first. Times are in nanoseconds."""

    operations: list[RecordedOp]
    sites: list[CallSite]
    seqs: array[int]
    posted: array[int]
    ended: array[int]  # 0 if the entry has ended but no time was recorded
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by group name
    is_whole: bool = True  # no entry has been overwritten or left out
    has_a_kernel_running: bool = False  # known only under TORCH_NCCL_ENABLE_TIMING
    taken: int = 0  # when the dump was written, if an entry reveals that
    # Groups in which messages consumed sequence numbers, so that the numbers differ between ranks.
    misnumbered: set[Membership] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.operations)

    @property
    def backend(self) -> str | None:
        return self.operations[0].membership.backend if self.operations else None

    @functools.cached_property
    def latest(self) -> int:
        """The last time in any entry. The dump was taken no earlier."""
        return max(max(self.posted, default=0), max(self.ended, default=0))

    @functools.cached_property
    def first_pending(self) -> int:
        return self.ended.index(PENDING) if PENDING in self.ended else len(self)
