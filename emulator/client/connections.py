"""What one rank has connected of a group, and what a call still needs. This blocks nowhere."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from emulator.comm.protocol import Communicator
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind

_FIRST = Communicator("0")
# A communicator's key, a source and a destination. None stands for every member.
_Directions = tuple[str, int | None, int | None]


class Connections:
    """NCCL makes a communicator for each GPU, and connects its transports when they are needed."""

    __slots__ = ("_by_collectives", "_position", "_size", "gpus", "made")

    def __init__(self, position: int, size: int) -> None:
        self._position, self._size = position, size
        self.made: tuple[Communicator, ...] = ()
        # Members pair their communicators by this order, whatever the GPUs' numbers are.
        self.gpus: tuple[int, ...] = ()
        self._by_collectives: tuple[_Directions, ...] = ()

    def missing(self, wanted: Iterable[Communicator]) -> tuple[Communicator, ...]:
        return tuple(itertools.filterfalse(self.made.__contains__, dict.fromkeys(wanted)))

    @property
    def has_whole_group(self) -> bool:
        return _FIRST in self.made

    def number_on(self, gpu: int | None) -> int:
        """Returns which of the whole group's communicators serves this GPU, in order of use."""
        if gpu is None:
            return 0
        if gpu not in self.gpus:
            self.gpus += (gpu,)
        return self.gpus.index(gpu)

    def whole_group(self, gpu: int | None) -> Communicator:
        return Communicator(str(number)) if (number := self.number_on(gpu)) else _FIRST

    def pair(self, call: CallSpec) -> list[Communicator]:
        """Returns what a message needs that has a communicator of its two ranks alone."""
        if (peer := self._peer_of(call)) is None:
            return []
        low, high = sorted((self._position, peer))
        private = Communicator(f"{low}:{high}", (low, high))
        return [private, *self.direction(private, call)]

    def direction(self, parent: Communicator, call: CallSpec) -> list[Communicator]:
        """Returns the transport that a message needs. Each direction has its own."""
        if (peer := self._peer_of(call)) is None:
            return []
        ends = (self._position, peer) if call.kind is OpKind.SEND else (peer, self._position)
        for key, source, target in self._by_collectives:
            if key == parent.key and source in (None, ends[0]) and target in (None, ends[1]):
                return []
        return [Communicator(f"{parent.key}/{ends[0]}>{ends[1]}", ends, False, is_transport=True)]

    def _peer_of(self, call: CallSpec) -> int | None:
        peer = call.peer
        return peer if peer not in (None, self._position) and peer in range(self._size) else None

    def note_collective(self, parent: Communicator, call: CallSpec) -> None:
        """These collectives are made of sends and receives, whose transports stay connected."""
        directions: _Directions
        if call.kind is OpKind.GATHER:
            directions = parent.key, None, call.root
        elif call.kind in (OpKind.SCATTER, OpKind.ALL_TO_ALL):
            directions = parent.key, call.root, None
        else:
            return
        if directions not in self._by_collectives:
            self._by_collectives += (directions,)


@functools.cache
def rings_of(parent: Communicator) -> Communicator:
    """Returns the transports that a communicator's collectives use."""
    return Communicator(f"{parent.key}/rings", uses_the_store=False, is_transport=True)
