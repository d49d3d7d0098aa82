"""Point to point on NCCL and UCC: first in, first out, and a small send need not wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from emulator.backends.nccl import rules as nccl
from emulator.backends.ucc import rules as ucc
from emulator.comm.protocol import Completion
from emulator.comm.stream_ops import Kernel
from emulator.kernel.choices import Choices, Topic
from emulator.model.operations import Kind

Ending = tuple[Kernel, Completion]


class Messages:
    def __init__(self, choices: Choices, transfer: Callable[[list[Ending]], None]) -> None:
        self._choices = choices
        self._transfer = transfer
        self._unmatched: defaultdict[object, list[Kernel]] = defaultdict(list)
        self._buffers: dict[str, int] = {}

    @staticmethod
    def _channel(kernel: Kernel) -> object:
        call, signature = kernel.call, kernel.call.signature
        ends = (call.position, signature.peer)[:: 1 if signature.kind is Kind.SEND else -1]
        tag = signature.tag % (1 << ucc.TAG_BITS) if call.group.backend == "ucc" else 0
        return call.group.id, kernel.launch.is_private, ends, tag

    def offer(self, kernel: Kernel) -> None:
        queue = self._unmatched[self._channel(kernel)]
        # A send that is in the buffer arrives whatever has become of its sender.
        queue[:] = [it for it in queue if it.call.was_buffered or not _is_withdrawn(it)]
        if queue and queue[0].call.signature.kind is not kernel.call.signature.kind:
            self._pair(queue.pop(0), kernel)
        else:
            queue.append(kernel)
        self._fill_the_buffer(queue)

    def _pair(self, one: Kernel, other: Kernel) -> None:
        one.call.partner, other.call.partner = other.call, one.call
        send, recv = (one, other) if one.call.signature.kind is Kind.SEND else (other, one)
        if send.call.signature.nbytes != recv.call.signature.nbytes:
            return  # what happens is undefined, and is taken to be a hang
        endings = [(recv, Completion(recv.post.op, send.post.parts, source=send.call.position))]
        if not send.call.was_buffered:
            endings.insert(0, (send, Completion(send.post.op)))
        self._transfer(endings)

    def _fill_the_buffer(self, queue: list[Kernel]) -> None:
        used = 0
        for send in queue[: nccl.SEND_SLOTS]:
            used += 0 if send.call.signature.pickled else send.call.signature.nbytes
            if send.call.signature.kind is not Kind.SEND or used > self._buffer(send):
                return
            if not send.call.was_buffered:
                send.call.was_buffered = True
                self._transfer([(send, Completion(send.post.op))])

    def _buffer(self, send: Kernel) -> int:
        backend = send.call.group.backend
        if backend not in self._buffers:
            sizes = nccl.SEND_BUFFERS if backend == "nccl" else ucc.SEND_BUFFERS
            self._buffers[backend] = sizes[self._choices.pick(len(sizes), Topic.BUFFER, send.call)]
        return self._buffers[backend]


def _is_withdrawn(kernel: Kernel) -> bool:
    return kernel.call.ended is not None or not kernel.seat.rank.alive
