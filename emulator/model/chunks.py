"""The bytes of payloads. Large ones are kept in shared memory, which processes pass on uncopied."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from emulator.model import segments

Chunk = bytes | memoryview  # it never changes while it is in use
Chunks = tuple[Chunk, ...]

LARGE = 1 << 18


def allocate(nbytes: int) -> memoryview:
    """Returns writable memory with any contents."""
    shared = segments.allocate(nbytes) if nbytes >= LARGE else None
    return shared or memoryview(bytearray(nbytes))


def writable(chunk: Chunk) -> memoryview:
    """Returns the contents of a chunk for which nobody has further use, in place if possible."""
    if isinstance(chunk, bytes) or (lease := segments.lease_of(chunk)) is None:
        return memoryview(bytearray(chunk))
    start = lease.offset_of(chunk)
    return lease.view()[start : start + len(chunk)]


def finished(view: memoryview) -> Chunk:
    """Makes a chunk of memory that will not be written again."""
    return view.toreadonly() if len(view) >= LARGE else bytes(view)


def _filled(view: memoryview, pieces: Iterable[Chunk]) -> Chunk:
    start = 0
    for piece in pieces:
        view[start : start + len(piece)] = piece
        start += len(piece)
    return finished(view)


def copy_of(pieces: Iterable[Chunk], nbytes: int) -> Chunk:
    """The pieces may be views of memory that is about to change."""
    return b"".join(pieces) if nbytes < LARGE else _filled(allocate(nbytes), pieces)


def overwrite(old: Chunk, pieces: Iterable[Chunk]) -> Chunk:
    """Like `copy_of`, in the memory of an equally long chunk for which nobody has further use."""
    return _filled(writable(old), pieces)


def join(chunks: Sequence[Chunk]) -> Chunk:
    return chunks[0] if len(chunks) == 1 else copy_of(chunks, sum(map(len, chunks)))


def cut(data: Chunk, sizes: Sequence[int]) -> Chunks:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(data[start:end] for start, end in bounds)
