"""What each member of a Gloo collective receives, given what the members sent."""

from __future__ import annotations

import functools

from emulator.backends.gloo import ring, rules
from emulator.backends.gloo.schedules import ALGORITHMS
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.chunks import Chunk, Chunks
from emulator.model.operations import OPERATIONS, Extent, Role, Signature
from emulator.network.patterns import Pattern


class Exchange:
    """The data of one collective. Each result is computed once for the whole group."""

    first: Signature  # of the member that started first

    def __init__(self, size: int) -> None:
        self.is_uniform = True  # all have made the very same call, so nothing can go wrong
        self._size = size
        self._has_data = True
        self._signatures: dict[int, Signature] = {}
        self._parts: dict[int, Chunks] = {}
        self._borrowed: dict[int, BorrowedBuffer] = {}
        self._all_reduced: Chunks = ()
        self._reduced: list[Chunk] = []
        self._reduced_members = 0

    def add(
        self, position: int, signature: Signature, payload: Chunks | BorrowedBuffer | None
    ) -> None:
        if not self._signatures:
            self.first = signature
        self.is_uniform &= signature == self.first and not signature.sends
        self._signatures[position] = signature
        if payload is None:
            self._has_data = False
        elif isinstance(payload, tuple):
            self._parts[position] = payload
        else:
            self._borrowed[position] = payload

    def result(self, position: int) -> Chunks:
        """Reductions follow Gloo's algorithms, and the rest the operation's row in the table."""
        if not self._has_data:
            return ()
        kind, root = self._signatures[position].kind, self._signatures[position].root
        if ALGORITHMS[kind] is Pattern.ALL_REDUCE:
            self._all_reduced = self._all_reduced or (self._all_reduce(),)
            return () if position in self._borrowed else self._all_reduced
        if ALGORITHMS[kind] is Pattern.REDUCE:
            return (self._reduce()[position],)
        spec = OPERATIONS[kind]
        if spec.input is Extent.ALL_SHARES:
            senders = range(self._size) if root is None else [root]
            return tuple(self._parts[sender][position] for sender in senders)
        if spec.root is Role.SOURCE:
            return () if position == root else self._parts[root or 0]
        return (
            self._gathered if spec.output is not Extent.NOTHING and root in (None, position) else ()
        )

    def overrun(self, position: int) -> tuple[int, int] | None:
        """Returns the bytes sent and expected, if this member is sent more than it has room for."""
        signatures, own = self._signatures, self._signatures[position]
        spec = OPERATIONS[own.kind]
        if spec.has_splits:
            sizes = [(signatures[peer].sends[position], n) for peer, n in enumerate(own.receives)]
        elif spec.root is Role.SOURCE:
            sizes = [(signatures[own.root or 0].nbytes, own.nbytes)]
        elif spec.pattern is Pattern.GATHER:
            senders = signatures.values() if position == own.root else ()
            sizes = [(sender.nbytes, own.nbytes) for sender in senders]
        elif spec.pattern is Pattern.ALL_GATHER:
            sizes = [(signatures[(position - 1) % self._size].nbytes, own.nbytes)]
        elif self.is_garbled(position):
            sender = signatures[(position + 1) % self._size]
            sizes = [(ring.segment_bytes(sender, self._size), ring.segment_bytes(own, self._size))]
        else:
            return None
        return next(((sent, room) for sent, room in sizes if sent > room), None)

    def is_garbled(self, position: int) -> bool:
        """Whether this member is in a ring whose members count the messages differently."""
        return self._signatures[position].kind in rules.DENSE_RINGS and self._sizes_differ

    @functools.cached_property
    def _sizes_differ(self) -> bool:
        return len({signature.nbytes for signature in self._signatures.values()}) > 1

    @functools.cached_property
    def _gathered(self) -> Chunks:
        return tuple(part for position in range(self._size) for part in self._parts[position])

    def _all_reduce(self) -> Chunk:
        everyone = range(self._size)
        if self.is_uniform and self.first.nbytes <= ring.SMALL:
            return ring.all_reduce_small(self.first, [self._parts[each][0] for each in everyone])
        inputs = [self._borrowed.get(each) or self._parts[each][0] for each in everyone]
        return ring.all_reduce([self._signatures[each] for each in everyone], inputs)

    def _reduce(self) -> list[Chunk]:
        """A member that can finish before all have started has had nothing from the absent."""
        if self._reduced_members != len(self._signatures):
            first, everyone = self.first, range(self._size)
            signatures = [self._signatures.get(each, first) for each in everyone]
            inputs = [self._parts.get(each, (bytes(first.nbytes),))[0] for each in everyone]
            self._reduced = ring.reduce(signatures, inputs, first.root or 0)
            self._reduced_members = len(self._signatures)
        return self._reduced
