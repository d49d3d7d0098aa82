"""Files in memory, which processes pass on by descriptor. They are freed with their last user.

Touching a page for the first time costs four times as much as copying it. So the process that made
a segment uses it again, and the others keep it mapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from os import fstat  # in a rank, `os.fstat` converts times
from typing import Any, cast

_NAME = "dryrank-chunk"
PATH = f"/memfd:{_NAME}"  # as /proc names a segment
_SHARE_OF_DESCRIPTORS = 8  # a segment takes two, so the program keeps three quarters
_MOST_MAPPED = 256
_MOST_SPARE_BYTES, _MOST_MAPPED_BYTES = 256 << 20, 768 << 20


class Segment(mmap.mmap):
    fd = -1

    def __del__(self) -> None:
        fd, self.fd = self.fd, -1
        if fd != -1:
            os.close(fd)


class Lease:
    """One use of a segment. It lasts for as long as any view of it."""

    segment: Segment
    on_end: Callable[[], object] = bool
    __hash__ = object.__hash__  # or a view of it has none

    def __del__(self) -> None:
        self.on_end()

    def view(self) -> memoryview:
        return memoryview(cast(Any, self)).cast("B")

    def offset_of(self, view: memoryview) -> int:
        import numpy as np  # late, since some users of a channel have no tensors

        whole, part = np.frombuffer(self.segment, "B"), np.frombuffer(view, "B")
        return int(part.ctypes.data - whole.ctypes.data)


@functools.cache
def _lease_type(size: int) -> Any:
    return type("Lease", (Lease, ctypes.c_ubyte * size), {})


def _lease(segment: Segment, on_end: Callable[[], object]) -> memoryview:
    lease: Lease = _lease_type(len(segment)).from_buffer(segment)
    lease.segment, lease.on_end = segment, on_end
    return lease.view()


def lease_of(view: object) -> Lease | None:
    """Looks through memoryviews and NumPy's arrays."""
    while not (view is None or isinstance(view, Lease)):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    return view


_open: weakref.WeakSet[Segment] = weakref.WeakSet()


class _Pool:
    def __init__(self) -> None:
        self.mapped = OrderedDict[int, Segment]()  # by inode, the last used last
        self.spare: list[Segment] = []  # of this process's own

    def has_room(self) -> bool:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        while self.mapped and (len(self.mapped) >= _MOST_MAPPED or len(_open) >= most):
            self.mapped.popitem(last=False)
        while len(_open) >= most and self._free_a_spare():
            pass
        return len(_open) < most

    def _free_a_spare(self) -> bool:
        with contextlib.suppress(IndexError):
            oldest = self.spare.pop(0)  # the name keeps its descriptor open
            os.ftruncate(oldest.fd, 0)  # frees its pages, whoever has it mapped
            return True
        return False

    def map(self, fd: int) -> Segment | None:
        """Leaves the descriptor to the caller."""
        inode = fstat(fd).st_ino
        if (segment := self.mapped.pop(inode, None)) is None:
            if not self.has_room():
                return None
            segment = Segment(fd, 0)
            segment.fd = os.dup(fd)
            _open.add(segment)
        self.mapped[inode] = segment
        # The owner of an idle one may have been killed, and then only this would keep its pages.
        while sum(map(len, list(self.mapped.values()))) > _MOST_MAPPED_BYTES:
            self.mapped.popitem(last=False)
        return segment

    def take(self, size: int) -> Segment | None:
        for segment in self.spare[::-1]:
            if len(segment) == size:
                with contextlib.suppress(ValueError):  # a finalizer may have freed it meanwhile
                    self.spare.remove(segment)
                    return segment
        fd = os.memfd_create(_NAME)
        try:
            os.ftruncate(fd, size)
            return self.map(fd)
        finally:
            os.close(fd)

    def give_back(self, segment: Segment) -> None:
        if self is not _pool or segment not in _open:  # the collector may be closing it too
            return
        self.spare.append(segment)
        while sum(map(len, self.spare)) > _MOST_SPARE_BYTES:
            self._free_a_spare()


_pool = _Pool()


def allocate(nbytes: int) -> memoryview | None:
    """Returns shared memory with any contents, or None if there is none to be had."""
    size = 1 << (nbytes - 1).bit_length()  # the pages beyond `nbytes` cost nothing
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and (segment := _pool.take(size)) is not None:
            return _lease(segment, functools.partial(_pool.give_back, segment))[:nbytes]
    return None


def borrow(fd: int, on_end: Callable[[], object]) -> memoryview | None:
    """Maps another process's segment, which that must leave as it is until `on_end` is called."""
    with contextlib.suppress(OSError):
        if (segment := _pool.map(fd)) is not None:
            return _lease(segment, on_end)
    return None


def unmap_idle() -> None:
    _pool.mapped.clear()


def forget_all() -> None:
    """Closes the idle segments. Those in use will not be used again."""
    global _pool
    old, _pool = _pool, _Pool()
    old.spare.clear()
    old.mapped.clear()


os.register_at_fork(after_in_child=forget_all)
