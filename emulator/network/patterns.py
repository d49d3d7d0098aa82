"""The shapes that an operation's traffic can take. They decide its route and its cost."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Pattern(str, enum.Enum):
    """Each is named after its typical operation, as nccl-tests names it."""

    ALL_REDUCE = "all_reduce"  # a reduce-scatter and then an all-gather, or a tree
    ALL_GATHER = "all_gather"  # every share goes once round a ring
    REDUCE_SCATTER = "reduce_scatter"  # the same, reducing on the way
    BROADCAST = "broadcast"  # the whole buffer passes from the root through all members
    REDUCE = "reduce"  # the same towards the root
    ALL_TO_ALL = "all_to_all"  # a message between each pair of members
    GATHER = "gather"  # a message from each member to the root
    SCATTER = "scatter"  # a message from the root to each member
    BARRIER = "barrier"  # no data, but every member hears from every other
    MESSAGE = "send"  # from one rank to another

    __hash__ = str.__hash__  # Enum's own is written in Python, and so is slow


STARS = frozenset({Pattern.GATHER, Pattern.SCATTER})  # each member talks to the root alone
DIRECT = STARS | {Pattern.ALL_TO_ALL}  # no member passes another's data on


class Load(NamedTuple):
    """All that the cost model needs to know about an operation."""

    pattern: Pattern
    size: int  # in bytes, as nccl-tests counts it: the whole of a rank's larger buffer
    remote: int | None = None  # in an uneven all-to-all, the bytes that go to other nodes
