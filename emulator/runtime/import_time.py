"""Excluding imports from a rank's processor time, since dryrank decides which rank makes them."""

from __future__ import annotations

import importlib._bootstrap
from collections.abc import Callable
from typing import Any

from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches

# This lock is held while a module loads. A wrapper around the import would show in tracebacks.
_ModuleLock: Any = importlib._bootstrap._ModuleLockManager  # type: ignore[attr-defined]


def _begin(enter: Callable[[object], None], lock: object) -> None:
    enter(lock)
    if rank := driving():
        rank.processor_time.paused().__enter__()


def _end(leave: Callable[..., None], lock: object, *error: object) -> None:
    if rank := driving():
        rank.processor_time.paused().__exit__()
    leave(lock, *error)


def install(patches: Patches) -> None:
    patches.wrap(_ModuleLock, "__enter__", _begin)
    patches.wrap(_ModuleLock, "__exit__", _end)
