"""What each member of a Gloo collective receives, given what the members sent."""

from __future__ import annotations

import functools
from collections.abc import Callable

from emulator.backends.gloo import ring
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.operations import Kind, Signature

Payload = tuple[bytes, ...]


class Exchange:
    """The data of one collective. Each result is computed once for the whole group."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.signatures: dict[int, Signature] = {}
        self.payloads: dict[int, Payload] = {}
        self.loans: dict[int, BorrowedBuffer] = {}  # in place of payloads
        self.is_uniform = True  # all have made the very same call, so nothing can go wrong
        self._all_reduced: Payload = ()
        self._reduced: list[bytes] = []
        self._reduced_from = 0
        self._first: Signature | None = None

    def add(self, position: int, signature: Signature, payload: Payload) -> None:
        self._first = self._first or signature
        self.is_uniform &= signature == self._first and not signature.sends
        self.signatures[position] = signature
        self.payloads[position] = payload

    def result(self, position: int) -> Payload:
        return _RESULTS[self.signatures[position].kind](self, position)

    def overrun(self, position: int) -> tuple[int, int] | None:
        """(sent, expected) if this member is sent a message larger than it has room for."""
        own = self.signatures[position]
        if own.kind is Kind.ALL_TO_ALL:
            sizes = [(self.signatures[p].sends[position], n) for p, n in enumerate(own.receives)]
        elif own.kind in (Kind.BROADCAST, Kind.SCATTER):
            sizes = [(self.signatures[own.root or 0].nbytes, own.nbytes)]
        elif own.kind is Kind.GATHER:
            senders = self.signatures.values() if position == own.root else ()
            sizes = [(sender.nbytes, own.nbytes) for sender in senders]
        elif own.kind is Kind.ALL_GATHER:
            sizes = [(self.signatures[(position - 1) % self.size].nbytes, own.nbytes)]
        elif self.is_garbled(position):
            pair = (self.signatures[(position + 1) % self.size], own)
            sent, expected = (ring.segment_bytes(side, self.size) for side in pair)
            sizes = [(sent, expected)]
        else:
            return None
        return next(((sent, room) for sent, room in sizes if sent > room), None)

    def is_garbled(self, position: int) -> bool:
        """Whether this member is in a ring whose members count the messages differently."""
        return self.signatures[position].kind in _RINGS and self._sizes_differ

    @functools.cached_property
    def _sizes_differ(self) -> bool:
        return len({signature.nbytes for signature in self.signatures.values()}) > 1

    @functools.cached_property
    def gathered(self) -> Payload:
        return tuple(part for position in range(self.size) for part in self.payloads[position])

    def all_reduced(self, position: int) -> Payload:
        if not self._all_reduced:
            self._all_reduced = (self._all_reduce(),)
        return () if position in self.loans else self._all_reduced

    def _all_reduce(self) -> bytes:
        first, everyone = self.signatures[0], range(self.size)
        if self.is_uniform and first.nbytes <= ring.SMALL:
            return ring.all_reduce_small(first, [self.payloads[at][0] for at in everyone])
        inputs = [self.loans.get(at) or self.payloads[at][0] for at in everyone]
        return ring.all_reduce([self.signatures[at] for at in everyone], inputs)

    def reduced(self) -> list[bytes]:
        """A member that can finish before all have come has had nothing from the absent."""
        assert self._first is not None
        if self._reduced_from != len(self.signatures):
            first, everyone = self._first, range(self.size)
            signatures = [self.signatures.get(position, first) for position in everyone]
            inputs = [self.payloads.get(at, (bytes(first.nbytes),))[0] for at in everyone]
            self._reduced = ring.reduce(signatures, inputs, first.root or 0)
            self._reduced_from = len(self.signatures)
        return self._reduced

    def is_root(self, position: int) -> bool:
        return self.signatures[position].root == position

    def from_root(self, position: int) -> Payload:
        return self.payloads[self.signatures[position].root or 0]


_RINGS = {Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE, Kind.ALL_GATHER}

_RESULTS: dict[Kind, Callable[[Exchange, int], Payload]] = {
    Kind.ALL_GATHER: lambda x, at: x.gathered,
    Kind.ALL_REDUCE: Exchange.all_reduced,
    Kind.ALL_TO_ALL: lambda x, at: tuple(x.payloads[sender][at] for sender in range(x.size)),
    Kind.BARRIER: lambda x, at: (),
    Kind.BROADCAST: lambda x, at: () if x.is_root(at) else x.from_root(at),
    Kind.GATHER: lambda x, at: x.gathered if x.is_root(at) else (),
    Kind.MONITORED_BARRIER: lambda x, at: (),
    Kind.REDUCE: lambda x, at: (x.reduced()[at],),
    Kind.REDUCE_SCATTER: Exchange.all_reduced,
    Kind.SCATTER: lambda x, at: (x.from_root(at)[at],),
    Kind.SPARSE_ALL_REDUCE: lambda x, at: x.gathered,
}
