"""Gloo's algorithms as sends, receives and waits, to tell who waits where, and for whom."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emulator.backends.gloo import ring
from emulator.model.operations import OPERATIONS, OpKind, Signature
from emulator.network.patterns import Pattern

# Larger groups are not simulated, because the work grows with the square of the size.
MOST_SIMULATED = 128


def _algorithm(kind: OpKind) -> Pattern:
    """Gloo follows an operation's pattern, but it has no reduce-scatter and no sparse sum."""
    if kind is OpKind.SPARSE_ALL_REDUCE:
        return Pattern.ALL_GATHER
    pattern = OPERATIONS[kind].pattern
    return Pattern.ALL_REDUCE if pattern is Pattern.REDUCE_SCATTER else pattern


ALGORITHMS = {kind: _algorithm(kind) for kind in OpKind}


class _Instruction(NamedTuple):
    is_wait: bool
    is_send: bool
    peer: int


def _send(peer: int) -> tuple[_Instruction, _Instruction]:
    """Returns the start of a send, and the wait for it."""
    return _Instruction(False, True, peer), _Instruction(True, True, peer)


def _recv(peer: int) -> tuple[_Instruction, _Instruction]:
    return _Instruction(False, False, peer), _Instruction(True, False, peer)


def _two_in_flight(rounds: list[list[tuple[_Instruction, _Instruction]]]) -> Iterator[_Instruction]:
    """Each round starts its transfers, and waits for those of two rounds before."""
    for earlier, current in zip([[], [], *rounds], [*rounds, [], []], strict=True):
        yield from (wait for _, wait in earlier)
        yield from (start for start, _ in current)


