"""The links that a Gloo operation needs, and so which cuts stop it.

A sender first waits for word that the receiver is ready. It is done once it has written its data,
whether or not that arrives.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo.schedules import ALGORITHMS
from emulator.model.operations import OpKind, Signature
from emulator.network.patterns import STARS, Pattern

Hops = list[tuple[int, int]]


def _both_ways(pairs: Iterable[tuple[int, int]]) -> Hops:
    return [hop for a, b in pairs if a != b for hop in ((a, b), (b, a))]


def hops(signature: Signature, position: int, size: int) -> Hops:
    """Returns the links, as (from, to) positions, that must be open for this member to finish."""
    kind, algorithm, root = signature.kind, ALGORITHMS[signature.kind], signature.root or 0
    if algorithm is Pattern.MESSAGE:
        assert signature.peer is not None
        sources, targets = ([], [signature.peer]) if kind is OpKind.SEND else ([signature.peer], [])
    elif algorithm is Pattern.BROADCAST:
        relative = (position - root) % size
        path = [(member + root) % size for member in (relative, *gloo.ancestors(relative))]
        children = [(child + root) % size for child in gloo.children(relative, size)]
        return _both_ways(itertools.pairwise(path)) + [(child, position) for child in children]
    elif algorithm in STARS and signature.root is not None:  # a monitored barrier has no root
        peers = list(gloo.neighbours(signature, position, size))
        receives = (algorithm is Pattern.GATHER) == (position == root)
        sources, targets = (peers, []) if receives else ([], peers)
    elif algorithm is Pattern.ALL_TO_ALL:
        sources, targets = list(range(size)), []
    else:
        all_hops = _all_hops(Signature(kind, root=signature.root), size)
        needed = gloo.needs(signature, position, size)
        return all_hops if needed is None else [hop for hop in all_hops if set(hop) <= set(needed)]
    readiness = [(target, position) for target in targets if target != position]
    return _both_ways((source, position) for source in sources) + readiness


@functools.lru_cache(maxsize=16)
def _all_hops(signature: Signature, size: int) -> Hops:
    """Where each result depends on all members, it also depends on all their links."""
    return _both_ways(
        (member, peer)
        for member in range(size)
        for peer in gloo.neighbours(signature, member, size)
    )


def upstream(signature: Signature, origin: int, position: int, size: int) -> int:
    """Returns how far round the ring from `origin` a member is, against the flow of data.

    When `origin` stops, the nearest are the likeliest to have all that they need.
    """
    _, direction = gloo.RINGS.get(ALGORITHMS[signature.kind], (1, 1))
    return (position - origin) * direction % size
