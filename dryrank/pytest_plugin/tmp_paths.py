"""Giving each run of a test the `tmp_path` that its fixtures made."""

from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path


class Folder:
    def __init__(self, path: Path, spare: Path) -> None:
        """`spare` is an empty folder, for copies of the files."""
        self._path, self._entries = path, set(path.rglob("*"))
        files = (it for it in self._entries if it.is_file() and not it.is_symlink())
        self._copies = {it: spare / str(number) for number, it in enumerate(files)}
        self._folders = [it for it in self._entries if it.is_dir() and not it.is_symlink()]
        for file, copy in self._copies.items():
            shutil.copy2(file, copy)

    def restore(self) -> None:
        for added in sorted(set(self._path.rglob("*")) - self._entries, reverse=True):
            (shutil.rmtree if added.is_dir() and not added.is_symlink() else os.remove)(added)
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        for file, copy in self._copies.items():
            if not (file.exists() and filecmp.cmp(file, copy)):
                shutil.copy2(copy, file)
