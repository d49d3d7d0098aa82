"""Patching a module only once the program imports it, for modules that are slow to import."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from emulator.runtime.patches import Patches
from emulator.startup.sitecustomize import ImportWatcher

Install = Callable[[Patches, Any], None]


def once_imported(patches: Patches, module: str, install: Install) -> None:
    if sys.modules.get(module) is not None:
        install(patches, sys.modules[module])
        return
    watcher = ImportWatcher()
    watcher.actions[module] = functools.partial(install, patches)
    sys.meta_path.insert(0, watcher)
    patches.callback(_stop, watcher)


def _stop(watcher: ImportWatcher) -> None:
    watcher.actions.clear()
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]
