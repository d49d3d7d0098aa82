"""The links that a Gloo operation needs, and so which cuts stop it, and where."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo import schedules
from emulator.backends.gloo.schedules import ALGORITHMS, DeadLinks
from emulator.backends.outages import Cut, Links, Outage
from emulator.model.operations import OpKind, Signature
from emulator.network.patterns import STARS, Pattern

_SEND_BUFFER = 4 << 20  # the most that Linux takes, by default, of data that is not acknowledged


def _cut_links(signature: Signature, cut: Cut) -> Links:
    """Returns those that an algorithm with a schedule may use."""
    if (key := (signature.kind, signature.root)) not in cut.by_algorithm:
        pairs = ((a, b) for a in range(cut.size) for b in gloo.neighbours(signature, a, cut.size))
        links = (link for a, b in pairs if a != b for link in ((a, b), (b, a)))
        cut.by_algorithm[key] = frozenset(link for link in links if cut.blocks(*link))
    return cut.by_algorithm[key]


def _dead_links(signature: Signature, outage: Outage) -> DeadLinks:
    early = frozenset(filter(outage.was_early, range(outage.cut.size)))
    return DeadLinks(_cut_links(signature, outage.cut), early)


def _path_from_root(signature: Signature, position: int, size: int) -> list[int]:
    relative = (position - (root := signature.root or 0)) % size
    return [(member + root) % size for member in (*reversed(gloo.ancestors(relative)), relative)]


def is_alike_for_all(signature: Signature, size: int) -> bool:
    """Whether every member needs every link that the operation uses."""
    is_scheduled = ALGORITHMS[signature.kind] in schedules.SCHEDULES
    return is_scheduled and schedules.needs_every_link(signature, size)


def is_held_up(signature: Signature, position: int, outage: Outage) -> bool:
    """Whether the member cannot finish, though all have started."""
    algorithm, root, size = ALGORITHMS[signature.kind], signature.root or 0, outage.cut.size
    if algorithm in schedules.SCHEDULES:
        if not _cut_links(signature, outage.cut):
            return False
        return is_alike_for_all(signature, size) or position in schedules.stuck_members(
            signature, size, frozenset(range(size)), (_dead_links(signature, outage),)
        )
    if signature.kind is OpKind.MONITORED_BARRIER:  # rank 0 answers once it has heard from all
        is_unanswered = position != 0 and outage.cut.blocks(0, position)
        return is_unanswered or any(outage.stops_receive(member, 0) for member in range(size))
    is_large = signature.nbytes > _SEND_BUFFER and algorithm is not Pattern.ALL_TO_ALL
    stops_send: Callable[[int, int], bool] = outage.stops_receive if is_large else outage.stops_send
    if algorithm is Pattern.BROADCAST:
        children = gloo.children((position - root) % size, size)
        return outage.stops_receive(*_path_from_root(signature, position, size)) or any(
            stops_send(position, (child + root) % size) for child in children
        )
    peers: Collection[int] = gloo.neighbours(signature, position, size)
    sends = receives = algorithm is Pattern.ALL_TO_ALL
    if algorithm is Pattern.MESSAGE:
        peers = () if signature.peer is None else (signature.peer,)
    if not sends:
        sends = _only_sends(signature, position)
        receives = not sends
    return any(
        (sends and stops_send(position, peer))
        or (receives and outage.stops_receive(peer, position))
        for peer in peers
    )


def _only_sends(signature: Signature, position: int) -> bool:
    """For a message, a gather or a scatter."""
    algorithm = ALGORITHMS[signature.kind]
    if algorithm in STARS:
        return (algorithm is Pattern.SCATTER) == (position == signature.root)
    return signature.kind is OpKind.SEND


def unheard_in_a_monitored_barrier(
    missing: tuple[int, ...], size: int, outages: Sequence[Outage]
) -> tuple[int, ...]:
    if not outages:
        return missing
    cut_off = (at for at in range(size) if any(each.stops_receive(at, 0) for each in outages))
    return tuple(sorted({*missing, *cut_off}))


def is_left_sending(
    signature: Signature,
    position: int,
    size: int,
    started: frozenset[int],
    outages: Sequence[Outage],
) -> bool:
    """Whether a member that times out is waiting for a send, given those that have started."""
    algorithm = ALGORITHMS[signature.kind]
    outages = outages if size <= schedules.MOST_SIMULATED else ()
    if algorithm in schedules.SCHEDULES:
        dead = tuple(_dead_links(signature, outage) for outage in outages)
        return schedules.stuck_members(signature, size, started, dead).get(position, False)
    if algorithm is Pattern.BROADCAST:
        path = _path_from_root(signature, position, size)
        return started.issuperset(path) and not any(each.stops_receive(*path) for each in outages)
    if algorithm is Pattern.ALL_TO_ALL:  # it waits for a send and for a receive in turn
        return all(
            any(each.stops_send(position, peer) for each in outages)
            for outage in outages
            for peer in started
            if outage.stops_receive(peer, position)
        )
    if signature.kind is OpKind.MONITORED_BARRIER:
        is_unready = 0 not in started or any(each.stops_send(position, 0) for each in outages)
        return position != 0 and is_unready
    return _only_sends(signature, position)


def upstream(signature: Signature, origin: int, position: int, size: int) -> int:
    """Returns how far round the ring from `origin` a member is, against the flow of data.

    When `origin` stops, the nearest are the likeliest to have all that they need.
    """
    _, direction = gloo.RINGS.get(ALGORITHMS[signature.kind], (1, 1))
    return (position - origin) * direction % size
