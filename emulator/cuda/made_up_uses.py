"""Reporting where a rank uses values that are not real."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from types import FrameType

from emulator.model.made_up import Grade, MadeUpUse, Use
from emulator.model.source import CallSite, ErrorInfo, Frame, Origin, origin
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from emulator.runtime.rank import Rank
from emulator.startup.sitecustomize import report

_MOST_DECISIONS = 10_000  # at one line. A loop that waits for a value to change would never end


class MadeUpUses:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._counts = Counter[tuple[Use, tuple[Frame, ...]]]()
        # How many of the numbers that were read at each line have not been seen again.
        self._unfollowed, self._unseen_integers = Counter[CallSite](), Counter[CallSite]()

    def note_a_number(self, site: CallSite, may_be_an_index: bool) -> Counter[CallSite]:
        """Python takes an index unseen, so that must be seen again before the next message."""
        counts = self._unseen_integers if may_be_an_index else self._unfollowed
        counts[site] += 1
        if may_be_an_index:
            self._rank.due_reports[self._report_integers] = None
        return counts

    def _report_integers(self) -> None:
        sites, self._unseen_integers = +self._unseen_integers, Counter()
        for site in sites:
            self.report(Use.DECIDES, site)

    def report(self, use: Use, site: CallSite) -> int:
        """Returns how often that has now happened there."""
        self._counts[key := (use, site.lines)] += 1
        if self._counts[key] == 1 and self._rank.is_in_a_fork:
            report(self._rank.origin(), made_up=use.name)
        elif self._counts[key] == 1:
            self._rank.record(MadeUpUse(use, site))
        return self._counts[key]

    def report_unfollowed(self, error: ErrorInfo) -> None:
        """An error that the program raises itself may be its answer to one of those numbers."""
        if error.is_from_python or error.type == "SystemExit":
            for site in +self._unfollowed:
                self.report(Use.UNFOLLOWED, site)


def note_a_decision(grade: Grade) -> None:
    if grade and (rank := current()) and not _changes_no_call():
        use = Use.DECIDES if grade is Grade.MADE_UP else Use.ASSUMES_FINITE
        if (
            rank.part(MadeUpUses).report(use, capture_site()) > _MOST_DECISIONS
            and use is Use.DECIDES
        ):
            rank.refuse(f"a loop that has decided on made-up values {_MOST_DECISIONS:,} times")


def _changes_no_call() -> bool:
    """torch's layers look at a mask to choose a kernel, and its TensorBoard writer only logs."""
    file = caller().f_code.co_filename
    return "/torch/nn/modules/" in file or "/torch/utils/tensorboard/" in file


def caller() -> FrameType:
    """Returns the frame that has called dryrank."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(it for it in frames if origin(it.f_code.co_filename) is not Origin.DRYRANK)
