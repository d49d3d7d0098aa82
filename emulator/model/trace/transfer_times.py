"""How operations fared on the cluster, while a fault was on one of its parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emulator.model.trace.records import Call, Injection
    from emulator.network.paths import Path
    from emulator.network.sharing import Demand


@dataclass(eq=False)
class TransferTime:
    """All those that took one path, and that the same fault slowed, or none."""

    call: Call  # the slowest
    path: Path
    since: int
    cause: Injection | None
    demand: Demand  # of the heaviest
    slowdown: float = 1
