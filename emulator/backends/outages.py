"""A fault on links, as one operation meets it. The ends of a link are positions in the group."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

Links = frozenset[tuple[int, int]]


@dataclass(frozen=True)
class Cut:
    """The links of one group that a fault affects."""

    size: int
    blocks: Callable[[int, int], bool]
    by_algorithm: dict[Hashable, Links] = field(default_factory=dict)  # a backend's cache


class Outage(NamedTuple):
    """A sender first waits for word that the receiver is ready.

    It is done once it has written its data, whether or not that arrives.
    """

    cut: Cut
    was_early: Callable[[int], bool]  # whether what a member could send at its start got across

    def stops_send(self, sender: int, receiver: int) -> bool:
        is_blocked = sender != receiver and self.cut.blocks(receiver, sender)
        return is_blocked and not self.was_early(receiver)

    def stops_receive(self, *path: int) -> bool:
        """Each member on the path passes the data on to the next."""
        return any(
            self.stops_send(sender, receiver)
            or (self.cut.blocks(sender, receiver) and not all(map(self.was_early, path[: at + 2])))
            for at, (sender, receiver) in enumerate(itertools.pairwise(path))
            if sender != receiver
        )
