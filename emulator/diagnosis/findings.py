"""Findings, their codes and rows, and the rule that blames the minority."""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from emulator.model.source import CallSite, Frame
from emulator.model.tracebacks import Traceback

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

MOST_ALIKE = 4  # more rows than this that differ only in a detail are merged into one
_DIGITS = b"0123456789"
_NUMBER = re.compile("([0-9]+)")


class Verdict(str, enum.Enum):
    """Of findings with the same time, the one whose verdict is listed first takes precedence."""

    RACE = "race"
    MISMATCH = "mismatch"
    CRASH = "crash"
    HANG = "hang"
    TIMEOUT = "timeout"
    UNDECIDED = "undecided"  # dryrank can't judge the program
    WARNING = "warning"


# Users silence findings by these codes, so the codes never change.
CODES = {
    code: verdict
    for verdict, codes in {
        Verdict.RACE: [
            "depends-on-schedule",
            "input-written",
            "output-touched",
            "stale-key",
            "stream-race",
        ],
        Verdict.MISMATCH: [
            "corrupted-data",
            "dtype-mismatch",
            "group-mismatch",
            "kind-mismatch",
            "layout-mismatch",
            "model-mismatch",
            "not-reduced",
            "parameter-mismatch",
            "rank-mismatch",
            "reduce-op-mismatch",
            "root-mismatch",
            "size-mismatch",
            "split-mismatch",
            "strided-tensor",
            "uneven-split",
        ],
        Verdict.CRASH: ["died", "exception", "out-of-memory", "store-lost"],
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
            "inconclusive-log",
            "made-up-value",
            "no-data",
            "read-only-files",
            "step-limit",
            "uneven-work",
            "unseen-ranks",
            "unsupported",
            "wall-limit",
        ],
        Verdict.WARNING: [
            "fault-never-fired",
            "keys-reused",
            "missing-wait",
            "never-received",
            "new-group-differs",
            "not-checked",
            "replica-drift",
            "relies-on-buffering",
            "shape-differs",
            "slow-part",
            "tags-ignored",
            "thread-exception",
            "unordered-threads",
            "work-dropped",
            "wrong-gpu",
        ],
    }.items()
    for code in codes
}

# The codes that report a rank which a fault took out of the run.
REMOVALS = frozenset({"died", "exception", "stalled"})


class Row(NamedTuple):
    """Ranks that did the same thing at the same place."""

    ranks: tuple[int, ...]
    text: str  # `[s]` marks a verb's ending, and `[is|are]` its two forms
    site: CallSite = CallSite()


class MismatchLocation(NamedTuple):
    """The operation on which ranks disagree."""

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
    attempt: int | None = None  # set only in a run that had several attempts
    was_restarted: bool = False  # a restart recovered from the error
    location: MismatchLocation | None = None
    is_doubtful: bool = False  # it may come of how dryrank ran the program

    @property
    def verdict(self) -> Verdict:
        """An error that the program got past is only a warning. An undecided one stays so."""
        verdict, got_past = CODES[self.code], self.survived or self.was_restarted
        return Verdict.WARNING if got_past and verdict is not Verdict.UNDECIDED else verdict


def fold(entries: Iterable[tuple[int, str, CallSite]]) -> tuple[Row, ...]:
    """Folds (rank, text, site) entries into one row for each text and site, in order."""
    ranks_by_row: defaultdict[tuple[str, CallSite], list[int]] = defaultdict(list)
    for rank, text, site in entries:
        ranks_by_row[text, site].append(rank)
    return merge([(ranks, text, site) for (text, site), ranks in ranks_by_row.items()])


def merge(parts: Sequence[tuple[Collection[int], str, CallSite]]) -> tuple[Row, ...]:
    """Like `fold`, for entries that each have several ranks."""
    texts = _without_varying_numbers(parts)
    ranks_by_row: defaultdict[tuple[str, tuple[Frame, ...], str | None], set[int]]
    ranks_by_row, sites = defaultdict(set), {}
    for text, (ranks, _, site) in zip(texts, parts, strict=True):
        ranks_by_row[key := (text, site.lines, site.thread)].update(ranks)
        sites[key] = site
    return tuple(
        Row(tuple(sorted(ranks)), key[0], sites[key]) for key, ranks in ranks_by_row.items()
    )


def _without_varying_numbers(parts: Sequence[tuple[Collection[int], str, CallSite]]) -> list[str]:
    """Returns the texts. Where many differ only in some numbers, N replaces those numbers."""
    texts = [text for _, text, _ in parts]
    if len(parts) <= MOST_ALIKE:
        return texts
    skeletons = [
        (text.encode(errors="replace").translate(None, _DIGITS), site.frames)
        for _, text, site in parts
    ]
    for similar in partition(range(len(parts)), skeletons.__getitem__):
        if len({texts[index] for index in similar}) > MOST_ALIKE:
            # A text that many ranks share keeps its numbers: it is what the others differ from.
            many = max(2, sum(len(parts[index][0]) for index in similar) // MOST_ALIKE)
            rare = [index for index in similar if len(parts[index][0]) < many]
            if len(rare) > 1 and (common := _common_form([texts[index] for index in rare])):
                for index in rare:
                    texts[index] = common
    return texts


def _common_form(texts: list[str]) -> str | None:
    """Returns the texts' common form with N for the numbers that vary, or None if there is none."""
    pieces = _NUMBER.split(texts[0])
    varying: set[int] = set()
    pattern = re.compile(re.escape(texts[0]))
    for text in texts:
        if not pattern.fullmatch(text):
            if (other := _NUMBER.split(text))[::2] != pieces[::2]:
                return None
            varying.update(index for index, piece in enumerate(pieces) if piece != other[index])
            parts = (
                "[0-9]+" if index in varying else re.escape(piece)
                for index, piece in enumerate(pieces)
            )
            pattern = re.compile("".join(parts))
    return "".join("N" if index in varying else piece for index, piece in enumerate(pieces))


def group_by(items: Iterable[T], key: Callable[[T], Key]) -> defaultdict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Groups the items by key, in order of first appearance."""
    return list(group_by(items, key).values())


class Blame(NamedTuple):
    culprits: tuple[int, ...]
    is_certain: bool

    @property
    def doubt(self) -> str:
        """The clause that ends a finding's message if the blame is not certain."""
        return "" if self.is_certain else "; with no minority, dryrank can't tell which is wrong"


def minority(sides: Iterable[Collection[int]]) -> Blame:
    """Blames all sides but the largest. If there is a tie, or only one side, blames everyone."""
    ordered = sorted(filter(None, sides), key=len, reverse=True)
    is_certain = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    blamed = ordered[1:] if is_certain else ordered
    return Blame(tuple(sorted({rank for side in blamed for rank in side})), is_certain)
