"""Reporting where a rank uses values that are not real."""

from __future__ import annotations

from collections import Counter

from emulator.model.made_up import Grade, MadeUpUse, Use
from emulator.model.source import CallSite, ErrorInfo, Frame
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from emulator.runtime.rank_base import RankBase

_MOST_DECISIONS = 10_000  # at one line. A loop that waits for a value to change would never end


class MadeUpUses:
    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self._counts = Counter[tuple[Use, tuple[Frame, ...]]]()
        # How many of the numbers that were read at each line have not been seen again.
        self.unfollowed = Counter[CallSite]()

    def report(self, use: Use, site: CallSite) -> int:
        """Returns how often that has now happened there."""
        self._counts[key := (use, site.lines)] += 1
        if self._counts[key] == 1 and not self._rank.is_in_a_fork:
            self._rank.record(MadeUpUse(use, site))
        return self._counts[key]

    def report_unfollowed(self, error: ErrorInfo) -> None:
        """An error that the program raises itself may be its answer to one of those numbers."""
        if error.is_from_python or error.type == "SystemExit":
            for site in +self.unfollowed:
                self.report(Use.UNFOLLOWED, site)


def note_a_decision(grade: Grade) -> None:
    if grade and (rank := current()):
        use = Use.DECIDES if grade is Grade.MADE_UP else Use.ASSUMES_FINITE
        if (
            rank.part(MadeUpUses).report(use, capture_site()) > _MOST_DECISIONS
            and use is Use.DECIDES
        ):
            rank.refuse(f"a loop that has decided on made-up values {_MOST_DECISIONS:,} times")
