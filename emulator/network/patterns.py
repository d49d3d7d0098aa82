"""The shapes that an operation's traffic can take. They decide its route and its cost."""

from __future__ import annotations

import enum


class Pattern(enum.Enum):
    ALL_REDUCE = "all_reduce"  # a reduce-scatter and then an all-gather, or a tree
    ALL_GATHER = "all_gather"  # every share goes once round a ring
    REDUCE_SCATTER = "reduce_scatter"  # the same, reducing on the way
    BROADCAST = "broadcast"  # the whole buffer passes from the root through all members
    REDUCE = "reduce"  # the same towards the root
    ALL_TO_ALL = "all_to_all"  # a message between each pair of members
    STAR = "star"  # a message between the root and each other member
    BARRIER = "barrier"  # no data, but every member hears from every other
    MESSAGE = "message"  # from one rank to another
