"""The default algorithms of UCC's CPU collectives, as the messages that one member exchanges.

A message says nothing of its collective, so members that disagree take each other's data. Each
generator yields the messages of a round, is told how many bytes each receive got, and returns the
member's result.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emulator.backends.gloo.ring import IN_CACHE, Array
from emulator.backends.ucc import arithmetic, knomial
from emulator.model import chunks
from emulator.model.borrowed_buffers import pieces
from emulator.model.operations import OpKind, Signature
from emulator.model.tensors import itemsize

# From these sizes up, in bytes, the library takes another algorithm.
_LARGE, _LARGE_WITH_A_ROOT, _LARGE_FOR_A_PAIR = 4 << 10, 32 << 10, 129


class Message(NamedTuple):
    peer: int
    buffer: Array  # of bytes
    stage: int = 0  # each stage of an algorithm has a tag of its own


class Round(NamedTuple):
    sends: Iterable[Message] = ()
    receives: Iterable[Message] = ()


Steps = Generator[Round, list[int], Sequence[Array]]


class CannotReduce(Exception):
    """The library gives up on the collective, and reports success."""


@dataclass(frozen=True)
class Side:
    """One member's side of a collective."""

    position: int
    size: int
    signature: Signature
    parts: Sequence[chunks.Chunk] | None  # None in a run without data
    reduce_op: str
    can_reduce: bool

    def from_root(self, position: int) -> int:
        return (position - (self.signature.root or 0)) % self.size

    def at(self, from_root: int) -> int:
        return (from_root + (self.signature.root or 0)) % self.size

    def empty(self, nbytes: int) -> Array:
        """Without data, a buffer takes no memory and can't be written."""
        if self.parts is None:
            return np.broadcast_to(np.uint8(0), nbytes)
        (buffer := np.frombuffer(chunks.allocate(nbytes), np.uint8)).fill(0)
        return buffer

    def input(self, nbytes: int, index: int = 0) -> Array:
        """Uses the part up."""
        if self.parts and len(self.parts[index]) == nbytes:
            return np.frombuffer(chunks.writable(self.parts[index]), np.uint8)
        buffer = self.empty(nbytes)
        if self.parts:
            data = np.frombuffer(self.parts[index], np.uint8)[:nbytes]
            buffer[: len(data)] = data
        return buffer

    def elements(self, buffer: Array, span: range) -> Array:
        width = itemsize(self.signature.dtype)
        return buffer[span.start * width : span.stop * width]

    def count(self, nbytes: int) -> range:
        return range(nbytes // itemsize(self.signature.dtype))

    def reduce(self, target: Array, sources: Sequence[Array], is_first: bool = False) -> None:
        """An average is scaled in the first round, so its integers are truncated there."""
        if not self.can_reduce:
            raise CannotReduce
        factor = 1 / self.size if is_first and self.reduce_op == "AVG" else None
        if factor and len(sources) == 1:  # the library adds it to itself, which can overflow
            sources, factor = [*sources, *sources], factor / 2
        for piece in pieces(slice(0, len(target)), IN_CACHE) if self.parts is not None else ():
            values = [source[piece] for source in sources]
            target[piece] = arithmetic.reduce(values, self.signature.dtype, self.reduce_op, factor)

    def join(self, buffers: Sequence[Array]) -> Array:
        if self.parts is None:
            return self.empty(sum(map(len, buffers)))
        return np.concatenate(buffers)


def _exchange_all(side: Side, radix: int, own: Array) -> Steps:
    """Recursive doubling with more than two. A barrier does it with no bytes."""
    radix, position = min(radix, side.size), side.position
    extras = knomial.extras(side.size, radix)
    combine = side.reduce if len(own) else lambda *_: None
    if has_extra := position < 2 * extras:
        if position % 2:
            yield Round([Message(position - 1, own)], [Message(position - 1, own)])
            return [own]
        yield Round(receives=[Message(position + 1, other := side.empty(len(own)))])
        combine(own, [own, other])
    inside = position // 2 if has_extra else position - extras
    for index, members in enumerate(knomial.rounds(inside, side.size - extras, radix)):
        buffers = {2 * at if at < extras else at + extras: side.empty(len(own)) for at in members}
        buffers[position] = own
        peers = [peer for peer in buffers if peer != position]
        sends = [Message(peer, own) for peer in peers]
        yield Round(sends, [Message(peer, buffers[peer]) for peer in peers])
        combine(own, list(buffers.values()), index == 0)
    if has_extra:
        yield Round([Message(position + 1, own)])
    return [own]


def _barrier(side: Side) -> Steps:
    yield from _exchange_all(side, knomial.BARRIER_RADIX, side.empty(0))
    return ()


def _all_reduce(side: Side) -> Steps:
    return _exchange_all(side, knomial.RADIX, side.input(side.signature.nbytes))


def _segments(side: Side, whole: Array) -> list[tuple[Array, dict[int, Array]]]:
    """For each round of halving: this member's segment, and its peers', in the order of adding."""
    me, span, found = side.from_root(side.position), side.count(len(whole)), []
    for members in knomial.rounds(me, side.size, knomial.fitting_radix(side.size)):
        count, own = len(members), members.index(me)
        spans = [knomial.block(span, count, index) for index in range(count)]
        others = ((own - step) % count for step in range(1, count))
        peers = {side.at(members[at]): side.elements(whole, spans[at]) for at in others}
        found.append((side.elements(whole, span := spans[own]), peers))
    return found


def _reduce_segments(side: Side, whole: Array) -> Generator[Round, list[int], None]:
    for index, (own, peers) in enumerate(_segments(side, whole)):
        receives = [Message(peer, side.empty(len(own))) for peer in peers]
        yield Round([Message(*each) for each in peers.items()], receives)
        side.reduce(own, [own, *(each.buffer for each in receives)], index == 0)


def _share_segments(side: Side, whole: Array, has_all: int | None = None) -> Steps:
    for own, peers in reversed(_segments(side, whole)):
        sends = [Message(peer, own, 1) for peer in peers if peer != has_all]
        receives = [Message(peer, segment, 1) for peer, segment in peers.items()]
        yield Round(sends, receives if side.position != has_all else ())
    return [whole]


def _large_all_reduce(side: Side) -> Steps:
    whole = side.input(side.signature.nbytes)
    yield from _reduce_segments(side, whole)
    return (yield from _share_segments(side, whole))


def _reduce(side: Side) -> Steps:
    own = side.input(side.signature.nbytes)
    parent, levels = knomial.tree(side.from_root(side.position), side.size)
    for index, children in enumerate(levels):
        receives = [Message(side.at(child), side.empty(len(own))) for child in children]
        yield Round(receives=receives)
        if children or (index == 0 and side.reduce_op == "AVG"):
            side.reduce(own, [own, *(each.buffer for each in receives)], index == 0)
    if parent is None:
        return [own]
    yield Round([Message(side.at(parent), own)])
    return ()


def _large_reduce(side: Side) -> Steps:
    whole = side.input(side.signature.nbytes)
    yield from _reduce_segments(side, whole)
    for own, peers in reversed(_segments(side, whole)):
        if (first := min(side.position, *peers, key=side.from_root)) != side.position:
            yield Round([Message(first, own, 1)])
            return ()
        yield Round(receives=[Message(peer, segment, 1) for peer, segment in peers.items()])
    return [whole]


def _broadcast(side: Side) -> Steps:
    own, got = side.input(side.signature.nbytes), [0]
    parent, levels = knomial.tree(side.from_root(side.position), side.size)
    if parent is not None:
        got = yield Round(receives=[Message(side.at(parent), own)])
    yield Round([Message(side.at(child), own) for children in levels for child in children])
    return [own[: got[0]]]


def _large_broadcast(side: Side) -> Steps:
    whole, root = side.input(side.signature.nbytes), side.signature.root
    me, reached = side.from_root(side.position), 1
    for own, peers in _segments(side, whole):
        if me < reached:
            yield Round([Message(*each) for each in peers.items()])
        elif me < reached * (len(peers) + 1):
            yield Round(receives=[Message(side.at(me % reached), own)])
        reached *= len(peers) + 1
    return (yield from _share_segments(side, whole, root))


def _ring_all_gather(side: Side) -> Steps:
    size, position, nbytes = side.size, side.position, side.signature.nbytes
    shares = [side.input(nbytes) if at == position else side.empty(nbytes) for at in range(size)]
    for step in range(size - 1):
        send = Message((position + 1) % size, shares[position - step])
        yield Round([send], [Message((position - 1) % size, shares[position - step - 1])])
    return shares


def _all_gather(side: Side) -> Steps:
    position, nbytes = side.position, side.signature.nbytes
    held = side.input(nbytes)
    for members in knomial.rounds(position, side.size, knomial.fitting_radix(side.size)):
        buffers = {at: held if at == position else side.empty(len(held)) for at in members}
        peers = [peer for peer in members if peer != position]
        sends = [Message(peer, held) for peer in peers]
        yield Round(sends, [Message(peer, buffers[peer]) for peer in peers])
        held = side.join(list(buffers.values()))
    return np.split(held, side.size)


def _reduce_scatter(side: Side) -> Steps:
    """Two rings in opposite directions take half of each share."""
    size, position, nbytes = side.size, side.position, side.signature.nbytes // side.size
    shares, span = [side.input(nbytes, at) for at in range(size)], side.count(nbytes)
    rings = min(len(span), 2) or 1
    ways = [(way, knomial.block(span, rings, at)) for at, way in enumerate((1, -1)[:rings])]
    for step in range(1, size):
        sends, receives, targets = [], [], []
        for stage, (way, half) in enumerate(ways):
            passed_on = side.elements(shares[(position - way * step) % size], half)
            targets.append(side.elements(shares[(position - way * (step + 1)) % size], half))
            sends.append(Message((position + way) % size, passed_on, stage))
            receives.append(Message((position - way) % size, side.empty(len(passed_on)), stage))
        yield Round(sends, receives)
        for target, received in zip(targets, receives, strict=True):
            side.reduce(target, [received.buffer, target])
    return [shares[position]]


def _direct(side: Side) -> Steps:
    """Gather, scatter and all-to-all send each share straight to its owner, unless it is empty."""
    signature, size = side.signature, side.size
    sent, expected = dict(enumerate(signature.sends)), dict(enumerate(signature.receives))
    if signature.root is not None:
        one = {signature.root: signature.nbytes}
        members = range(size) if side.position == signature.root else ()
        every = dict.fromkeys(members, signature.nbytes)
        sent, expected = (one, every) if signature.kind is OpKind.GATHER else (every, one)
    sends = [Message(peer, side.input(n, at)) for at, (peer, n) in enumerate(sent.items()) if n]
    shares = {peer: side.empty(nbytes) for peer, nbytes in expected.items()}
    senders = [peer for peer, nbytes in expected.items() if nbytes]
    got = yield Round(sends, [Message(peer, shares[peer]) for peer in senders])
    if signature.kind is OpKind.SCATTER:
        return [share[: sum(got)] for share in shares.values()]
    return list(shares.values())


def _small_all_to_all(side: Side) -> Steps:
    """Bruck's algorithm: a share travels one hop for each bit of its distance."""
    size, position, nbytes = side.size, side.position, side.signature.sends[0]
    shares = [side.input(nbytes, (position + distance) % size) for distance in range(size)]
    for bit in range((size - 1).bit_length()):
        moving = [distance for distance in range(size) if distance >> bit & 1]
        send = Message((position + (1 << bit)) % size, side.join([shares[at] for at in moving]))
        arrived = side.empty(len(send.buffer))
        yield Round([send], [Message((position - (1 << bit)) % size, arrived)])
        for at, share in zip(moving, np.split(arrived, len(moving)), strict=True):
            shares[at] = share
    return [shares[(position - peer) % size] for peer in range(size)]


def _nothing(side: Side) -> Steps:
    yield Round()
    return ()


class Algorithm(NamedTuple):
    run: Callable[[Side], Steps]
    stages: int = 1  # how many tags it uses up
    reports_errors: bool = False  # the library overwrites the status of a one-stage reduction


def choose(signature: Signature, size: int, is_whole: bool) -> Algorithm:
    """`is_whole`: one tensor holds equal shares, in place of a list."""
    kind, nbytes = signature.kind, signature.nbytes
    if size == 1:
        return Algorithm(_nothing, 0)
    if kind is OpKind.BARRIER:
        return Algorithm(_barrier)
    if kind is OpKind.REDUCE_SCATTER:
        return Algorithm(_reduce_scatter, 1 + (nbytes > size * itemsize(signature.dtype)), True)
    if kind in (OpKind.GATHER, OpKind.SCATTER) or (kind is OpKind.ALL_TO_ALL and not is_whole):
        return Algorithm(_direct)
    if kind is OpKind.ALL_GATHER and not is_whole:
        return Algorithm(_ring_all_gather)
    if not nbytes:
        return Algorithm(_nothing, 0)
    if kind is OpKind.ALL_GATHER:
        return Algorithm(_all_gather if nbytes * size < _LARGE else _ring_all_gather)
    if kind is OpKind.ALL_TO_ALL:
        return Algorithm(_small_all_to_all if nbytes < _LARGE_FOR_A_PAIR * size else _direct)
    if kind is OpKind.ALL_REDUCE:
        return Algorithm(_all_reduce) if nbytes < _LARGE else Algorithm(_large_all_reduce, 2, True)
    is_large = nbytes >= _LARGE_WITH_A_ROOT
    if kind is OpKind.REDUCE:
        return Algorithm(_large_reduce, 2, True) if is_large else Algorithm(_reduce)
    return Algorithm(_large_broadcast, 2, True) if is_large and size > 2 else Algorithm(_broadcast)
