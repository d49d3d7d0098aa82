"""What `os.scandir` gives for a folder of the run's tree, where the real one would show stubs."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import Any


class Entry:
    """Like `os.DirEntry`, whose instances only the system can make."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._descriptor = folder if isinstance(folder, int) else None
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def _mode(self, follows: bool) -> int:
        try:
            return self.stat(follow_symlinks=follows).st_mode
        except FileNotFoundError:
            return 0

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(follows=False))

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class Entries(Iterator[Entry]):
    def __init__(self, folder: Any, names: list[Any]) -> None:
        self._folder, self._names = folder, iter(names)

    def __next__(self) -> Entry:
        return Entry(self._folder, next(self._names))

    def close(self) -> None:
        self._names = iter(())

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
