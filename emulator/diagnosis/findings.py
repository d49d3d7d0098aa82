"""What a diagnosis is made of."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from emulator.trace.source import Frame, Site

T = TypeVar("T")


class Verdict(str, enum.Enum):
    """Among causes of the same instant, the earlier here comes first."""

    RACE = "race"
    MISMATCH = "mismatch"
    CRASH = "crash"
    HANG = "hang"
    TIMEOUT = "timeout"
    WARNING = "warning"


# Users silence findings by these, so they never change.
CODES = {
    code: verdict
    for verdict, codes in {
        Verdict.RACE: ["depends-on-schedule", "input-written", "output-touched", "stale-key"],
        Verdict.MISMATCH: [
            "corrupted-data",
            "dtype-mismatch",
            "group-mismatch",
            "kind-mismatch",
            "layout-mismatch",
            "model-mismatch",
            "rank-mismatch",
            "reduce-op-mismatch",
            "root-mismatch",
            "size-mismatch",
            "split-mismatch",
            "strided-tensor",
            "uneven-split",
        ],
        Verdict.CRASH: ["died", "exception", "store-lost", "unsupported"],
        Verdict.HANG: [
            "blocked-outside",
            "deadline",
            "deadlock",
            "endless-poll",
            "key-never-set",
            "left-early",
            "link-down",
            "lost-write",
            "missing-rank",
            "never-arrived",
            "no-store-server",
            "stalled",
            "unexplained",
            "waited-twice",
            "wall-limit",
        ],
        Verdict.TIMEOUT: ["slow-link", "slow-operation", "slow-rank", "slow-store"],
        Verdict.WARNING: [
            "fault-never-fired",
            "keys-reused",
            "missing-wait",
            "new-group-differs",
            "replica-drift",
            "relies-on-buffering",
            "shape-differs",
            "slow-part",
            "tags-ignored",
            "work-dropped",
        ],
    }.items()
    for code in codes
}

# What a rank that a fault took out of the run is reported as.
REMOVALS = frozenset({"died", "exception", "stalled"})


class Row(NamedTuple):
    """Ranks that did the same thing at the same place."""

    ranks: tuple[int, ...]
    text: str  # `[s]` marks a verb's ending, and `[is|are]` its two forms
    site: Site = Site()


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    rows: tuple[Row, ...]
    advice: str
    culprits: tuple[int, ...]
    time: int
    survived: bool = False  # the program caught the error and got past it
    traceback: str = ""
    attempt: int | None = None  # in a run that had several
    was_restarted: bool = False  # and a restart got past it

    @property
    def verdict(self) -> Verdict:
        return Verdict.WARNING if self.survived or self.was_restarted else CODES[self.code]


def fold(entries: Iterable[tuple[int, str, Site]]) -> tuple[Row, ...]:
    """One row for each distinct text and place, in order of first appearance."""
    alike: defaultdict[tuple[str, tuple[Frame, ...]], list[int]] = defaultdict(list)
    sites = {}
    for rank, text, site in entries:
        alike[text, site.frames].append(rank)
        sites[text, site.frames] = site
    return tuple(Row(tuple(sorted(set(ranks))), key[0], sites[key]) for key, ranks in alike.items())


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    classes: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        classes[key(item)].append(item)
    return list(classes.values())


class Blame(NamedTuple):
    culprits: tuple[int, ...]
    is_certain: bool


def minority(camps: Iterable[Collection[int]]) -> Blame:
    """All but the largest camp. If no camp is the largest, or there is only one, everyone."""
    ordered = sorted(filter(None, camps), key=len, reverse=True)
    is_certain = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    blamed = ordered[1:] if is_certain else ordered
    return Blame(tuple(sorted({rank for camp in blamed for rank in camp})), is_certain)
