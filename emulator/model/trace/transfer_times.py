"""How fast operations crossed the cluster while one of its parts had a fault."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from emulator.model.trace.calls import Call
from emulator.model.trace.injections import Injection

if TYPE_CHECKING:
    from emulator.network.paths import Path
    from emulator.network.sharing import Demand


@dataclass(eq=False)
class TransferTime:
    """A summary of the operations that took one path and that the same fault, or none, slowed."""

    call: Call  # the slowest of them
    path: Path
    since: int
    cause: Injection | None
    demand: Demand  # of the heaviest of them
    slowdown: float = 1
