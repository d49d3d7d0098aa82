"""Fitting a report on one screen."""

from __future__ import annotations

import re
from collections.abc import Sequence

COLUMNS = 120
LINES = 36  # the command line adds a few of its own

_SHORTEST_LINE = 40
# Where a sentence is best broken, and where else it can be.
_BREAKS = (
    re.compile(r"(?<=[;:]) | (?=while |\(the )"),
    re.compile(r"(?<=[^\d.],) "),
    re.compile(" "),
)


def wrap(text: str, indent: str) -> list[str]:
    """A word that is too long, as a path may be, stays whole."""
    lines = []
    while len(text) > COLUMNS:
        start = max(_SHORTEST_LINE, len(indent) + 1)
        places = ([it.start() for it in each.finditer(text, start)] for each in _BREAKS)
        fitting = (max((at for at in own if at <= COLUMNS), default=0) for own in places)
        if not (at := next(filter(None, fitting), 0) or max(text.find(" ", COLUMNS), 0)):
            break
        lines.append(text[:at].rstrip())
        text = indent + text[at:].lstrip(" ")
    return [*lines, text]


def cut(text: str) -> str:
    return text if len(text) <= COLUMNS else f"{text[: COLUMNS - 3]}..."


def first_few(entries: Sequence[str], most: int, lead: str) -> str:
    """Each after `lead`."""
    shown = list(entries if len(entries) <= most else entries[: most - 1])
    shown += [f"and {len(entries) - len(shown)} more"] * (len(shown) < len(entries))
    return "\n".join(
        part for it in shown for line in f"{lead}: {it}".split("\n") for part in wrap(line, "  ")
    )


def height(*parts: str) -> int:
    """With an empty line after each."""
    return sum(part.count("\n") + 2 for part in parts if part)
