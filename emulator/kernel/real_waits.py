"""A queue and a lock for dryrank's own threads, which stay quick when Python's are patched."""

from __future__ import annotations

from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class RealQueue(SimpleQueue[T]):
    get = SimpleQueue.get
    put = SimpleQueue.put


class RealLock(RealQueue[None]):
    """Python's own lock cannot be subclassed."""

    def __init__(self) -> None:
        self.put(None)

    __enter__ = SimpleQueue.get

    def __exit__(self, *error: object) -> None:
        self.put(None)
