"""Loans between processes. A block at a time passes through a window that both have mapped.

The window is a file in the run's folder, which loses its name as soon as the engine has opened it.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from emulator.model.borrowed_buffers import BLOCK, BorrowedBuffer, BufferOwnerGoneError


class Move(NamedTuple):
    """Asks a rank that waits to show another part of its loan. It sends this back when done."""

    shown: slice
    wanted: slice

    def carry_out(self, memory: memoryview, window: mmap.mmap) -> None:
        memory[self.shown] = memoryview(window)[: _length(self.shown)]
        window[: _length(self.wanted)] = memory[self.wanted]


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
    def __init__(
        self,
        terms: BorrowedBuffer,
        window: mmap.mmap,
        send: Callable[[Move], None],
        await_the_move: Callable[[], bool],
    ) -> None:
        super().__init__(terms.nbytes, terms.fingerprint)
        self._window, self._send, self._await_the_move = window, send, await_the_move
        self._shown = slice(0, 0)

    def turn_to(self, span: slice) -> None:
        self._send(Move(self._shown, span))
        self._shown = span

    def block(self) -> memoryview:
        if not self._await_the_move():
            raise BufferOwnerGoneError(self)
        return memoryview(self._window)[: _length(self._shown)]
