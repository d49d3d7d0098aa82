"""The bytes of payloads. Large ones are kept in shared memory, which processes pass on uncopied."""

from __future__ import annotations

import contextlib
import io
import itertools
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Iterable, Sequence

Chunk = bytes | memoryview  # it never changes while it is in use
Chunks = tuple[Chunk, ...]

LARGE = 1 << 18
SEGMENT_NAME = "dryrank-chunk"
_SHARE_OF_DESCRIPTORS = 8  # a segment takes two, so the program keeps three quarters


class Segment(mmap.mmap):
    """A mapped file in memory. It has no name, and so is freed with its last user."""

    fd = -1

    def __del__(self) -> None:
        if self.fd != -1:
            os.close(self.fd)

    def offset_of(self, view: memoryview) -> int:
        import numpy as np  # late, since some users of a channel have no tensors

        return int(np.frombuffer(view, "B").ctypes.data - np.frombuffer(self, "B").ctypes.data)


_segments: weakref.WeakSet[Segment] = weakref.WeakSet()


def _has_descriptors_left() -> bool:
    return len(_segments) * _SHARE_OF_DESCRIPTORS < resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def from_descriptor(fd: int) -> Chunk:
    """Takes over the descriptor of a segment."""
    os.set_inheritable(fd, False)
    if _has_descriptors_left():
        with contextlib.suppress(OSError):
            segment = Segment(fd, 0, prot=mmap.PROT_READ)
            segment.fd = fd
            _segments.add(segment)
            return memoryview(segment)
    with io.FileIO(fd) as file:  # its position is shared with other processes
        starts = range(0, file.seek(0, os.SEEK_END), LARGE)
        return b"".join(os.pread(fd, LARGE, start) for start in starts)


def _new_descriptor() -> int | None:
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and _has_descriptors_left():
            return os.memfd_create(SEGMENT_NAME)
    return None


def copy_of(pieces: Iterable[Chunk], nbytes: int) -> Chunk:
    """The pieces may be views of memory that is about to change."""
    if nbytes < LARGE or (fd := _new_descriptor()) is None:
        return b"".join(pieces)
    try:
        # Writing is quicker than a fault for each page of a mapping. In a rank, `open` would count
        # as the program's writing a file.
        with io.BufferedWriter(io.FileIO(fd, "w", closefd=False)) as file:
            file.writelines(pieces)
    except BaseException:
        os.close(fd)
        raise
    return from_descriptor(fd)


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
