"""Fitting a report on one screen."""

from __future__ import annotations

import re
from collections.abc import Sequence

COLUMNS = 120
LINES = 36  # the command line adds a few of its own

_MIN_LINE_LENGTH = 40
# Where a line may be broken, from the best place to the worst: clause, comma, any space.
_BREAKS = (
    re.compile(r"(?<=[;:]) | (?=while |\((?:the|step|after step) )"),
    re.compile(r"(?<=[^\d.],) "),
    re.compile(" "),
)


def wrap(text: str, indent: str) -> list[str]:
    """Breaks text into lines. A word that is too long, as a path may be, stays whole."""
    lines = []
    while len(text) > COLUMNS and (end := _line_end(text, max(_MIN_LINE_LENGTH, len(indent) + 1))):
        lines.append(text[:end].rstrip())
        text = indent + text[end:].lstrip(" ")
    return [*lines, text]


def _line_end(text: str, start: int) -> int:
    """Returns 0 if the text has no place to break."""
    for pattern in _BREAKS:
        positions = (match.start() for match in pattern.finditer(text, start))
        if fitting := [position for position in positions if position <= COLUMNS]:
            return fitting[-1]
    return max(text.find(" ", COLUMNS), 0)


def truncate(line: str) -> str:
    return line if len(line) <= COLUMNS else f"{line[: COLUMNS - 3]}..."


def first_few(entries: Sequence[str], limit: int, prefix: str) -> str:
    """Lists at most `limit` entries, each as "prefix: entry"."""
    if len(entries) > limit:
        entries = [*entries[: limit - 1], f"and {len(entries) - limit + 1} more"]
    lines = (line for entry in entries for line in f"{prefix}: {entry}".split("\n"))
    return "\n".join(wrapped for line in lines for wrapped in wrap(line, "  "))


def height(*paragraphs: str) -> int:
    """Counts the lines, with an empty one after each paragraph."""
    return sum(paragraph.count("\n") + 2 for paragraph in paragraphs if paragraph)


def join_paragraphs(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))
