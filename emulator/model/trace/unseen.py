"""Hazards that are about what dryrank could not see, and so blame no rank."""

from __future__ import annotations

from emulator.model.trace.records import Hazard

# From the moment of one of these, the program no longer runs as it really would.
DERAILING = frozenset({"unseen-ranks", "unsupported"})
UNSEEN = DERAILING | {"no-data"}


def is_unseen(remark: object, codes: frozenset[str] = UNSEEN) -> bool:
    return isinstance(remark, Hazard) and remark.code in codes
