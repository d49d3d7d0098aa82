"""What must cross which links for a Gloo operation to end, and so which cuts stop it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo import schedules
from emulator.backends.gloo.schedules import ALGORITHMS, Crossing
from emulator.model.operations import OpKind, Signature
from emulator.network.patterns import STARS, Pattern


def _sending(position: int, targets: Iterable[int]) -> list[Crossing]:
    return [Crossing(target, position, True) for target in targets if target != position]


def _receiving(transfers: Iterable[tuple[int, int]]) -> list[Crossing]:
    """Takes each transfer's sender and receiver."""
    return [each for a, b in transfers if a != b for each in (Crossing(b, a, True), Crossing(a, b))]


def _sources_and_targets(
    signature: Signature, position: int, size: int
) -> tuple[Collection[int], Collection[int]]:
    """For an algorithm in which nothing is passed on."""
    algorithm = ALGORITHMS[signature.kind]
    if algorithm is Pattern.ALL_TO_ALL:
        return range(size), range(size)
    if algorithm is Pattern.MESSAGE:
        peers: Collection[int] = () if signature.peer is None else [signature.peer]
        receives = signature.kind is not OpKind.SEND
    else:
        peers = gloo.neighbours(signature, position, size)
        receives = (algorithm is Pattern.GATHER) == (position == signature.root)
    return (peers, ()) if receives else ((), peers)


def _path_from_root(signature: Signature, position: int, size: int) -> list[int]:
    relative = (position - (root := signature.root or 0)) % size
    return [(member + root) % size for member in (*reversed(gloo.ancestors(relative)), relative)]


def is_alike_for_all(signature: Signature, size: int) -> bool:
    """Whether every member needs every link that the operation uses."""
    is_scheduled = ALGORITHMS[signature.kind] in schedules.SCHEDULES
    return is_scheduled and schedules.needs_every_link(signature, size)


def crossings(signature: Signature, position: int, size: int) -> Collection[Crossing]:
    """Returns what must arrive for this member to finish. The ends are positions."""
    algorithm, root = ALGORITHMS[signature.kind], signature.root or 0
    if is_alike_for_all(signature, size):
        return _on_every_link(Signature(signature.kind, root=signature.root), size)
    if algorithm in schedules.SCHEDULES:
        return schedules.crossings(signature, size)[position]
    if signature.kind is OpKind.MONITORED_BARRIER:
        return _monitored_barrier(position, size)
    if algorithm is Pattern.BROADCAST:
        children = (
            (child + root) % size for child in gloo.children((position - root) % size, size)
        )
        path = _path_from_root(signature, position, size)
        return _receiving(itertools.pairwise(path)) + _sending(position, children)
    sources, targets = _sources_and_targets(signature, position, size)
    return _receiving((source, position) for source in sources) + _sending(position, targets)


def _monitored_barrier(position: int, size: int) -> list[Crossing]:
    """Rank 0 answers only once it has heard from all."""
    answered = [Crossing(0, position)] if position else []
    return _receiving((member, 0) for member in range(size)) + answered


@functools.lru_cache(maxsize=16)
def _on_every_link(signature: Signature, size: int) -> list[Crossing]:
    pairs = ((a, b) for a in range(size) for b in gloo.neighbours(signature, a, size) if a != b)
    return [each for a, b in pairs for each in (Crossing(a, b), Crossing(b, a))]


def is_left_sending(
    signature: Signature,
    position: int,
    size: int,
    started: frozenset[int],
    is_lost: Callable[[Crossing], bool] | None,
) -> bool:
    """Whether a member that times out is waiting for a send, given those that have started."""
    algorithm, root = ALGORITHMS[signature.kind], signature.root or 0
    is_lost = is_lost if size <= schedules.MOST_SIMULATED else None
    if algorithm in schedules.SCHEDULES:
        lost = _lost_on_any_link(signature, size, is_lost) if is_lost else frozenset()
        return schedules.stuck_sending(signature, position, size, started, lost)
    if algorithm is Pattern.BROADCAST:
        path = _path_from_root(signature, position, size)
        is_cut_off = is_lost and any(map(is_lost, _receiving(itertools.pairwise(path))))
        return started.issuperset(path) and not is_cut_off
    if algorithm is Pattern.ALL_TO_ALL:  # it waits for a send and for a receive in turn
        return is_lost is None or all(
            is_lost(Crossing(peer, position, True))
            for peer in started
            if any(map(is_lost, _receiving([(peer, position)])))
        )
    if algorithm in STARS and signature.root is not None:  # a monitored barrier has no root
        return (algorithm is Pattern.SCATTER) == (position == root)
    return signature.kind is OpKind.SEND


def _lost_on_any_link(
    signature: Signature, size: int, is_lost: Callable[[Crossing], bool]
) -> frozenset[Crossing]:
    links = _on_every_link(Signature(signature.kind, root=signature.root), size)
    both_kinds = (Crossing(a, b, is_early) for a, b, _ in links for is_early in (False, True))
    return frozenset(filter(is_lost, both_kinds))


def upstream(signature: Signature, origin: int, position: int, size: int) -> int:
    """Returns how far round the ring from `origin` a member is, against the flow of data.

    When `origin` stops, the nearest are the likeliest to have all that they need.
    """
    _, direction = gloo.RINGS.get(ALGORITHMS[signature.kind], (1, 1))
    return (position - origin) * direction % size
