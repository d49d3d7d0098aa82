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


class DeadLinks(NamedTuple):
    """What one fault keeps from arriving."""

    links: frozenset[tuple[int, int]]  # from one position to another
    early: frozenset[int]  # what depends on these members alone got across before


def stuck_members(
    signature: Signature, size: int, present: frozenset[int], dead: tuple[DeadLinks, ...]
) -> dict[int, bool]:
    """For an algorithm with a schedule: for each member that is stuck, whether it is in a send."""
    if ALGORITHMS[signature.kind] is Pattern.ALL_GATHER:
        signature = Signature(OpKind.ALL_GATHER)  # all sizes share one schedule, and so the cache
    return _simulate(signature, size, present, dead).stuck if size <= MOST_SIMULATED else {}


def needs_every_link(signature: Signature, size: int) -> bool:
    """Whether each member depends on all the links of the schedule, or is taken to."""
    if size > MOST_SIMULATED or ALGORITHMS[signature.kind] is not Pattern.ALL_REDUCE:
        return size > MOST_SIMULATED
    return signature.nbytes > 2 * ring.segment_bytes(
        signature, size
    )  # more than one member's share


def needed_in_a_reduce(signature: Signature, position: int, size: int) -> frozenset[int] | None:
    """A tensor too small to give every member a share lets some finish early. None means all."""
    shares = signature.nbytes / (2 * ring.segment_bytes(signature, size))
    if size > MOST_SIMULATED or shares > size - 1:
        return None
    return _simulate(signature, size, frozenset(range(size)), ()).heard_from[position]


class _Simulation(NamedTuple):
    stuck: dict[int, bool]  # for each member that is stuck, whether it is in a send
    heard_from: dict[int, frozenset[int]]  # whose data has reached each, however indirectly


@functools.lru_cache(maxsize=8)
def _simulate(
    signature: Signature, size: int, present: frozenset[int], dead: tuple[DeadLinks, ...]
) -> _Simulation:
    schedule = SCHEDULES[ALGORITHMS[signature.kind]]
    programs = {position: schedule(signature, position, size) for position in present}
    heard_from = {position: frozenset([position]) for position in present}
    started: defaultdict[tuple[int, bool, int], list[frozenset[int]]] = defaultdict(list)
    ended: Counter[tuple[int, bool, int]] = Counter()
    stuck: dict[int, _Instruction] = {}

    def is_lost(source: int, target: int, depends_on: frozenset[int]) -> bool:
        return any((source, target) in links and not depends_on <= early for links, early in dead)

    def end_a_transfer(position: int, is_send: bool, peer: int) -> bool:
        """A sender waits for word that the receiver is ready, and is done once it has written."""
        own, answers = (position, is_send, peer), started[peer, not is_send, position]
        if ended[own] == len(answers):
            return False
        ours, theirs = started[own][ended[own]], answers[ended[own]]
        if is_send and is_lost(peer, position, theirs):
            return False
        if not is_send and (
            is_lost(position, peer, ours) or is_lost(peer, position, ours | theirs)
        ):
            return False
        ended[own] += 1
        heard_from[position] |= theirs
        return True

    runnable = set(present)
    while runnable:
        instruction = stuck.pop(position := runnable.pop(), None) or next(programs[position], None)
        while instruction is not None:
            is_wait, is_send, peer = instruction
            if not is_wait:
                started[position, is_send, peer].append(heard_from[position])
                runnable |= {peer} & stuck.keys()
            elif not end_a_transfer(position, is_send, peer):
                stuck[position] = instruction
                break
            instruction = next(programs[position], None)
    return _Simulation(
        {position: instruction.is_send for position, instruction in stuck.items()}, heard_from
    )
