"""An emulated run and a real run of one trial, side by side."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dryrank.inputs.trials import Trial
from dryrank.report.text import printable
from dryrank.result import FORMAT, Result
from dryrank.running.real_races import Difference, Pair, excuse
from dryrank.running.values import are_same, as_plain, brief
from emulator.diagnosis import wording
from emulator.diagnosis.findings import partition
from emulator.model.trace.records import Call

_COLUMN = 44
# Gloo's sums are emulated bit for bit. Other backends add in an order of their own.
_TOLERANCE_OFF_GLOO = 1e-5

# What is not the same in any two real runs, or in any two builds.
_INCIDENTAL = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\[(enforce fail at )?/[^\]]*:\d+\] ", ""),
        (r"\[[\da-f.:]+\]:\d+", "[address]"),
        (r"connect to \([\w.:-]+, \d+\)", "connect to (address)"),
        (r"\bport: \d+", "port"),
        (r"\b0x[\da-f]{6,}", "0x..."),
        (r"(?s)\s*Exception raised from .*", ""),
    )
]


class Row(NamedTuple):
    difference: Difference
    is_same: bool
    race: str | None  # that accounts for it
    attempt: int | None = None  # in a run that had several

    @property
    def is_wrong(self) -> bool:
        return not self.is_same and self.race is None


@dataclass(frozen=True)
class Comparison:
    emulated: Result
    real: Result
    rows: list[Row]

    @property
    def agrees(self) -> bool:
        return not any(row.is_wrong for row in self.rows)

    @property
    def races(self) -> list[str]:
        return sorted({row.race for row in self.rows if row.race})

    def to_dict(self) -> dict[str, Any]:
        differences = [
            row.difference._asdict() | {"race": row.race, "attempt": row.attempt}
            for row in self.rows
            if not row.is_same
        ]
        return {
            "format": FORMAT,
            "agree": self.agrees,
            "differences": differences,
            "text": str(self),
            "emulated": self.emulated.to_dict(),
            "hardware": self.real.to_dict(),
        }

    def __str__(self) -> str:
        lines = [f"  {'':12}{'emulated':{_COLUMN}}  hardware"]
        for of_an_attempt in partition(self.rows, lambda row: row.attempt):
            lines += _table(of_an_attempt)
        lines += [f"\nnote: {notice}" for notice in self.real.notices]
        return printable("\n".join(lines))


def _table(of_an_attempt: list[Row]) -> Iterator[str]:
    attempt = of_an_attempt[0].attempt
    whole, part = (
        ("the run", "") if attempt is None else (f"attempt {attempt}", f" in attempt {attempt}")
    )
    by_rank = partition(of_an_attempt, lambda row: row.difference.rank)
    for alike in partition(by_rank, lambda rows: tuple(map(_lines_of, rows))):
        ranks = [rows[0].difference.rank for rows in alike]
        yield whole if None in ranks else wording.ranks([r or 0 for r in ranks]) + part
        yield from (line for row in alike[0] for line in _lines_of(row))


def _lines_of(row: Row) -> tuple[str, ...]:
    _, aspect, *sides = row.difference
    mark = "" if row.is_same else f"race: {row.race}" if row.race else "DIFFERS"
    most = 2 if row.is_same else 8
    left, right = (textwrap.wrap(str(side) or "-", _COLUMN, max_lines=most) for side in sides)
    lines = itertools.zip_longest([aspect], left, right, [mark], fillvalue="")
    return tuple(f"  {a:12}{b:{_COLUMN}}  {c:{_COLUMN}}  {d}".rstrip() for a, b, c, d in lines)


def compare(trial: Trial, emulated: Result, real: Result, varies: frozenset[str]) -> Comparison:
    if trial.loaded is not None:
        varies = varies.union(trial.loaded.scenario.varies or ())
    has_restarts = bool(emulated.restarts or real.restarts)
    rows: list[Row] = []
    earlier: list[Pair] = []
    for attempt, results in enumerate(zip(emulated.attempts, real.attempts, strict=False)):
        pair = Pair(trial.job, *results, tuple(earlier))
        rows += _rows(pair, _aspects(pair), varies, attempt if has_restarts else None)
        earlier.append(pair)
    if has_restarts:
        whole = Pair(trial.job, emulated, real, tuple(earlier))
        one, other = (
            f"{_verdict(it)}, after {wording.count(it.restarts, 'restart')}"
            for it in (emulated, real)
        )
        rows[:0] = _rows(whole, [(Difference(None, "outcome", one, other), one == other)], varies)
    return Comparison(emulated, real, rows)


def _rows(
    pair: Pair,
    aspects: Iterable[tuple[Difference, bool]],
    varies: frozenset[str],
    attempt: int | None = None,
) -> Iterator[Row]:
    for difference, is_same in aspects:
        declared = "declared" if difference.aspect in varies else None
        race = None if is_same else excuse(pair, difference) or declared
        yield Row(difference, is_same, race, attempt)


def _aspects(pair: Pair) -> Iterator[tuple[Difference, bool]]:
    results = pair.emulated, pair.real
    one, other = map(_verdict, results)
    yield Difference(None, "outcome", one, other), one == other
    tolerance = 0 if pair.job.backend in (None, "gloo") else _TOLERANCE_OFF_GLOO
    for rank in range(pair.job.world):
        ours, theirs = (result.ranks[rank] for result in results)
        yield Difference(rank, "status", ours.status, theirs.status), ours.status == theirs.status
        if ours.error or theirs.error:
            one, other = (_error(result, rank, pair.time_scale != 1) for result in results)
            yield Difference(rank, "error", one, other), one == other
        values = [as_plain(result.values[rank]) for result in results]
        if any(value is not None for value in values):
            yield _values(rank, values[0], values[1], tolerance)
        if ours.stdout or theirs.stdout:
            yield _sequences(
                rank, "stdout", "line", ours.stdout.splitlines(), theirs.stdout.splitlines()
            )
        calls = [list(map(_operation, own)) for own in pair.calls(rank)]
        yield _sequences(rank, "operations", "call", *calls)


def _verdict(result: Result) -> str:
    if result.outcome == "ok":
        return "ok"
    blamed = f", {wording.ranks(result.culprits)}" if result.culprits else ""
    codes = [finding.code for finding in result.findings if finding.kind == result.outcome]
    return f"{result.outcome}{blamed}{f' [{codes[0]}]' if codes else ''}"


def _error(result: Result, rank: int, is_scaled: bool) -> str:
    if (error := result.ranks[rank].error) is None:
        return ""
    text = f"{error.type}: {error.message}".strip()
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return re.sub(r"\d+ ?(ms|seconds)\b", r"N \1", text) if is_scaled else text


def _values(rank: int, one: Any, other: Any, tolerance: float) -> tuple[Difference, bool]:
    """Where they differ, only the first part that does."""
    is_same, path = are_same(one, other, tolerance), ""
    while not is_same and type(one) is type(other) in (dict, list):
        keys = list(one) if isinstance(one, dict) else range(len(one))
        if len(one) != len(other) or (isinstance(one, dict) and one.keys() != other.keys()):
            break
        key = next(key for key in keys if not are_same(one[key], other[key], tolerance))
        one, other, path = one[key], other[key], f"{path}[{key!r}]"
    shown = [f"{path} = {brief(value)}" if path else brief(value) for value in (one, other)]
    return Difference(rank, "values", *shown), is_same


def _operation(call: Call) -> str:
    source = f" from rank {call.peer}" if call.signature.peer is None and call.partner else ""
    where = "" if call.group.is_default else f" on {wording.group(call.group)}"
    return f"{wording.operation(call)}{source}{where}"


def _sequences(
    rank: int, aspect: str, noun: str, one: list[str], other: list[str]
) -> tuple[Difference, bool]:
    if one == other:
        text = wording.count(len(one), noun) + (f", the last {one[-1]}" if one else "")
        return Difference(rank, aspect, text, text), True
    at = next(at for at, (a, b) in enumerate(itertools.zip_longest(one, other)) if a != b)
    ours, theirs = (
        wording.count(len(side), noun) + (f"; #{at + 1} is {side[at]}" if at < len(side) else "")
        for side in (one, other)
    )
    return Difference(rank, aspect, ours, theirs), False
