"""A table of ranks: what each set of them did, and at which of the user's lines."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dryrank.report import layout
from dryrank.report.records import FindingRow, SourceLine, to_spans
from dryrank.report.text import relative_path
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, partition
from emulator.model.source import Frame, within_packages

FRAMES_SHOWN = 3
_MAX_ROWS = 10
_MAX_LINES = 20
_MAX_LABEL_WIDTH = 28
_MAX_SOURCE_LENGTH = 200


class RowSelection(NamedTuple):
    """The rows of a finding that fit in a report."""

    rows: list[FindingRow]
    left_out: str  # a sentence about the others, or empty
    lines: list[str]  # both, as the terminal shows them


def source_line(frame: Frame) -> SourceLine:
    if (source := getattr(frame, "text", None)) is None:  # a frame from a log brings its own
        linecache.checkcache(frame.file)
        source = linecache.getline(frame.file, frame.line).strip()[:_MAX_SOURCE_LENGTH]
    return SourceLine(relative_path(frame.file), frame.line, frame.function, source)


def render_rows(rows: Sequence[Row]) -> list[str]:
    return select_rows(rows, culprits=()).lines


def select_rows(rows: Sequence[Row], culprits: Collection[int]) -> RowSelection:
    shown = {index: _resolve(rows[index]) for index in _by_importance(rows, set(culprits))}
    lengths = [len(row.label) for row in shown.values()]
    width = max((length for length in lengths if length <= _MAX_LABEL_WIDTH), default=2)
    heights = [len(_render_row(row, width)) for row in shown.values()]
    while len(shown) > 2 and sum(heights[: len(shown)]) > _MAX_LINES:
        shown.popitem()
    kept, left_out = [shown[index] for index in sorted(shown)], ""
    lines = [line for row in kept for line in _render_row(row, width)]
    if rest := {rank for index, row in enumerate(rows) if index not in shown for rank in row.ranks}:
        left_out = f"and {len(rows) - len(shown)} more like these, for {wording.ranks(rest)}"
        lines.append(f"  {left_out}")
    return RowSelection(kept, left_out, lines)


def _by_importance(rows: Sequence[Row], culprits: set[int]) -> list[int]:
    """The culprits' rows and the others' alternate, so that neither can crowd the other out."""
    sides = partition(range(len(rows)), lambda index: culprits.issuperset(rows[index].ranks))
    alternating = (index for pair in itertools.zip_longest(*sides) for index in pair)
    return [index for index in alternating if index is not None][:_MAX_ROWS]


def _resolve(row: Row) -> FindingRow:
    # A comprehension or a lambda has a frame of its own on its caller's line.
    shown = row.site._replace(frames=row.site.frames[:FRAMES_SHOWN]).lines
    frames = {(frame.file, frame.line): frame for frame in shown}
    places = list(map(source_line, frames.values()))
    text = wording.conjugate(row.text, len(row.ranks))
    if row.site.thread is not None:
        text = f"on the thread {row.site.thread!r}, {text}"
    return FindingRow(to_spans(row.ranks), wording.ranks(row.ranks), text, places)


def _render_row(row: FindingRow, label_width: int) -> list[str]:
    indent = " " * (label_width + 4)
    lines = layout.wrap(f"  {row.label:{label_width}}  {row.text}", indent)
    return lines + [line for place in row.places for line in _render_place(place, indent)]


def _render_place(place: SourceLine, indent: str) -> list[str]:
    location = f"{indent}{within_packages(place.file)}:{place.line}"
    line = f"{location}   {place.source}"
    if not place.source or len(line) <= layout.COLUMNS:
        return [line.rstrip()]
    if len(location) < layout.COLUMNS / 2:
        return [layout.truncate(line)]
    return [location, layout.truncate(f"{indent}  {place.source}")]
