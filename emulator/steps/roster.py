"""Who is in which group, as one rank sees it. Ranks are the launcher's throughout."""

from __future__ import annotations

from typing import Any, NamedTuple

from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.scenario.step_options import ANY_SOURCE, OnGroup, Peer, rank_of


class Group(NamedTuple):
    handle: Any  # None for the default group, whose connections must close when it is destroyed
    members: tuple[int, ...]


class Roster:
    __slots__ = ("everyone", "groups", "rank", "world")

    def __init__(self, rank: int, everyone: tuple[int, ...]) -> None:
        self.rank = rank
        self.everyone = self.world = everyone  # a new default group may have fewer
        self.groups: dict[str, Group] = {}

    def group(self, options: OnGroup) -> Group:
        if options.group == DEFAULT_GROUP:
            return Group(None, self.world)
        if options.group not in self.groups:
            raise LookupError(f"rank {self.rank} has no group {options.group!r} at this step")
        return self.groups[options.group]

    def forget(self, options: OnGroup) -> None:
        """Destroying the default group destroys all."""
        for name in list(self.groups) if options.group == DEFAULT_GROUP else [options.group]:
            del self.groups[name]

    def torch_rank(self, rank: int) -> int:
        if self.world is self.everyone:
            return rank
        if rank not in self.world:
            raise LookupError(f"rank {rank} is no longer in the default group")
        return self.world.index(rank)

    def root(self, options: OnGroup, rank: Peer | None) -> tuple[int, bool]:
        """As torch numbers it, and whether it is this rank."""
        root = rank_of(rank, self.group(options).members, self.rank)
        return self.torch_rank(root), root == self.rank

    def peer(self, options: OnGroup, peer: Peer) -> int | None:
        return None if peer == ANY_SOURCE else self.root(options, peer)[0]


def prefix_of_a_new_world(attempt: int, count: int) -> str:
    """The keys of the group before are still in the store, with addresses that are now stale."""
    return f"attempt_{attempt}/" * bool(attempt) + f"restart_{count}"
