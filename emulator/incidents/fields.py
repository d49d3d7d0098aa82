"""Taking values of known types and bounded sizes out of a file's plain data."""

from __future__ import annotations

from typing import Any

from emulator.incidents.plain_data import UnreadableDump
from emulator.model.operations import Shape

LONGEST_TEXT = 1000
MOST_DIMENSIONS = 64


def _wrong(what: str) -> UnreadableDump:
    return UnreadableDump(f"it has {what} in the wrong place")


def text(value: object) -> str:
    """Returns a bounded string, with line breaks and terminal control codes escaped."""
    if not isinstance(value, str):
        raise _wrong("something other than text")
    value = value[:LONGEST_TEXT]
    if value.isprintable():
        return value
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in value)


def count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise _wrong("something other than a count")
    return int(value)


def items(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise _wrong("something other than a list")
    return value


def mapping(value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise _wrong("something other than a dict")
    return value


def shape(value: object) -> Shape:
    if len(sizes := items(value)) > MOST_DIMENSIONS:
        raise UnreadableDump(f"it has a tensor of more than {MOST_DIMENSIONS} dimensions")
    return tuple(map(count, sizes))


class WorkBudget:
    """Bounds the work on one file, since a small pickle can refer to one long list many times."""

    def __init__(self, file_bytes: int) -> None:
        self._left = 200 * file_bytes + 100_000

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise UnreadableDump("it repeats its parts more often than a dump does")
