"""Who is in which group, as one rank sees it. Ranks are numbered as the launcher numbers them."""

from __future__ import annotations

from typing import Any, NamedTuple

from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.scenario.step_options import ANY_SOURCE, Peer, rank_of


class NamedGroup(NamedTuple):
    handle: Any  # whatever the interpreter makes its calls on
    members: tuple[int, ...]
    is_member: bool = True


class Roster:
    __slots__ = ("everyone", "groups", "rank", "world")

    def __init__(self, rank: int, everyone: tuple[int, ...]) -> None:
        self.rank = rank
        self.everyone = self.world = everyone  # a later default group may have fewer members
        self.groups: dict[str, NamedGroup] = {}

    def group(self, name: str) -> NamedGroup:
        if name in self.groups:
            return self.groups[name]
        if name == DEFAULT_GROUP:  # holding torch's would keep it connected once it is destroyed
            return NamedGroup(None, self.world)
        raise LookupError(f"rank {self.rank} has no group {name!r} at this step")

    def forget(self, name: str) -> None:
        if name == DEFAULT_GROUP:  # destroying that destroys all
            self.groups.clear()
        else:
            del self.groups[name]

    def torch_rank(self, rank: int) -> int:
        if self.world is self.everyone:
            return rank
        if rank not in self.world:
            raise LookupError(f"rank {rank} is no longer in the default group")
        return self.world.index(rank)

    def resolve(self, group: str, peer: Peer | None) -> int | None:
        """Returns a root or a peer as torch numbers it, and None for any source."""
        if peer == ANY_SOURCE:
            return None
        return self.torch_rank(rank_of(peer, self.group(group).members, self.rank))
