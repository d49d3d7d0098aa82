"""An emulated run and a hardware run of one trial, side by side."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dryrank.inputs.trials import Trial
from dryrank.report.records import RankError
from dryrank.report.schema import ComparisonFile, DifferenceRecord
from dryrank.report.text import printable
from dryrank.result import Result, result_file, trace_of
from dryrank.running.hardware_races import RunPair, explaining_race
from dryrank.running.values import are_same, as_plain, brief
from emulator.backends.registry import DEFAULT_BACKEND, traits_of
from emulator.diagnosis import wording
from emulator.diagnosis.findings import partition
from emulator.model.trace.calls import Call

_COLUMN_WIDTH = 44
# For backends that add in an order of their own, so that sums are not emulated bit for bit.
_INEXACT_TOLERANCE = 1e-5

# Parts of error messages that change from one hardware run, or one build of torch, to the next.
_INCIDENTAL = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\[(enforce fail at )?/[^\]]*:\d+\] ", ""),
        (r"\[[\da-f.:]+\]:\d+", "[address]"),
        (r"connect to \([\w.:-]+, \d+\)", "connect to (address)"),
        (r"\bport: \d+", "port"),
        (r"(?s)(failed to pass monitoredBarrier.*waiting) \d+ms", r"\1 the rest of it"),
        (r"\b0x[\da-f]{6,}", "0x..."),
        (r"(\[\S*UCC\w*\.[ch]pp:\d+\] .*?)?failed to (post|progress UCC) collective, .*?: ", ""),
        (r"\[\S*UCC\w*\.[ch]pp:\d+\] .*?(?=failed to)|, system error code \d+", ""),
        (r"(?s)\s*Exception raised from .*", ""),
    )
]


class ComparisonRow(NamedTuple):
    difference: DifferenceRecord  # its rank is None for the run as a whole
    is_same: bool

    @property
    def is_wrong(self) -> bool:
        return not self.is_same and self.difference.race is None


@dataclass(frozen=True)
class Comparison:
    emulated: Result
    real: Result
    rows: list[ComparisonRow]

    @property
    def agrees(self) -> bool:
        return not any(row.is_wrong for row in self.rows)

    @property
    def races(self) -> list[str]:
        return sorted({diff.race for diff, _ in self.rows if diff.race})

    def to_file(self) -> ComparisonFile:
        return ComparisonFile(
            agree=self.agrees,
            differences=[row.difference for row in self.rows if not row.is_same],
            text=str(self),
            emulated=result_file(self.emulated),
            hardware=result_file(self.real),
        )

    def __str__(self) -> str:
        lines = [f"  {'':12}{'emulated':{_COLUMN_WIDTH}}  hardware"]
        for attempt_rows in partition(self.rows, lambda row: row.difference.attempt):
            lines += _table(attempt_rows)
        lines += [f"\nnote: {notice}" for notice in self.real.notices]
        return printable("\n".join(lines))


def _table(attempt_rows: list[ComparisonRow]) -> Iterator[str]:
    attempt = attempt_rows[0].difference.attempt
    whole = "the run" if attempt is None else f"attempt {attempt}"
    suffix = "" if attempt is None else f" in {whole}"
    by_rank = partition(attempt_rows, lambda row: row.difference.rank)
    for alike in partition(by_rank, lambda rows: tuple(map(_lines_of, rows))):
        ranks = [rows[0].difference.rank for rows in alike]
        yield whole if None in ranks else wording.ranks([r or 0 for r in ranks]) + suffix
        yield from (line for row in alike[0] for line in _lines_of(row))


def _lines_of(row: ComparisonRow) -> tuple[str, ...]:
    diff, is_same = row
    mark = "" if is_same else f"race: {diff.race}" if diff.race else "DIFFERS"
    left, right = (
        textwrap.wrap(side or "-", _COLUMN_WIDTH, max_lines=2 if is_same else 8)
        for side in (diff.emulated, diff.hardware)
    )
    lines = itertools.zip_longest([diff.aspect], left, right, [mark], fillvalue="")
    return tuple(
        f"  {a:12}{b:{_COLUMN_WIDTH}}  {c:{_COLUMN_WIDTH}}  {d}".rstrip() for a, b, c, d in lines
    )


def did_without_gpus(real: Result) -> bool:
    """Whether a backend that uses GPUs where there are any ran on the CPU, as UCC can."""
    trace = trace_of(real)
    used = (group.traits for group in trace.groups)
    return not trace.had_gpus and any(traits.uses_gpus and not traits.needs_gpus for traits in used)


def compare(trial: Trial, emulated: Result, real: Result, varies: frozenset[str]) -> Comparison:
    if trial.loaded is not None:
        varies = varies.union(trial.loaded.scenario.varies or ())
    has_restarts = bool(emulated.restarts or real.restarts)
    rows: list[ComparisonRow] = []
    earlier: list[RunPair] = []
    for attempt, results in enumerate(zip(emulated.attempts, real.attempts, strict=False)):
        pair = RunPair(trial.job, *results, tuple(earlier))
        number = attempt if has_restarts else None
        rows += [_explained(row, pair, varies, number) for row in _compare_attempt(pair)]
        earlier.append(pair)
    if has_restarts:
        whole = RunPair(trial.job, emulated, real, tuple(earlier))
        outcomes = (
            f"{_describe_outcome(result)}, after {wording.count(result.restarts, 'restart')}"
            for result in (emulated, real)
        )
        rows.insert(0, _explained(_compare_texts(None, "outcome", *outcomes), whole, varies, None))
    return Comparison(emulated, real, rows)


def _explained(
    row: ComparisonRow, pair: RunPair, varies: frozenset[str], attempt: int | None
) -> ComparisonRow:
    """Adds the race that explains a difference, and the attempt if the run had several."""
    declared = "declared" if row.difference.aspect in varies else None
    race = None if row.is_same else explaining_race(pair, row.difference) or declared
    return ComparisonRow(replace(row.difference, race=race, attempt=attempt), row.is_same)


def _compare_attempt(pair: RunPair) -> Iterator[ComparisonRow]:
    results = pair.emulated, pair.real
    yield _compare_texts(None, "outcome", *map(_describe_outcome, results))
    traits = traits_of(pair.job.backend) or DEFAULT_BACKEND.traits
    tolerance = 0 if traits.is_bit_exact else _INEXACT_TOLERANCE
    sizes = [wording.count(len(result.ranks), "rank") for result in results]
    if any(len(result.ranks) != pair.job.world for result in results):
        yield _compare_texts(None, "world", *sizes)
    for rank in pair.ranks:
        ours, theirs = (result.ranks[rank] for result in results)
        yield _compare_texts(rank, "status", ours.status, theirs.status)
        if ours.error or theirs.error:
            errors = (_describe_error(each.error, pair.time_scale != 1) for each in (ours, theirs))
            yield _compare_texts(rank, "error", *errors)
        values = [as_plain(result.values[rank]) for result in results]
        if any(value is not None for value in values):
            yield _compare_values(rank, values[0], values[1], tolerance)
        if ours.stdout or theirs.stdout:
            lines = ours.stdout.splitlines(), theirs.stdout.splitlines()
            yield _compare_sequences(rank, "stdout", "line", *lines)
        calls = [list(map(_describe_call, own)) for own in pair.calls(rank)]
        yield _compare_sequences(rank, "operations", "call", *calls)


def _compare_texts(rank: int | None, aspect: str, one: str, other: str) -> ComparisonRow:
    return ComparisonRow(DifferenceRecord(rank, aspect, one, other), one == other)


def _describe_outcome(result: Result) -> str:
    if result.outcome == "ok":
        return "ok"
    blamed = f", {wording.ranks(result.culprits)}" if result.culprits else ""
    codes = [finding.code for finding in result.findings if finding.kind == result.outcome]
    return f"{result.outcome}{blamed}{f' [{codes[0]}]' if codes else ''}"


def _describe_error(error: RankError | None, is_scaled: bool) -> str:
    if error is None:
        return ""
    text = f"{error.type}: {error.message}".strip()
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return re.sub(r"\d+ ?(ms|seconds)\b", r"N \1", text) if is_scaled else text


def _compare_values(rank: int, one: Any, other: Any, tolerance: float) -> ComparisonRow:
    """Of values that differ, shows only the first part that does."""
    is_same, path = are_same(one, other, tolerance), ""
    while not is_same and type(one) is type(other) and type(one) in (dict, list):
        keys = list(one) if isinstance(one, dict) else range(len(one))
        if len(one) != len(other) or (isinstance(one, dict) and one.keys() != other.keys()):
            break
        key = next(key for key in keys if not are_same(one[key], other[key], tolerance))
        one, other, path = one[key], other[key], f"{path}[{key!r}]"
    ours, theirs = (f"{path} = {brief(value)}" if path else brief(value) for value in (one, other))
    return ComparisonRow(DifferenceRecord(rank, "values", ours, theirs), is_same)


def _describe_call(call: Call) -> str:
    source = f" from rank {call.peer}" if call.signature.peer is None and call.partner else ""
    where = "" if call.group.is_default else f" on {wording.group(call.group)}"
    return f"{wording.operation(call, has_context=False)}{source}{where}"


def _compare_sequences(
    rank: int, aspect: str, noun: str, one: list[str], other: list[str]
) -> ComparisonRow:
    if one == other:
        text = wording.count(len(one), noun) + (f", the last {one[-1]}" if one else "")
        return _compare_texts(rank, aspect, text, text)
    index = next(i for i, (a, b) in enumerate(itertools.zip_longest(one, other)) if a != b)
    ours, theirs = (
        wording.count(len(side), noun)
        + (f"; #{index + 1} is {side[index]}" if side[index:] else "")
        for side in (one, other)
    )
    return _compare_texts(rank, aspect, ours, theirs)
