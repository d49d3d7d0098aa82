"""`dryrank.mark`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from emulator.model.trace.marks import Mark
from emulator.model.trace.rank_events import MarkOpened


@contextlib.contextmanager
def mark(name: str = "") -> Iterator[Mark]:
    """Name a stretch of a rank's code, so that its operations can be counted.

    The `Mark` gives the counts inside the rank, and `Result.count` gives them afterwards. Outside
    a run this does nothing, and counts nothing.
    """
    rank_module = sys.modules.get("emulator.runtime.rank_base")  # only a run imports it
    rank, opened = rank_module and rank_module.any_rank(), Mark(name)
    marks = rank.marks if rank else []
    marks.append(opened)
    if rank:
        rank.tell(MarkOpened(name))
    try:
        yield opened
    finally:
        marks.remove(opened)
