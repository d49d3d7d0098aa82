"""`dryrank.mark`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from emulator.model.trace.marks import Mark
from emulator.model.trace.records import MarkOpened


@contextlib.contextmanager
def mark(name: str = "") -> Iterator[Mark]:
    """Name a stretch of a rank's code, so that its operations can be counted.

    Ask the value of the `with` there and then, or the result afterwards. Outside a run this does
    nothing, and counts nothing.
    """
    ranks = sys.modules.get("emulator.runtime.rank")  # which only a run imports
    rank, own = ranks and ranks.current(), Mark(name)
    marks = rank.marks if rank else []
    marks.append(own)
    if rank:
        rank.tell(MarkOpened(name))
    try:
        yield own
    finally:
        marks.remove(own)
