"""Sends and receives on streams: first in, first out, and a small send need not wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from emulator.backends.in_flight import AnyOperation
from emulator.kernel.choices import Choices, Topic
from emulator.model.backend_traits import BackendTraits
from emulator.model.chunks import Chunks
from emulator.model.operations import OpKind


class MessageChannels:
    def __init__(
        self,
        traits: BackendTraits,
        send_slots: int,
        choices: Choices,
        transfer: Callable[[list[AnyOperation]], None],
        received: Callable[[AnyOperation, AnyOperation], Chunks | None],
    ) -> None:
        """`send_slots` is the most sends that one channel's buffer holds.

        `received` returns what a receive gets of a send, or None if both hang.
        """
        self._traits, self._send_slots = traits, send_slots
        self._choices, self._transfer, self._received = choices, transfer, received
        self._unmatched: defaultdict[Hashable, list[AnyOperation]] = defaultdict(list)  # by channel
        self._buffer_size: int | None = None

    def offer(self, operation: AnyOperation) -> None:
        queue = self._unmatched[self._channel(operation)]
        # A send that is in the buffer arrives whatever has become of its sender.
        queue[:] = [other for other in queue if other.call.was_buffered or _is_wanted(other)]
        if queue and _is_send(queue[0]) != _is_send(operation):
            self._pair(queue.pop(0), operation)
        else:
            queue.append(operation)
        self._buffer_sends(queue)

    def _channel(self, operation: AnyOperation) -> Hashable:
        call, signature = operation.call, operation.call.signature
        own, peer = call.position, signature.peer
        ends = (own, peer) if _is_send(operation) else (peer, own)
        tag = self._traits.tag_on_the_wire(signature.tag)
        return call.group.id, call.communicator, operation.post.launch.is_private, ends, tag

    def _pair(self, one: AnyOperation, other: AnyOperation) -> None:
        one.call.partner, other.call.partner = other.call, one.call
        send, recv = (one, other) if _is_send(one) else (other, one)
        if (parts := self._received(send, recv)) is None:
            return
        recv.result, recv.source = parts, send.call.position
        self._transfer([recv] if send.call.was_buffered else [send, recv])

    def _buffer_sends(self, queue: list[AnyOperation]) -> None:
        used = 0
        for send in queue[: self._send_slots]:
            own = 0 if send.call.signature.pickled else send.call.signature.nbytes
            used = own + used * self._traits.sends_share_a_buffer
            if not _is_send(send) or used > self.buffer_size(send):
                return
            if not send.call.was_buffered:
                send.call.was_buffered = True
                self._transfer([send])

    def buffer_size(self, send: AnyOperation) -> int:
        if self._buffer_size is None:
            sizes = self._traits.send_buffers
            self._buffer_size = sizes[self._choices.pick(len(sizes), Topic.BUFFER, send.call)]
        return self._buffer_size


def _is_send(operation: AnyOperation) -> bool:
    return operation.call.signature.kind is OpKind.SEND


def _is_wanted(operation: AnyOperation) -> bool:
    return operation.call.ended is None and bool(operation.member.rank.alive)
