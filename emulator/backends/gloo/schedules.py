"""Gloo's algorithms as sends, receives and waits, to tell who waits where, and for whom."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emulator.backends.gloo import ring
from emulator.model.operations import Kind, Signature

# Past this the work grows with the square of the size.
_MOST_PLAYED = 128


class _Step(NamedTuple):
    is_wait: bool
    is_send: bool
    peer: int


def _send(peer: int) -> tuple[_Step, _Step]:
    """Its start, and the wait for it."""
    return _Step(False, True, peer), _Step(True, True, peer)


def _recv(peer: int) -> tuple[_Step, _Step]:
    return _Step(False, False, peer), _Step(True, False, peer)


def _two_in_flight(rounds: list[list[tuple[_Step, _Step]]]) -> Iterator[_Step]:
    for earlier, current in zip([[], [], *rounds], [*rounds, [], []], strict=True):
        yield from (wait for _, wait in earlier)
        yield from (start for start, _ in current)


def _round_the_ring(
    signature: Signature, at: int, size: int, lead: int, turns: int
) -> Iterator[_Step]:
    """A small tensor leaves segments empty, and those are not sent."""
    segment = ring.segment_bytes(signature, size)
    total = ring.segment_count(signature, size)

    def moves(turn: int) -> list[tuple[_Step, _Step]]:
        shares = {_recv((at + 1) % size): at + lead + 1, _send((at - 1) % size): at + lead}
        starts = {move: (share * total // size + turn) % total for move, share in shares.items()}
        return [move for move, start in starts.items() if start * segment < signature.nbytes]

    return _two_in_flight([moves(turn) for turn in range(turns)])


def _all_reduce(signature: Signature, at: int, size: int) -> Iterator[_Step]:
    turns = ring.segment_count(signature, size) // size * (size - 1)
    yield from _round_the_ring(signature, at, size, 1, turns)
    yield from _round_the_ring(signature, at, size, 0, turns)


def _reduce(signature: Signature, at: int, size: int) -> Iterator[_Step]:
    total, root = ring.segment_count(signature, size), signature.root or 0
    yield from _round_the_ring(signature, at, size, 1, total - 2)
    share = total // size * ring.segment_bytes(signature, size)
    owners = [it for it in range(size) if it != root and it * share < signature.nbytes]
    moves = [_recv(owner) for owner in owners] if at == root else [_send(root)] * (at in owners)
    yield from _two_in_flight([moves])


def _gathering_ring(signature: Signature, at: int, size: int) -> Iterator[_Step]:
    return _two_in_flight([[_send((at + 1) % size), _recv((at - 1) % size)]] * 2 * (size - 1))


def _barrier(signature: Signature, at: int, size: int) -> Iterator[_Step]:
    for bit in range((size - 1).bit_length()):
        moves = _recv((at - (1 << bit)) % size), _send((at + (1 << bit)) % size)
        yield from (start for start, _ in moves)
        yield from (wait for _, wait in moves)


SCHEDULES: dict[Kind, Callable[[Signature, int, int], Iterator[_Step]]] = {
    Kind.ALL_REDUCE: _all_reduce,
    Kind.REDUCE_SCATTER: _all_reduce,
    Kind.REDUCE: _reduce,
    Kind.ALL_GATHER: _gathering_ring,
    Kind.SPARSE_ALL_REDUCE: _gathering_ring,
    Kind.BARRIER: _barrier,
}


def stuck_sending(signature: Signature, position: int, size: int, came: frozenset[int]) -> bool:
    """For the kinds that have a schedule: whether the member is left waiting for a send."""
    return size <= _MOST_PLAYED and _play(signature, size, came).stuck.get(position, False)


def needed_in_a_reduce(signature: Signature, position: int, size: int) -> frozenset[int] | None:
    """A tensor too small to give every member a share lets some finish early. None for all."""
    shares = signature.nbytes / (2 * ring.segment_bytes(signature, size))
    if size > _MOST_PLAYED or shares > size - 1:
        return None
    return _play(signature, size, frozenset(range(size))).heard_from[position]


class _Play(NamedTuple):
    stuck: dict[int, bool]  # whether in a send
    heard_from: dict[int, frozenset[int]]  # however indirectly


@functools.lru_cache(maxsize=8)
def _play(signature: Signature, size: int, came: frozenset[int]) -> _Play:
    programs = {at: SCHEDULES[signature.kind](signature, at, size) for at in came}
    heard_from = {at: frozenset([at]) for at in came}
    started: defaultdict[tuple[int, bool, int], deque[frozenset[int]]] = defaultdict(deque)
    stuck: dict[int, _Step] = {}
    able = set(came)
    while able:
        step = stuck.pop(at := able.pop(), None) or next(programs[at], None)
        while step is not None:
            is_wait, is_send, peer = step
            if not is_wait:
                started[at, is_send, peer].append(heard_from[at])
                able |= {peer} & stuck.keys()
            elif answers := started[peer, not is_send, at]:
                heard_from[at] |= answers.popleft()
            else:
                stuck[at] = step
                break
            step = next(programs[at], None)
    return _Play({at: step.is_send for at, step in stuck.items()}, heard_from)
