"""Hazards that report a limit of dryrank rather than a mistake, and so blame no rank."""

from __future__ import annotations

from emulator.model.trace.rank_events import Hazard

# After one of these, the program no longer runs as it really would.
DERAILING = frozenset({"unseen-ranks", "unsupported"})
UNSEEN = DERAILING | {"no-data"}


def is_unseen(event: object, codes: frozenset[str] = UNSEEN) -> bool:
    return isinstance(event, Hazard) and event.code in codes
