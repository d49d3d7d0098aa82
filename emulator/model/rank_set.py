"""Ranks in ascending order, for worlds in which searching a tuple is too slow."""

from __future__ import annotations

import bisect
import functools
from typing import Any


class RankSet(tuple[int, ...]):
    """Made from distinct ranks in ascending order. It equals the plain tuple of them."""

    def __contains__(self, rank: Any) -> bool:
        at = bisect.bisect_left(self, rank) if isinstance(rank, int) else len(self)
        return at < len(self) and self[at] == rank

    def index(self, rank: Any, *_: object) -> int:
        at = bisect.bisect_left(self, rank)
        if at == len(self) or self[at] != rank:
            raise ValueError(f"rank {rank} is not among them")
        return at

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()
