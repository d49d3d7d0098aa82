"""UCC's collectives on CPU tensors, which end for each member as its algorithm does."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from emulator.backends.in_flight import LiveGroup
from emulator.backends.stream_policy import StreamOperation
from emulator.backends.ucc import algorithms, arithmetic
from emulator.backends.ucc.caller import LibraryCall
from emulator.backends.ucc.wire import Task, Wire

HostTask = Task[StreamOperation]


class HostCollectives:
    def __init__(self, is_eager: Callable[[StreamOperation, int], bool]) -> None:
        self._is_eager = is_eager
        self._wires: dict[LiveGroup, Wire[StreamOperation]] = {}
        self._tags: dict[StreamOperation, int] = {}  # of the operations that have not started

    def number(self, operation: StreamOperation) -> None:
        """A collective gets its tags when it is posted, whichever device it is on."""
        group = operation.member.group
        if (wire := self._wires.get(group)) is None:
            wire = self._wires[group] = Wire(_is_live, self._is_eager)
        self._tags[operation] = wire.take_tags(
            operation.call.position, _algorithm(operation).stages
        )

    def forget(self, operation: StreamOperation) -> None:
        self._tags.pop(operation, None)

    def start(self, operations: list[StreamOperation]) -> Iterator[HostTask]:
        """Starts those that have not started, and yields all that finish as a result."""
        for operation in operations:
            if (tag := self._tags.pop(operation, None)) is not None and _is_live(operation):
                task = Task(operation, _side(operation), _algorithm(operation), tag)
                yield from self._wires[operation.member.group].start(task)


def details_of(operation: StreamOperation) -> LibraryCall:
    return operation.post.launch.details or LibraryCall()


def _is_live(operation: StreamOperation) -> bool:
    return operation.call.error is None and bool(operation.member.rank.alive)


def _algorithm(operation: StreamOperation) -> algorithms.Algorithm:
    is_whole = details_of(operation).is_whole
    return algorithms.choose(operation.call.signature, operation.member.group.size, is_whole)


def _side(operation: StreamOperation) -> algorithms.Side:
    call, post = operation.call, operation.post
    details = details_of(operation)
    can_reduce = not details.is_on_the_host or arithmetic.can_reduce(
        call.signature.dtype, details.reduce_op
    )
    parts, size = None if post.payload is None else post.parts, operation.member.group.size
    return algorithms.Side(
        call.position, size, call.signature, parts, details.reduce_op, can_reduce
    )
