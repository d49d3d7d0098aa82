"""How many nodes a job may have, which take part in an attempt, and how its ranks are numbered."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple


class NodeRange(NamedTuple):
    """A job starts on the most nodes, and goes on with no fewer than the least."""

    least: int
    most: int

    @classmethod
    def read(cls, written: object) -> NodeRange | None:
        """Takes a number, "MIN:MAX", or a pair. Returns None for anything else."""
        parts = written.split(":") if isinstance(written, str) else written
        parts = parts if isinstance(parts, list | tuple) else [parts]
        words = [str(part).strip() for part in parts if isinstance(part, str | Integral)]
        bounds = [int(word) for word in words if word.isdecimal() and len(word) < 20]
        if not 0 < len(parts) == len(bounds) <= 2 or not 0 < bounds[0] <= bounds[-1]:
            return None
        return cls(bounds[0], bounds[-1])


@dataclass(frozen=True)
class ActiveNodes:
    """A node's *first* number is the one that it had in the first attempt. So is a rank's."""

    nodes: tuple[int, ...]  # their first numbers, ascending
    max_nodes: int
    ranks_per_node: int
    restart_counts: tuple[int, ...]  # as each node's agent has counted them
    restarts_used: int = 0  # of those that `max_restarts` allows; letting a node join is free
    next_join: int | None = None  # when the first of the missing nodes is back

    @classmethod
    def at_first(cls, world: int, nodes: int) -> ActiveNodes:
        return cls(tuple(range(nodes)), nodes, world // nodes, (0,) * nodes)

    @property
    def is_everyone(self) -> bool:
        return len(self.nodes) == self.max_nodes

    def first_number(self, rank: int) -> int:
        node, local = divmod(rank, self.ranks_per_node)
        return self.nodes[node] * self.ranks_per_node + local

    def numbers_of(self, first_numbers: Iterable[int]) -> tuple[int, ...]:
        """Returns what those ranks are numbered in this attempt, without any that are missing."""
        size, places = self.ranks_per_node, {node: i for i, node in enumerate(self.nodes)}
        present = (divmod(rank, size) for rank in first_numbers if rank // size in places)
        return tuple(places[node] * size + local for node, local in present)
