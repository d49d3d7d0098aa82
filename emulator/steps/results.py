"""What a step's result keeps of a tensor that is too large to list."""

from __future__ import annotations

from typing import NamedTuple

MOST_LISTED = 65_536  # elements


class Summary(NamedTuple):
    shape: tuple[int, ...]
    min: float
    max: float
    hash: int
