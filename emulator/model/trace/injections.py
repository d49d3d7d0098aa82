"""The firings of faults, and how fast operations crossed the cluster meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from emulator.model.faults.fault import Fault
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call

if TYPE_CHECKING:
    from emulator.network.paths import TrafficPath
    from emulator.network.sharing import Demand


@dataclass(frozen=True, eq=False)
class Injection:
    fault: Fault
    time: int
    victims: tuple[int, ...]
    rank: int | None = None  # whose call triggered the fault; None for a timer
    trigger_text: str = ""  # as in "before its 5th all_reduce"
    site: CallSite = field(default_factory=CallSite)
    keys: tuple[str, ...] = ()  # of the store call that triggered it

    @property
    def until(self) -> float:
        return self.time + self.fault.lasts


@dataclass(eq=False)
class TransferTime:
    """A summary of the operations that took one path and that the same fault, or none, slowed."""

    call: Call  # the slowest of them
    path: TrafficPath
    since: int
    cause: Injection | None
    demand: Demand  # of the heaviest of them
    slowdown: float = 1
