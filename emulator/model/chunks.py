"""The bytes of payloads. Large ones are kept in shared memory, which processes pass on uncopied."""

from __future__ import annotations

import io
import itertools
import mmap
import os
import resource
import weakref
from collections.abc import Iterable, Sequence

Chunk = bytes | memoryview  # it never changes while it is in use
Chunks = tuple[Chunk, ...]

LARGE = 1 << 18
SEGMENT_NAME = "dryrank-chunk"
_SHARE_OF_DESCRIPTORS = 8  # a segment takes two, so the program keeps three quarters


class Segment(mmap.mmap):
    """A mapped file in memory. It has no name, and so is freed with its last user."""

    fd: int

    def __del__(self) -> None:
        os.close(self.fd)

    def offset_of(self, view: memoryview) -> int:
        import numpy as np  # late, since some users of a channel have no tensors

        return int(np.frombuffer(view, "B").ctypes.data - np.frombuffer(self, "B").ctypes.data)


_segments: weakref.WeakSet[Segment] = weakref.WeakSet()


def _has_descriptors_left() -> bool:
    return len(_segments) * _SHARE_OF_DESCRIPTORS < resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def from_descriptor(fd: int) -> Chunk:
    """Takes over the descriptor of a segment."""
    if not _has_descriptors_left():
        with io.FileIO(fd), mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapped:
            return mapped[:]
    os.set_inheritable(fd, False)
    _segments.add(segment := Segment(fd, 0, prot=mmap.PROT_READ))
    segment.fd = fd
    return memoryview(segment)


def copy_of(pieces: Iterable[Chunk], nbytes: int) -> Chunk:
    """The pieces may be views of memory that is about to change."""
    if nbytes < LARGE or not (hasattr(os, "memfd_create") and _has_descriptors_left()):
        return b"".join(pieces)
    # In a rank, `open` would count as the program's writing a file.
    with io.BufferedWriter(io.FileIO(os.memfd_create(SEGMENT_NAME), "w")) as file:
        file.writelines(pieces)  # which is quicker than taking a fault for each page of a mapping
        file.flush()
        return from_descriptor(os.dup(file.fileno()))


def join(chunks: Sequence[Chunk]) -> Chunk:
    return chunks[0] if len(chunks) == 1 else copy_of(chunks, sum(map(len, chunks)))


def cut(data: Chunk, sizes: Sequence[int]) -> Chunks:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(data[start:end] for start, end in bounds)


def overwrite(old: Chunk, pieces: Iterable[Chunk]) -> Chunk:
    """Like `copy_of`, in the memory of an equally long chunk for which nobody has further use."""
    if not (isinstance(old, memoryview) and isinstance(segment := old.obj, Segment)):
        return copy_of(pieces, len(old))
    offset = segment.offset_of(old)
    for piece in pieces:
        offset += os.pwrite(segment.fd, piece, offset)
    return old
