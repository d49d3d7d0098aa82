"""Removing the file of a FileStore at the moment that its last store is freed.

The engine learns of a closed store only with the rank's next request. A file that no other rank
has opened needs no word from the engine.
"""

from __future__ import annotations

import contextlib
import os
from weakref import WeakValueDictionary

from emulator.comm.stores import files
from emulator.runtime.rank import Rank


class FileInUse:
    """Shared by a rank's stores on one file, and so freed with the last of them."""

    def __init__(self, path: str, world_sizes: list[int]) -> None:
        self._path, self._world_sizes, self._pid = path, world_sizes, os.getpid()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # Python may be shutting down
            opened = len(self._world_sizes)
            is_due = all(0 <= size <= opened for size in self._world_sizes)
            if is_due and self._pid == os.getpid() and files.times_opened(self._path) == opened:
                files.remove(self._path)


class OwnFiles:
    def __init__(self, rank: Rank) -> None:
        self._in_use: WeakValueDictionary[str, FileInUse] = WeakValueDictionary()
        self._world_sizes: dict[str, list[int]] = {}  # of each store that the rank has opened

    def note_opened(self, path: str, world_size: int) -> FileInUse:
        sizes = self._world_sizes.setdefault(path, [])
        if files.times_opened(path) == 1:  # those were on an earlier file
            sizes.clear()
        sizes.append(world_size)
        self._in_use[path] = in_use = self._in_use.get(path) or FileInUse(path, sizes)
        return in_use
