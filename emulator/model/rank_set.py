"""A sorted tuple of ranks, for worlds so large that searching a plain tuple is too slow."""

from __future__ import annotations

import bisect
import functools
from typing import Any


class RankSet(tuple[int, ...]):
    """The ranks must be distinct and ascending. A RankSet equals the plain tuple of its ranks."""

    def __contains__(self, rank: Any) -> bool:
        index = bisect.bisect_left(self, rank) if isinstance(rank, int) else len(self)
        return index < len(self) and self[index] == rank

    def index(self, rank: Any, *_: object) -> int:
        index = bisect.bisect_left(self, rank)
        if index == len(self) or self[index] != rank:
            raise ValueError(f"rank {rank} is not among them")
        return index

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()
