"""The log of the files that a run without data has made, changed or removed in its tree."""

from __future__ import annotations

import contextlib
import os
from io import FileIO
from pathlib import PurePath

_MOST_NAMED = 3


def log_in(folder: str) -> str:
    return f"{folder}/changed"


def changed_names(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError), FileIO(log_in(folder)) as log:
        return list(dict.fromkeys(map(os.fsdecode, log.read().split(b"\0")[:-1])))
    return []


def notices_of_changes(folder: str) -> list[str]:
    """Those in the working folder come first, since the rest are mostly caches."""
    paths, here = set(map(PurePath, changed_names(folder))), os.getcwd()
    outermost = [path for path in paths if paths.isdisjoint(path.parents)]
    shown = [path.relative_to(here) if path.is_relative_to(here) else path for path in outermost]
    names = [str(path) for path in sorted(shown, key=lambda path: (path.is_absolute(), path))]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED:,} more"]
    text = f"A run without data keeps no change to a file. Left as they were: {', '.join(names)}."
    return [text] if names else []
