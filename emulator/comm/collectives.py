"""Matching: which members' collectives meet, and when each has all that it needs."""

from __future__ import annotations

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo.delivery import Exchange
from emulator.comm.groups import Operation
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.operations import Kind


def slot_key(operation: Operation) -> object:
    """Only calls that agree on all of this meet on the wire."""
    call = operation.call
    return call.group.id, call.seq, gloo.wire_kind(call.signature.kind), call.signature.root


def _not_ended(operations: list[Operation]) -> list[Operation]:
    return [operation for operation in operations if operation.call.ended is None]


class Slot:
    """One collective, as its members arrive."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.exchange = Exchange(size)
        self.present: dict[int, Operation] = {}
        self.started: dict[int, int] = {}  # when, by position
        self.ended = 0
        self._need_all: list[Operation] = []
        self._lacking: dict[Operation, set[int]] = {}
        self._wanted_by: dict[int, list[Operation]] = {}

    def arrive(self, operation: Operation, now: int) -> list[Operation]:
        """The operations that lack nothing any more."""
        position, signature = operation.member.position, operation.call.signature
        self.present[position], self.started[position] = operation, now
        self.exchange.add(position, signature, operation.post.parts)
        if isinstance(operation.post.payload, BorrowedBuffer):
            self.exchange.loans[position] = operation.post.payload
        if signature.root is None:  # for all alike, since the root is part of the key
            self._need_all.append(operation)
            return _not_ended(self._need_all) if len(self.present) == self.size else []
        ready = []
        needed = gloo.needs(signature, position, self.size)
        if needed is None:
            self._need_all.append(operation)
        elif lacking := {member for member in needed if member not in self.present}:
            self._lacking[operation] = lacking
            for member in lacking:
                self._wanted_by.setdefault(member, []).append(operation)
        else:
            ready.append(operation)
        for waiter in self._wanted_by.pop(position, ()):
            self._lacking[waiter].remove(position)
            if not self._lacking[waiter]:
                ready.append(waiter)
        if signature.kind is Kind.REDUCE and not self.exchange.is_uniform:
            # What goes wrong in a ring that disagrees is only known once all have come.
            self._need_all += ready
            ready = []
        if len(self.present) == self.size:
            ready += self._need_all
        return _not_ended(ready)

    def withdraw(self, operation: Operation) -> None:
        """A member that gave up no longer passes anything on."""
        self.present.pop(operation.member.position, None)

    def has_served(self, position: int) -> bool:
        operation = self.present.get(position)
        return operation is not None and operation.under_way

    def missing(self) -> tuple[int, ...]:
        return tuple(p for p in range(self.size) if p not in self.started)
