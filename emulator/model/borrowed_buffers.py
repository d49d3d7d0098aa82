"""Memory that a rank lends for an all-reduce, which then works on it in place, as Gloo does."""

from __future__ import annotations

from collections.abc import Iterator

BLOCK = 1 << 20  # the most that is open at a time


class BorrowedBuffer:
    """It is read and written a block at a time, since it may be in another process."""

    def __init__(self, nbytes: int, fingerprint: int) -> None:
        self.nbytes = nbytes
        self.fingerprint = fingerprint  # of what it held when it was lent

    def turn_to(self, span: slice) -> None:
        """Starts to put back the block that was open, and to fetch this one."""
        raise NotImplementedError

    def block(self) -> memoryview:
        """Once it has come. What is written here reaches the lender at the next turn."""
        raise NotImplementedError

    def blocks(self) -> Iterator[memoryview]:
        for span in pieces(slice(0, self.nbytes), BLOCK):
            self.turn_to(span)
            yield self.block()


class LocalBuffer(BorrowedBuffer):
    def __init__(self, memory: memoryview, fingerprint: int = 0) -> None:
        super().__init__(len(memory), fingerprint)
        self.memory = self._block = memory

    def turn_to(self, span: slice) -> None:
        self._block = self.memory[span]

    def block(self) -> memoryview:
        return self._block


class BufferOwnerGoneError(Exception):
    """Its process has been killed from outside the run."""

    def __init__(self, loan: BorrowedBuffer) -> None:
        self.loan = loan


def pieces(span: slice, most: int) -> Iterator[slice]:
    for start in range(span.start, span.stop, most):
        yield slice(start, min(start + most, span.stop))
