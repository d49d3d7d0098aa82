"""Memory that a rank lends for an all-reduce, which then works on it in place, as Gloo does."""

from __future__ import annotations

from collections.abc import Iterator

BLOCK = 1 << 22  # the most bytes that are open at a time


class BorrowedBuffer:
    """The memory may be in another process, so it is read and written a block at a time."""

    def __init__(self, nbytes: int, fingerprint: int) -> None:
        self.nbytes = nbytes
        self.fingerprint = fingerprint  # of what it held when it was lent

    def open_block(self, span: slice) -> None:
        """Starts to write back the block that was open, and to fetch this one."""
        raise NotImplementedError

    def block(self) -> memoryview:
        """Waits for the open block. Its owner sees changes once the next block is opened."""
        raise NotImplementedError

    def blocks(self) -> Iterator[memoryview]:
        for span in pieces(slice(0, self.nbytes), BLOCK):
            self.open_block(span)
            yield self.block()


class LocalBuffer(BorrowedBuffer):
    """Memory of this process."""

    def __init__(self, memory: memoryview, fingerprint: int = 0) -> None:
        super().__init__(len(memory), fingerprint)
        self.memory = self._block = memory

    def open_block(self, span: slice) -> None:
        self._block = self.memory[span]

    def block(self) -> memoryview:
        return self._block


class BufferOwnerGoneError(Exception):
    """The process that lent the buffer has been killed from outside the run."""

    def __init__(self, buffer: BorrowedBuffer) -> None:
        self.buffer = buffer


def pieces(span: slice, most: int) -> Iterator[slice]:
    for start in range(span.start, span.stop, most):
        yield slice(start, min(start + most, span.stop))
