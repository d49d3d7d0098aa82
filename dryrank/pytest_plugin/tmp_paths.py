"""Restoring a test's `tmp_path` before each of its runs, to what its fixtures put there."""

from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path


class FolderSnapshot:
    def __init__(self, root: Path, backup: Path) -> None:
        """`backup` is an empty folder, for copies of the files."""
        self._root, self._entries = root, set(root.rglob("*"))
        files = (path for path in self._entries if path.is_file() and not path.is_symlink())
        self._copies = {file: backup / str(number) for number, file in enumerate(files)}
        self._folders = [path for path in self._entries if path.is_dir() and not path.is_symlink()]
        for file, copy in self._copies.items():
            shutil.copy2(file, copy)

    def restore(self) -> None:
        for added in sorted(set(self._root.rglob("*")) - self._entries, reverse=True):
            (shutil.rmtree if added.is_dir() and not added.is_symlink() else os.remove)(added)
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        for file, copy in self._copies.items():
            if not (file.exists() and filecmp.cmp(file, copy)):
                shutil.copy2(copy, file)
