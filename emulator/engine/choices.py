"""The one source of every decision that could have gone another way."""

from __future__ import annotations

import random
from collections.abc import Sequence


class Choices:
    """Picks among options, and keeps the list of picks. Option 0 is always the plainest.

    Seed 0 is the plain schedule. `recorded` picks are taken first, so a run's list repeats it.
    """

    def __init__(self, seed: int, recorded: Sequence[int] = ()) -> None:
        self.made: list[int] = []
        self._recorded = recorded
        self._random = random.Random(str(seed)) if seed else None

    def pick(self, options: int) -> int:
        if options < 2:
            return 0
        if len(self.made) < len(self._recorded):
            choice = self._recorded[len(self.made)] % options
        else:
            choice = self._random.randrange(options) if self._random else 0
        self.made.append(choice)
        return choice
