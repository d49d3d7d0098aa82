"""The firings of faults."""

from __future__ import annotations

from dataclasses import dataclass, field

from emulator.model.faults.fault import Fault
from emulator.model.source import Site


@dataclass(frozen=True, eq=False)
class Injection:
    fault: Fault
    time: int
    victims: tuple[int, ...]
    rank: int | None = None  # whose call triggered the fault; None for a timer
    occasion: str = ""  # as in "before its 5th all_reduce"
    site: Site = field(default_factory=Site)
    keys: tuple[str, ...] = ()  # of the store call that triggered it

    @property
    def until(self) -> float:
        return self.time + self.fault.lasts
