"""Hazards that report a limit of dryrank rather than a mistake, and so blame no rank."""

from __future__ import annotations

from emulator.model.trace.rank_events import Hazard

# After one of these, the program no longer runs as it really would.
INVALIDATING_LIMITS = frozenset({"unseen-ranks", "unsupported"})
EMULATOR_LIMITS = INVALIDATING_LIMITS | {"no-data"}


def is_emulator_limit(event: object, codes: frozenset[str] = EMULATOR_LIMITS) -> bool:
    return isinstance(event, Hazard) and event.code in codes