def _round_the_ring(
    signature: Signature, position: int, size: int, lead: int, rounds: int
) -> Iterator[_Instruction]:
    """A small tensor leaves segments empty, and those are not sent."""
    segment = ring.segment_bytes(signature, size)
    total = ring.segment_count(signature, size)

    def moves(round_: int) -> list[tuple[_Instruction, _Instruction]]:
        shares = {
            _recv((position + 1) % size): position + lead + 1,
            _send((position - 1) % size): position + lead,
        }
        starts = {move: (share * total // size + round_) % total for move, share in shares.items()}
        return [move for move, start in starts.items() if start * segment < signature.nbytes]

    return _two_in_flight([moves(round_) for round_ in range(rounds)])


def _all_reduce(signature: Signature, position: int, size: int) -> Iterator[_Instruction]:
    rounds = ring.segment_count(signature, size) // size * (size - 1)
    yield from _round_the_ring(signature, position, size, 1, rounds)
    yield from _round_the_ring(signature, position, size, 0, rounds)


def _reduce(signature: Signature, position: int, size: int) -> Iterator[_Instruction]:
    total, root = ring.segment_count(signature, size), signature.root or 0
    yield from _round_the_ring(signature, position, size, 1, total - 2)
    share = total // size * ring.segment_bytes(signature, size)
    owners = [
        member for member in range(size) if member != root and member * share < signature.nbytes
    ]
    if position == root:
        moves = [_recv(owner) for owner in owners]
    else:
        moves = [_send(root)] if position in owners else []
    yield from _two_in_flight([moves])


def _gathering_ring(signature: Signature, position: int, size: int) -> Iterator[_Instruction]:
    return _two_in_flight(
        [[_send((position + 1) % size), _recv((position - 1) % size)]] * 2 * (size - 1)
    )


def _barrier(signature: Signature, position: int, size: int) -> Iterator[_Instruction]:
    for bit in range((size - 1).bit_length()):
        moves = _recv((position - (1 << bit)) % size), _send((position + (1 << bit)) % size)
        yield from (start for start, _ in moves)
        yield from (wait for _, wait in moves)


SCHEDULES: dict[Pattern, Callable[[Signature, int, int], Iterator[_Instruction]]] = {
    Pattern.ALL_REDUCE: _all_reduce,
    Pattern.REDUCE: _reduce,
    Pattern.ALL_GATHER: _gathering_ring,
    Pattern.BARRIER: _barrier,
}


class Crossing(NamedTuple):
    """Data or word of readiness, on its way from one member to another.

    A sender waits for word that the receiver is ready. It is done once it has written its data,
    whether or not that arrives.
    """

    source: int
    target: int
    is_early: bool = False  # word that its source sends as soon as it starts the operation


def stuck_sending(
    signature: Signature,
    position: int,
    size: int,
    present: frozenset[int],
    lost: frozenset[Crossing],
) -> bool:
    """For an algorithm with a schedule: whether the member is left waiting for a send."""
    stuck = _simulate(signature, size, present, lost).stuck if size <= MOST_SIMULATED else {}
    return stuck.get(position, False)


def needed_in_a_reduce(signature: Signature, position: int, size: int) -> frozenset[int] | None:
    """A tensor too small to give every member a share lets some finish early. None means all."""
    shares = signature.nbytes / (2 * ring.segment_bytes(signature, size))
    if size > MOST_SIMULATED or shares > size - 1:
        return None
    return frozenset([position, *(each.source for each in crossings(signature, size)[position])])


def needs_every_link(signature: Signature, size: int) -> bool:
    """Whether each member depends on all the links of the schedule, or is taken to."""
    algorithm = ALGORITHMS[signature.kind]
    if size > MOST_SIMULATED or algorithm is Pattern.BARRIER:
        return size > MOST_SIMULATED
    if algorithm is Pattern.ALL_GATHER:
        return size > 2
    if ring.segment_count(signature, size) > 2 * size:
        return True
    has_two_shares = signature.nbytes > 2 * ring.segment_bytes(signature, size)
    return algorithm is Pattern.ALL_REDUCE and has_two_shares


@functools.lru_cache(maxsize=64)
def crossings(signature: Signature, size: int) -> dict[int, frozenset[Crossing]]:
    """Returns what must arrive for each member to finish, however indirectly."""
    return _simulate(signature, size, frozenset(range(size)), frozenset()).behind


class _Simulation(NamedTuple):
    stuck: dict[int, bool]  # for each member that is stuck, whether it is in a send
    behind: dict[int, frozenset[Crossing]]  # what each has depended on


class _Started(NamedTuple):
    """A send or a receive."""

    behind: frozenset[Crossing]
    is_early: bool


@functools.lru_cache(maxsize=8)
def _simulate(
    signature: Signature, size: int, present: frozenset[int], lost: frozenset[Crossing]
) -> _Simulation:
    schedule = SCHEDULES[ALGORITHMS[signature.kind]]
    programs = {position: schedule(signature, position, size) for position in present}
    behind = dict.fromkeys(present, frozenset[Crossing]())
    started: defaultdict[tuple[int, bool, int], list[_Started]] = defaultdict(list)
    ended: Counter[tuple[int, bool, int]] = Counter()
    stuck: dict[int, _Instruction] = {}

    def end_a_transfer(position: int, is_send: bool, peer: int) -> bool:
        own, theirs = (position, is_send, peer), started[peer, not is_send, position]
        if (nth := ended[own]) == len(theirs):
            return False
        if is_send:
            needed = {Crossing(peer, position, theirs[nth].is_early)}
        else:
            needed = {
                Crossing(position, peer, started[own][nth].is_early),
                Crossing(peer, position),
            }
        if has_arrived := lost.isdisjoint(needed):
            ended[own] += 1
            behind[position] = behind[position].union(theirs[nth].behind, needed)
        return has_arrived

    runnable = set(present)
    while runnable:
        instruction = stuck.pop(position := runnable.pop(), None) or next(programs[position], None)
        while instruction is not None:
            is_wait, is_send, peer = instruction
            if not is_wait:
                so_far = behind[position]
                started[position, is_send, peer].append(_Started(so_far, is_early=not so_far))
                runnable |= {peer} & stuck.keys()
            elif not end_a_transfer(position, is_send, peer):
                stuck[position] = instruction
                break
            instruction = next(programs[position], None)
    return _Simulation({position: each.is_send for position, each in stuck.items()}, behind)
