"""What a diagnosis is made of."""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from emulator.model.source import Frame, Site
from emulator.model.tracebacks import Traceback

T = TypeVar("T")

MOST_ALIKE = 4  # rows that differ only in a detail; more are told as one
_DIGITS = b"0123456789"
_NUMBER = re.compile("([0-9]+)")


class Verdict(str, enum.Enum):
    """Among causes of the same instant, the earlier here comes first."""

    RACE = "race"
    MISMATCH = "mismatch"
    CRASH = "crash"
    HANG = "hang"
    TIMEOUT = "timeout"
    UNDECIDED = "undecided"  # dryrank can't judge the program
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
        Verdict.CRASH: ["died", "exception", "store-lost"],
        Verdict.HANG: [
            "blocked-outside",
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
        ],
        Verdict.TIMEOUT: ["slow-link", "slow-operation", "slow-rank", "slow-store"],
        Verdict.UNDECIDED: [
            "deadline",
            "inconclusive-dumps",
            "no-data",
            "uneven-work",
            "unseen-ranks",
            "unsupported",
            "wall-limit",
        ],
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


class MismatchLocation(NamedTuple):
    """Where ranks disagree."""

    members: tuple[int, ...]  # of the group
    seq: int


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    rows: tuple[Row, ...]
    advice: str
    culprits: tuple[int, ...]
    time: int
    survived: bool = False  # the program caught the error and got past it
    traceback: Traceback | None = None
    attempt: int | None = None  # in a run that had several
    was_restarted: bool = False  # and a restart got past it
    scene: MismatchLocation | None = None

    @property
    def verdict(self) -> Verdict:
        """Getting past an error makes a warning of it, but not of what dryrank could not see."""
        verdict, got_past = CODES[self.code], self.survived or self.was_restarted
        return Verdict.WARNING if got_past and verdict is not Verdict.UNDECIDED else verdict


def fold(entries: Iterable[tuple[int, str, Site]]) -> tuple[Row, ...]:
    """One row for each distinct text and place, in order of first appearance."""
    alike: defaultdict[tuple[str, Site], list[int]] = defaultdict(list)
    for rank, text, site in entries:
        alike[text, site].append(rank)
    return merge([(ranks, text, site) for (text, site), ranks in alike.items()])


def merge(parts: Sequence[tuple[Collection[int], str, Site]]) -> tuple[Row, ...]:
    """As `fold`, for entries of several ranks each."""
    texts = [text for _, text, _ in parts]
    if len(parts) > MOST_ALIKE:
        texts = _without_varying_numbers(parts)
    alike: defaultdict[tuple[str, tuple[Frame, ...]], set[int]] = defaultdict(set)
    sites = {}
    for text, (ranks, _, site) in zip(texts, parts, strict=True):
        alike[text, site.frames].update(ranks)
        sites[text, site.frames] = site
    return tuple(Row(tuple(sorted(ranks)), key[0], sites[key]) for key, ranks in alike.items())


def _without_varying_numbers(parts: Sequence[tuple[Collection[int], str, Site]]) -> list[str]:
    """Many texts that differ only in some numbers become one, with N for those."""
    texts = [text for _, text, _ in parts]
    bare = [
        (text.encode(errors="replace").translate(None, _DIGITS), at.frames) for _, text, at in parts
    ]
    for alike in partition(range(len(parts)), bare.__getitem__):
        if len({texts[at] for at in alike}) > MOST_ALIKE:
            # What many ranks say stays apart, as that is what the others differ from.
            many = max(2, sum(len(parts[at][0]) for at in alike) // MOST_ALIKE)
            rare = [at for at in alike if len(parts[at][0]) < many]
            common = _pattern_of([texts[at] for at in rare]) if len(rare) > 1 else None
            for at in rare:
                texts[at] = common or texts[at]
    return texts


def _pattern_of(texts: list[str]) -> str | None:
    """None if their numbers are not in the same places."""
    pieces = _NUMBER.split(texts[0])
    varying: set[int] = set()
    pattern = re.compile(re.escape(texts[0]))
    for text in texts:
        if not pattern.fullmatch(text):
            if (own := _NUMBER.split(text))[::2] != pieces[::2]:
                return None
            varying.update(at for at, piece in enumerate(pieces) if piece != own[at])
            parts = ("[0-9]+" if at in varying else re.escape(it) for at, it in enumerate(pieces))
            pattern = re.compile("".join(parts))
    return "".join("N" if at in varying else piece for at, piece in enumerate(pieces))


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
