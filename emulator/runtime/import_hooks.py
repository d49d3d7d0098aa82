"""Hooks into the imports that a program makes."""

from __future__ import annotations

import functools
import importlib._bootstrap
import sys
from collections.abc import Callable
from typing import Any

from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Aliases, Patches
from emulator.startup.sitecustomize import ImportWatcher

# This lock is held while a module loads. A wrapper around the import would show in tracebacks.
_ModuleLock: Any = importlib._bootstrap._ModuleLockManager  # type: ignore[attr-defined]


def once_imported(patches: Patches, module: str, install: Callable[[Patches, Any], None]) -> None:
    """Patches a module that is slow to import, once the program has imported it."""
    if sys.modules.get(module) is not None:
        install(patches, sys.modules[module])
        return
    watcher = ImportWatcher()
    watcher.actions[module] = functools.partial(install, patches)
    sys.meta_path.insert(0, watcher)
    patches.callback(_stop, watcher)


def replace_once_imported(
    patches: Patches, module: str, name: str, around: Callable[..., Any]
) -> None:
    """Stands in for a function of the module, also where another module has imported it."""

    def install(patches: Patches, imported: Any) -> None:
        if hasattr(imported, name):
            patches.stand_in(imported, name, around)

    real = getattr(sys.modules.get(module), name, None)
    once_imported(patches, module, install)
    if real is not None:
        patches.enter_context(Aliases([(real, getattr(sys.modules[module], name))]).swapped([]))


def _stop(watcher: ImportWatcher) -> None:
    watcher.actions.clear()
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]


def _begin(enter: Callable[[object], None], lock: object) -> None:
    enter(lock)
    if rank := driving():
        rank.processor_time.paused().__enter__()


def _end(leave: Callable[..., None], lock: object, *error: object) -> None:
    if rank := driving():
        rank.processor_time.paused().__exit__()
    leave(lock, *error)


def install(patches: Patches) -> None:
    """Excludes imports from a rank's processor time: dryrank decides which rank makes them."""
    patches.wrap(_ModuleLock, "__enter__", _begin)
    patches.wrap(_ModuleLock, "__exit__", _end)
