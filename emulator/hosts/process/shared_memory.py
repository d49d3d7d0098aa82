"""Lending a rank's buffer to the engine in another process, one block at a time.

Both processes map a file in the run's folder, which the engine unlinks as soon as it is open.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from emulator.model.borrowed_buffers import BLOCK, BorrowedBuffer, BufferOwnerGoneError


class BlockRequest(NamedTuple):
    """Asks a waiting rank to take back the current block of its buffer, and to share another.

    The rank sends the request back when it is done.
    """

    current: slice
    requested: slice

    def apply(self, memory: memoryview, window: mmap.mmap) -> None:
        memory[self.current] = memoryview(window)[: _length(self.current)]
        window[: _length(self.requested)] = memory[self.requested]


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def create_window(path: Path) -> mmap.mmap:
    with path.open("w+b", buffering=0) as file:
        file.write(bytes(BLOCK))  # so that a full disk is an error now, not a SIGBUS later
        return mmap.mmap(file.fileno(), BLOCK)


def open_window(path: Path) -> mmap.mmap:
    with path.open("r+b", buffering=0) as file:
        os.unlink(path)
        return mmap.mmap(file.fileno(), BLOCK)


class RemoteBuffer(BorrowedBuffer):
    """The engine's handle on a buffer that stays in a rank's process."""

    def __init__(
        self,
        description: BorrowedBuffer,
        window: mmap.mmap,
        send: Callable[[BlockRequest], None],
        await_block: Callable[[], bool],
    ) -> None:
        super().__init__(description.nbytes, description.fingerprint)
        self._window, self._send, self._await_block = window, send, await_block
        self._current = slice(0, 0)

    def open_block(self, span: slice) -> None:
        self._send(BlockRequest(self._current, span))
        self._current = span

    def block(self) -> memoryview:
        if not self._await_block():
            raise BufferOwnerGoneError(self)
        return memoryview(self._window)[: _length(self._current)]
